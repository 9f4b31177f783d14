"""From the INPUT arguments to the files that they stand for."""

import logging
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from recam.errors import UsageError
from recam.store import files
from recam.store.files import File
from recam.store.readers import KNOWN_TYPES, is_readable

_WILDCARD = re.compile(r"[*?\[]")

log = logging.getLogger(__name__)


def list_shards(inputs: Iterable[str], *outputs: str) -> list[File]:
    """Every shard once, by name, passing over the folders `outputs`. An input without a shard is an error."""
    shards: dict[str, File] = {}
    written = tuple(f"{output}/" for output in outputs)
    for location in inputs:
        uri = files.normalize(location)
        expanded = _expand(uri)
        found = [file for file in expanded if file.uri == uri or not file.uri.startswith(written)]
        if expanded and not found:
            raise UsageError(f"{location} lies in the output folder, which is not read. Choose another --output.")
        readable = {file.uri: file for file in found if is_readable(file.uri)}
        unread = [file.uri for file in found if file.uri not in readable]
        if not readable:
            cause = f"{unread[0]} is of another type" if unread else "check the path"
            raise UsageError(f"No file of a known type ({KNOWN_TYPES}) at {location}: {cause}.")
        for name in unread:
            log.warning("Not read, since its type is not known: %s", name)
        shards |= readable
    return [shards[uri] for uri in sorted(shards)]


def _expand(location: str) -> list[File]:
    if file := files.stat(location):
        return [file]
    # A folder may really be called "run[1]", so the literal name goes first.
    root, pattern = location, ["**"]
    found = files.walk(root)
    if not found and (wildcard := _WILDCARD.search(location)):
        fixed, slash, _ = location[: wildcard.start()].rpartition("/")
        root, pattern = fixed or slash or ".", location[len(fixed + slash) :].split("/")
        found = files.walk(root)

    def is_meant(uri: str) -> bool:
        names = PurePosixPath(uri).relative_to(root).parts
        return not _hidden(names) and _matches(names, pattern)

    for link in filter(is_meant, files.broken_links(root)):
        log.warning("Not read, since it is a link to nothing: %s", link)
    return [file for file in found if is_meant(file.uri)]


def _hidden(names: tuple[str, ...]) -> bool:
    return names[-1].upper() == "_SUCCESS" or any(name.startswith(".") for name in names)


def _matches(names: tuple[str, ...], pattern: list[str]) -> bool:
    """Match as a shell does, where a folder that matches brings all that is in it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names)))
    return bool(names) and fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
