"""Restoring or deleting what the last command replaced in a folder of shards, questions, figures or weights."""

from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION, PreviousDocument
from recam.outputs.question_folder import REJECTED
from recam.outputs.slices.names import list_slices, listing_name, parse_name
from recam.storage import files, swap
from recam.storage.lease import leased


def restore(folder: str, dry_run: bool) -> dict[str, Any]:
    kept = _kept(folder)
    if not dry_run:
        with leased(files.join(folder, kept.lease)) as lease:
            swap.finish(folder, lease.require)
            kept, present = _kept(folder), set(swap.previous_files(folder))
            if missing := [kept.place(name) for name in kept.replaced if kept.place(name) not in present]:
                raise UsageError(f"{files.join(folder, missing[0])} is missing, so nothing was rolled back.")
            change = _restoring(folder, kept)
            # So that a command which is run twice does not undo itself.
            change.discarded += sorted(present - {*change.incoming.values()})
            swap.publish(folder, change, swap.Conflicts(), overwrite=True, guard=lease.require)
    return {"format_version": FORMAT_VERSION, "output": folder, "undone": kept.published, "files": len(kept.replaced)}


def delete(folder: str) -> list[files.File]:
    """Delete and return the replaced files."""
    if not (kept := swap.read_previous(folder)):
        return []
    with leased(files.join(folder, kept.lease)) as lease:
        swap.finish(folder, lease.require)
        names = set(swap.previous_files(folder))
        stored = [
            file for file in files.walk(files.join(folder, swap.PREVIOUS)) if files.relative(file.uri, folder) in names
        ]
        files.delete_all([file.uri for file in stored])
        files.tidy(files.join(folder, swap.PREVIOUS))
    return stored


def _kept(folder: str) -> PreviousDocument:
    if kept := swap.read_previous(folder):
        return kept
    raise UsageError(f"{folder} has nothing to roll back: no run has replaced anything there since the last rollback.")


def _restoring(folder: str, kept: PreviousDocument) -> swap.Change:
    restored = {name: kept.place(name) for name in kept.replaced}
    marker = {} if kept.marker in restored else {kept.marker: b""}
    # Questions that were generated since then would double the restored ones, or have other settings.
    origins = {name.origin for name in map(parse_name, restored) if name}
    sources, fingerprints = {origin.source for origin in origins}, {origin.fingerprint for origin in origins}
    later = [
        name
        for name in (list_slices(folder) if origins else [])
        if name.origin.source in sources or name.origin.fingerprint not in fingerprints
    ]
    discarded = [*kept.added, *map(str, later), *(f"{REJECTED}/{listing_name(name)}" for name in later)]
    return swap.Change(kept.marker, kept.lease, restored, marker, discarded=discarded)
