"""From the INPUT arguments to the files that they stand for."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from recam.core.errors import ForeignFolder, NoInput, UsageError
from recam.core.formats import RowFormat
from recam.core.records import group_by
from recam.inputs.readers import KNOWN_TYPES, is_readable, type_and_codec
from recam.inputs.tables import delta_table_around, snapshots_of
from recam.inputs.tables.iceberg import METADATA, is_iceberg_name, read_iceberg
from recam.inputs.tables.snapshot import Snapshot, TableInput
from recam.storage import files, swap
from recam.storage.files import File

_WILDCARD = re.compile(r"[*?\[]")
_NAMED_FILES = 5
_WORK_FOLDERS = {"_temporary", "_delta_log", "_spark_metadata", "_change_data"}  # of Spark

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputFolder:
    """A folder that the job writes. Below an input it is passed over, if it holds no shard of another's."""

    folder: str
    own_files: str  # a regular expression for the paths in it


@dataclass(frozen=True)
class Listing:
    shards: list[File]  # by name
    broken_links: list[str]  # behind which there may be more
    most_rows: dict[str, int] = field(default_factory=dict)  # of each shard of a sample, by its URI
    tables: Sequence[TableInput] = ()

    def is_removed(self, uri: str) -> bool:
        """True if `uri` is within the inputs, and is a file that its table no longer has."""
        return any(table.covers(uri) and uri not in table.snapshot.live for table in self.tables)


def list_shards(inputs: Iterable[str], *outputs: OutputFolder, form: RowFormat | None = None) -> list[File]:
    """Return the shards for a command that needs some."""
    listing = list_inputs(inputs, *outputs, form=form)
    if listing.tables and not listing.shards:
        raise NoInput(f"There is no input in the table {listing.tables[0].snapshot.folder}: it has no rows there.")
    return listing.shards


def list_inputs(inputs: Iterable[str], *outputs: OutputFolder, form: RowFormat | None = None) -> Listing:
    """List every shard once, by however many paths it is reached. Only a table may be without any."""
    form = form or RowFormat()
    shards: dict[str, File] = {}
    broken_links: list[str] = []
    tables: list[TableInput] = []
    snapshots: dict[str, Snapshot] = {}  # so that several inputs read a table at one snapshot
    for location in inputs:
        normalized = normalize_input(location)
        expanded = _expand(normalized, form, snapshots)
        found = [file for file in expanded.shards if not _is_output(file.uri, outputs, form)]
        if expanded.shards and not found:
            raise UsageError(f"{location} lies in the output folder, which is not read. Choose another --output.")
        readable = {file.uri: file for file in found if is_readable(file.uri, form)}
        unread = [file.uri for file in found if file.uri not in readable]
        if not (readable or expanded.tables):
            if not (found or expanded.broken_links) and _awaits_input(normalized):
                raise NoInput(f"There is no input at {location}: the place is right, but it holds no file yet.")
            cause = f"{unread[0]} {_why_unread(unread[0])}" if unread else "check the path"
            raise UsageError(f"No file of a known type ({KNOWN_TYPES}) at {location}: {cause}.")
        for reason, names in group_by(unread, _why_unread).items():
            more = f" and {len(names) - _NAMED_FILES:,} more" if len(names) > _NAMED_FILES else ""
            log.warning("Not read, since it %s: %s%s", reason, ", ".join(names[:_NAMED_FILES]), more)
        for link in expanded.broken_links:
            log.warning("Not read, since it is a link to nothing: %s", link)
        shards |= readable
        broken_links += expanded.broken_links
        tables += expanded.tables
    return Listing([shards[uri] for uri in _one_path_each(sorted(shards))], broken_links, tables=tables)


def normalize_input(location: str) -> str:
    """Return the one spelling of an INPUT, which may also be a table's name in a catalog."""
    return location if is_iceberg_name(location) else files.normalize(location)


def _why_unread(uri: str) -> str:
    return (
        "is of another type" if type_and_codec(uri, RowFormat())[0] else "has no extension (--file-type names its type)"
    )


def _is_output(uri: str, outputs: Sequence[OutputFolder], form: RowFormat) -> bool:
    uri = files.normalize(uri) if outputs and not files.is_s3(uri) else uri  # a link may lead there
    around = [output for output in outputs if uri.startswith(f"{output.folder}/")]
    is_own = any(re.fullmatch(output.own_files, files.relative(uri, output.folder)) for output in around)
    if around and is_readable(uri, form) and not is_own:
        raise ForeignFolder(f"{around[0].folder} holds an input, {uri}. Move that away, or choose another output.")
    return bool(around)


def _one_path_each(uris: list[str]) -> list[str]:
    """A file's own path goes before a link's, which may point elsewhere tomorrow."""
    paths = group_by(uris, files.identity).values()
    return sorted(min(own, key=lambda uri: files.normalize(uri) != uri) if own[1:] else own[0] for own in paths)


