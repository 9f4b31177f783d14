"""This module restores or deletes the files that the last command replaced, in any folder but one of results."""

from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION, PreviousDocument
from recam.outputs.question_folder import REJECTED
from recam.outputs.slices.names import list_slices, listing_name, parse_name
from recam.storage import files, swap
from recam.storage.lease import leased


def restore(folder: str, dry_run: bool) -> dict[str, Any]:
    """Put back the files that the last command replaced in a folder, and return a description of the rollback."""
    previous = _read_previous(folder)
    if not dry_run:
        with leased(files.join(folder, previous.lease)) as lease:
            swap.finish(folder, lease.require)
            previous, present = _read_previous(folder), set(swap.previous_files(folder))
            if missing := [previous.place(name) for name in previous.replaced if previous.place(name) not in present]:
                raise UsageError(f"{files.join(folder, missing[0])} is missing, so nothing was rolled back.")
            change = _restoring(folder, previous)
            # Nothing stays in .previous/, so that a rollback which is run twice does not undo itself.
            change.discarded += sorted(present - {*change.incoming.values()})
            swap.publish(folder, change, swap.Conflicts(), overwrite=True, guard=lease.require)
    return {
        "format_version": FORMAT_VERSION,
        "output": folder,
        "undone": previous.published,
        "files": len(previous.replaced),
    }


def delete(folder: str) -> list[files.File]:
    """Delete and return the files that a folder keeps for a rollback."""
    if not (previous := swap.read_previous(folder)):
        return []
    with leased(files.join(folder, previous.lease)) as lease:
        swap.finish(folder, lease.require)
        names = set(swap.previous_files(folder))
        stored = [
            file for file in files.walk(files.join(folder, swap.PREVIOUS)) if files.relative(file.uri, folder) in names
        ]
        files.delete_all([file.uri for file in stored])
        files.tidy(files.join(folder, swap.PREVIOUS))
    return stored


def _read_previous(folder: str) -> PreviousDocument:
    if previous := swap.read_previous(folder):
        return previous
    raise UsageError(f"{folder} has nothing to roll back: no run has replaced anything there since the last rollback.")


def _restoring(folder: str, previous: PreviousDocument) -> swap.Change:
    """Return the file moves and deletions that would roll a folder back to before its last replacement.

    They put the replaced files back, and discard the files that were added since.
    """
    restored = {name: previous.place(name) for name in previous.replaced}
    marker = {} if previous.marker in restored else {previous.marker: b""}
    # Questions that were generated since then would double the restored ones, or have other settings.
    origins = {name.origin for name in map(parse_name, restored) if name}
    shard_ids, fingerprints = {origin.shard_id for origin in origins}, {origin.fingerprint for origin in origins}
    later = [
        name
        for name in (list_slices(folder) if origins else [])
        if name.origin.shard_id in shard_ids or name.origin.fingerprint not in fingerprints
    ]
    discarded = [*previous.added, *map(str, later), *(f"{REJECTED}/{listing_name(name)}" for name in later)]
    return swap.Change(previous.marker, previous.lease, restored, marker, discarded=discarded)
