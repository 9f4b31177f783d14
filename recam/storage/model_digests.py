"""Check a trained system's files against the digests that its system.json records."""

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
    """Find the trained system that contains the model in `folder`, and return its folder and its system.json.

    Return None if the model is part of no trained system.
    """
    candidates = [folder, folder.removesuffix("/classifier"), re.sub(f"/{PLACE}$", "", f"{folder}/")]
    for system in dict.fromkeys(candidates):
        swap.finish_interrupted(system, DESCRIPTION)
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
    """Return the SHA-256 that training recorded for each file of the model in `folder`, by file name.

    The result is empty for a model that recam did not train, or that 0.1.0 trained.
    """
    system, description = owner(folder) or (folder, {})
    paths = {files.join(system, path): sha256 for path, sha256 in description.get("files", {}).items()}
    return {files.basename(uri): sha256 for uri, sha256 in paths.items() if uri.rpartition("/")[0] == folder}


def require_intact(folder: str, present: Iterable[File], digests: dict[str, str], names: str) -> None:
    """Raise UsageError if a model's file is missing, changed or new, compared with the `digests` from training.

    Only names that match the pattern `names` are checked. The `present` files may be copies of those in `folder`.
    """
    if not digests:
        return
    found = {files.basename(file.uri): files.sha256(file) for file in present}
    for name in sorted(found.keys() | digests.keys()):
        if not re.fullmatch(names, name) or found.get(name) == digests.get(name):
            continue
        if name not in digests:
            raise UsageError(f"{files.join(folder, name)} was not written by training. Move it away.")
        state = "is missing" if name not in found else "is not what training wrote"
        raise UsageError(f"{files.join(folder, name)} {state}. Restore the folder, or train again with --overwrite.")
