"""The digests that system.json records of a trained system's files."""

import re
from collections.abc import Iterable
from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import SystemDocument
from recam.storage import files, swap
from recam.storage.documents import read_document
from recam.storage.files import File

DESCRIPTION = "system.json"
ROW_KEYS = "trained-rows.keys"  # beside each model that recam has trained
PLACE = r"(members/\d+/)?(classifier/)?"  # of a model, in a system's folder


def owner(folder: str) -> tuple[str, dict[str, Any]] | None:
    """The folder of the trained system in which a model's `folder` lies, and the content of its system.json."""
    for system in dict.fromkeys([folder, folder.removesuffix("/classifier"), re.sub(f"/{PLACE}$", "", f"{folder}/")]):
        swap.settle(system, DESCRIPTION)
        try:
            description = read_document(files.join(system, DESCRIPTION), SystemDocument)
        except UsageError:
            if files.stat(files.join(folder, ROW_KEYS)):
                raise
            continue  # a model from elsewhere may have any file of that name beside it
        if description:
            return system, description
    return None


def recorded(folder: str) -> dict[str, str]:
    """By name, for the files of a model that recam has trained. Empty for any other, and for one of 0.1.0."""
    system, description = owner(folder) or (folder, {})
    paths = {files.join(system, path): sha256 for path, sha256 in description.get("files", {}).items()}
    return {files.basename(uri): sha256 for uri, sha256 in paths.items() if uri.rpartition("/")[0] == folder}


def require_intact(folder: str, present: Iterable[File], digests: dict[str, str], names: str) -> None:
    """Of the files whose names match `names`. Those `present` may be copies of the ones in `folder`."""
    if not digests:
        return
    found = {files.basename(file.uri): files.sha256(file) for file in present}
    for name in sorted(found.keys() | digests.keys()):
        if re.fullmatch(names, name) and found.get(name) != digests.get(name):
            if name not in digests:
                raise UsageError(f"{files.join(folder, name)} was not written by training. Move it away.")
            state = "is missing" if name not in found else "is not what training wrote"
            raise UsageError(
                f"{files.join(folder, name)} {state}. Restore the folder, or train again with --overwrite."
            )
