"""Undoing the last publication that replaced or removed anything."""

from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION, PreviousDocument, ScoreSettings
from recam.core.metrics import summarize_counts
from recam.outputs import holds
from recam.outputs.fast_plan import describe_plan
from recam.outputs.inventory import HELD, PUBLISHED, Inventory, ScoredShard
from recam.outputs.lineage import continues
from recam.outputs.publication import Layout, Publication
from recam.outputs.question_folder import REJECTED
from recam.outputs.results import METRICS, stored_metrics
from recam.outputs.slices.names import Slices, list_slices, listing_name, parse_name
from recam.storage import files, swap
from recam.storage.lease import leased


def roll_back(folder: str) -> dict[str, Any]:
    """Says what it has done."""
    swap.settle(folder)
    with leased(files.join(folder, _kept(folder).lease)) as lease:
        swap.finish(folder, lease.require)
        kept = _kept(folder)
        present = set(swap.previous_files(folder))
        for name in kept.replaced:
            if kept.place(name) not in present:
                raise UsageError(f"{files.join(folder, kept.place(name))} is missing, so nothing was rolled back.")
        if kept.marker == METRICS:
            change, outcome = _of_results(folder, kept, lease.require)
        else:
            change, outcome = _of_files(folder, kept), {"files": len(kept.replaced)}
        # So that a command which is run twice does not undo two things, or itself.
        change.discarded += sorted(present - {*change.incoming.values(), *change.set_aside})
        swap.publish(folder, change, swap.Conflicts(), overwrite=True, guard=lease.require)
    return {"format_version": FORMAT_VERSION, "output": folder, "undone": kept.published, **outcome}


def _kept(folder: str) -> PreviousDocument:
    if kept := swap.read_previous(folder):
        return kept
    if files.stat(files.join(folder, "system.json")):
        raise UsageError(f"{folder} holds a trained system, which keeps nothing of the one that it replaced.")
    raise UsageError(f"{folder} has nothing to roll back: no run has replaced anything there since the last rollback.")


def _of_files(folder: str, kept: PreviousDocument) -> swap.Change:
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


def _of_results(folder: str, kept: PreviousDocument, guard: swap.LeaseCheck) -> tuple[swap.Change, dict[str, Any]]:
    """What is withdrawn is staged, so that a run which wants it again has nothing to score."""
    inventory, run = Inventory(folder), kept.note["run"]
    if not run:
        raise UsageError(
            f"{folder} had lost its run.json, so the settings of the replaced results are not known. "
            f"Their files are in {files.join(folder, kept.place(PUBLISHED))}."
        )
    settings = ScoreSettings.model_validate(run["settings"])
    restored = list_slices(files.join(folder, kept.place(PUBLISHED)))
    if any(name.origin.fingerprint != settings.fingerprint for name in (*inventory.published, *inventory.held)):
        earlier_holds = holds.read_holds(files.join(folder, kept.place(holds.NAME)))
        layout = Layout(restored, list_slices(files.join(folder, kept.place(HELD))), holds=earlier_holds)
        withdrawn = inventory.published
    else:
        withdrawn = _in_the_way(inventory, kept, restored)
        staying = {name: file for name, file in inventory.published.items() if name not in withdrawn}
        layout = Layout(staying | restored, inventory.held, damaged=inventory.damaged, holds=inventory.holds)
    unheld = {name: file for name, file in inventory.held.items() if layout.held.get(name) != file}
    wholes = {
        name: file for name, file in withdrawn.items() if inventory.was_published(name) or inventory.entry(file).whole
    }
    layout.staged = unheld | wholes | inventory.staged

    publication = Publication(inventory, layout, guard)
    metrics = summarize_counts(publication.counts, publication.counts.scored.total(), settings)
    if vanished := max(kept.note["vanished"], stored_metrics(folder).get("vanished", 0)):
        metrics["vanished"] = vanished
    if layout.holds:
        metrics["held"] = [hold.describe() for hold in layout.holds]
    if settings.agreement:
        metrics |= describe_plan(folder, settings.fingerprint)
    change = publication.change(run, metrics, set(restored.values()))
    change.discarded, change.replaced = change.discarded + change.replaced, []  # parts, whose wholes are held
    rows = {"restored": _rows(inventory, restored), "withdrawn": _rows(inventory, withdrawn)}
    return change, {"rows": rows, "metrics": metrics}


def _in_the_way(inventory: Inventory, kept: PreviousDocument, restored: Slices) -> Slices:
    """What came with that publication, and whatever has come since that would double a restored row."""
    added, there_before = set(kept.added), set(kept.note["origins"])
    old = inventory.scored_shards(restored).values()

    def doubles(scored: ScoredShard) -> bool:
        return str(scored.origin) not in there_before and any(
            one.origin.source == scored.origin.source
            or (
                ((same := one.origin.version == scored.origin.version) or one.anchor == scored.anchor)
                and continues(scored, one, same)
            )
            for one in old
        )

    doubling = {origin for origin, scored in inventory.scored_shards(inventory.published).items() if doubles(scored)}
    return {
        name: file
        for name, file in inventory.published.items()
        if f"{PUBLISHED}/{name}" in added or name in restored or name.origin in doubling
    }


def _rows(inventory: Inventory, slices: Slices) -> int:
    return sum(scored.counts.rows for scored in inventory.scored_shards(slices).values())