def _expand(location: str, form: RowFormat, snapshots: dict[str, Snapshot]) -> Listing:
    """Return all the files that one input stands for, of whatever type. `snapshots` gets those of its tables."""
    if is_iceberg_name(location) or (location.endswith(METADATA) and "/metadata/" in location and files.stat(location)):
        snapshot = read_iceberg(location, form)
        table = TableInput(snapshots.setdefault(snapshot.folder, snapshot), lambda _: True)
        return Listing(table.live_files(files.walk(snapshot.folder)), [], tables=[table])
    if file := files.stat(location):
        # A shell has expanded a glob over shards that were half replaced.
        if not files.is_s3(location) and swap.settle(folder := location.rpartition("/")[0] or ".", swap.SUCCESS):
            raise UsageError(f"The files in {folder} were half replaced, and now are whole. Run the command again.")
        return _named_file(file, form, snapshots)
    # A folder may really be called "run[1]", so the literal name goes first.
    root, pattern = location, ["**"]
    found = files.walk(root)
    if not found and (wildcard := _WILDCARD.search(location)):
        fixed, slash, _ = location[: wildcard.start()].rpartition("/")
        root, pattern = fixed or slash or ".", location[len(fixed + slash) :].split("/")
        found = files.walk(root)

    def names_of(uri: str) -> tuple[str, ...]:
        return PurePosixPath(uri).relative_to(root).parts

    def is_meant(uri: str) -> bool:
        if not PurePosixPath(uri).is_relative_to(root):  # another partition of a table
            return False
        return not _hidden(names := names_of(uri)) and _matches(names, pattern)

    def may_lead_to_input(uri: str) -> bool:
        names = names_of(uri)
        return not _hidden(names) and ("**" in pattern[: len(names)] or _matches(names, pattern[: len(names)]))

    def reaches(folder: str) -> bool:
        if type_and_codec(pattern[-1], RowFormat())[0] not in ("", "*", "parquet"):
            return False
        return folder == root or not PurePosixPath(folder).is_relative_to(root) or may_lead_to_input(folder)

    # Shards or questions whose publication died are neither the old nor the new, until it is finished.
    unfinished = [file.uri.removesuffix(f"/{swap.PLAN}") for file in found if file.uri.endswith(f"/{swap.PLAN}")]
    if [folder for folder in unfinished if swap.settle(folder, swap.SUCCESS)]:
        return _expand(location, form, snapshots)
    tables = [
        TableInput(snapshots.setdefault(snapshot.folder, snapshot), is_meant)
        for snapshot in snapshots_of(root, [file.uri for file in found], is_meant, reaches, form)
    ]
    live = [file for table in tables for file in table.live_files(found)]
    # `save_to_disk` writes this beside the folders of a dataset's splits.
    beside_tables = {files.join(table.snapshot.folder.rpartition("/")[0], "dataset_dict.json") for table in tables}
    found = [
        file
        for file in found
        if file.uri not in beside_tables and not any(table.snapshot.holds(file.uri) for table in tables)
    ]
    for file in found:
        plain = tuple(name.lstrip("_") or name for name in names_of(file.uri)) if "/_" in f"/{file.uri}" else ()
        is_wanted = plain and is_readable(file.uri, form) and not _hidden(plain) and _matches(plain, pattern)
        if is_wanted and _hidden(names := names_of(file.uri)) and _WORK_FOLDERS.isdisjoint(names):
            log.warning("Not read, since a name in its path begins with an underscore: %s", file.uri)
    meant = [*live, *(file for file in found if is_meant(file.uri))]
    return Listing(meant, list(filter(may_lead_to_input, files.broken_links(root))), tables=tables)


def _named_file(file: File, form: RowFormat, snapshots: dict[str, Snapshot]) -> Listing:
    """List a file, unless its Delta table has removed it. A shell expands table/*.parquet to such files too."""
    if files.is_s3(file.uri) or not file.uri.endswith(".parquet"):
        return Listing([file], [])
    known = next((snapshot for snapshot in snapshots.values() if snapshot.holds(file.uri)), None)
    if not (snapshot := known or delta_table_around(file.uri.rpartition("/")[0] or ".", form)):
        return Listing([file], [])
    table = TableInput(snapshots.setdefault(snapshot.folder, snapshot), file.uri.__eq__)
    return Listing([file] if file.uri in snapshot.live else [], [], tables=[table])


def _awaits_input(location: str) -> bool:
    """Whether a place without input is there at least, or is the next of some partitions such as dt=2026-03-01/."""
    if wildcard := _WILDCARD.search(location):
        location = location[: wildcard.start()].rpartition("/")[0] or "."
    if files.completion(f"{location}/") is not None:
        return True
    above, _, name = location.rpartition("/")
    if "=" not in name[1:]:
        return False
    value = name.partition("=")[2]
    if (sibling := files.completion(location.removesuffix(value))) is not None:
        return _shape(value) == _shape(sibling)
    return "=" in files.basename(above) and files.completion(f"{above}/") is None and _awaits_input(above)


def _shape(value: str) -> str:
    """Alike for two dates of one format. A lone month or hour may have one digit or two."""
    return "0" if value.isdecimal() and len(value) < 3 else re.sub(r"\d", "0", value)


def _hidden(names: tuple[str, ...]) -> bool:
    """As Spark has it: markers, unfinished tasks' folders and copies that are under way."""
    is_hidden = (name.startswith(".") or (name.startswith("_") and "=" not in name) for name in names)
    return any(is_hidden) or names[-1].endswith(("._COPYING_", "_$folder$"))


def _matches(names: tuple[str, ...], pattern: list[str]) -> bool:
    """Match as a shell does, where a folder that matches brings all that is in it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names)))
    return bool(names) and fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
