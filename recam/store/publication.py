"""From where each slice belongs to the change that puts it there, with the files that are derived from the slices."""

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from recam.metrics import Counts
from recam.store import files, holds, ledger, swap
from recam.store.documents import document_bytes, rejection_line
from recam.store.files import File
from recam.store.holds import Hold
from recam.store.inventory import HELD, PUBLISHED, STAGED, Inventory
from recam.store.ledger import Entries, Ledger
from recam.store.predictions import read_footer, write_part
from recam.store.results import METRICS, REPORT, RUN
from recam.store.row_keys import Runs
from recam.store.slice_names import STEM, SliceName, Slices, list_slices

_REJECTED = "rejected"


@dataclass
class Layout:
    """Each slice with the file that holds it now. Any other that the folder has is removed."""

    published: Slices
    held: Slices = field(default_factory=dict)
    staged: Slices = field(default_factory=dict)
    damaged: Slices = field(default_factory=dict)  # they stay in predictions/, for nothing could take their place
    parts: dict[SliceName, Runs] = field(default_factory=dict)  # held slices that are published without these rows
    holds: list[Hold] = field(default_factory=list)

    def withdraw(self, names: Iterable[SliceName]) -> None:
        for name in list(names):
            self.published.pop(name, None)


class Publication:
    def __init__(self, inventory: Inventory, layout: Layout, guard: swap.Guard) -> None:
        self._inventory, self._folder, self._layout, self._guard = inventory, inventory.folder, layout, guard
        self.published = layout.published | {name: self._write_part(name) for name in layout.parts}
        inventory.read_entries(self.published.values())
        entries = {str(name): inventory.entry(file) for name, file in self.published.items()}
        self.entries: Entries = dict(sorted(entries.items()))
        self.counts = Counts.total(entry.counts for entry in self.entries.values())

    def reused(self, earlier: Collection[File]) -> int:
        """The rows that no model has answered since the folder held the files `earlier`."""
        wholes = self.published | {name: self._layout.held[name] for name in self._layout.parts}
        entries = ((self._inventory.entry(file), wholes[name] in earlier) for name, file in self.published.items())
        return sum(entry.counts.scored.total() if is_old else entry.reused for entry, is_old in entries)

    def change(self, run: dict[str, Any], metrics: dict[str, Any], earlier: Collection[File]) -> swap.Change:
        """The slices `earlier` may have lain where they are for long, so they are checked as they are published."""
        inventory, layout = self._inventory, self._layout
        change = swap.Change(METRICS, documents={RUN: document_bytes(run), METRICS: document_bytes(metrics)})
        places = {PUBLISHED: self.published | layout.damaged, HELD: layout.held, STAGED: layout.staged}
        targets = {self._name(file): f"{place}/{name}" for place, own in places.items() for name, file in own.items()}
        for source, target in targets.items():
            if source != target:
                is_withdrawn = source.startswith(f"{PUBLISHED}/") or target.startswith(f"{STAGED}/")
                change.set_aside |= {source: target} if is_withdrawn else {}
                change.incoming |= {} if is_withdrawn else {target: source}
        arriving = [file for name, file in self.published.items() if f"{PUBLISHED}/{name}" in change.incoming]
        with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
            list(pool.map(lambda file: bool(read_footer(file, True)), [file for file in arriving if file in earlier]))
        change.replaced = [name for name in map(self._name, inventory.published.values()) if name not in targets]
        others = (
            *inventory.held.values(),
            *inventory.staged.values(),
            *inventory.unjudged.values(),
            *inventory.damaged.values(),
        )
        # A file that is written over need not go first, and may be where another has just been set aside.
        change.discarded = sorted({*map(self._name, others)} - targets.keys() - {*change.set_aside.values()})
        if layout.holds != inventory.holds:
            change.documents |= {holds.NAME: holds.holds_bytes(layout.holds)} if layout.holds else {}
            change.discarded += [] if layout.holds else [holds.NAME]
        self._listings = self._derive_rejected(change)
        self._ledger = Ledger(1, self.entries, self._listings)
        if self._ledger != inventory.ledger:
            change.documents[ledger.NAME] = ledger.ledger_bytes(self._ledger)
        if (change.incoming or change.replaced or change.set_aside) and files.stat(files.join(self._folder, REPORT)):
            change.discarded.append(REPORT)  # it is drawn from the published slices, so it has to follow them
        return change

    def note_versions(self, change: swap.Change) -> None:
        """Call after the change. In S3 a moved file may have another ETag, and the next run would open it."""
        if not change.incoming and self._listings.keys() >= set(self._wanted_listings()):
            return
        moved = {str(name): file for name, file in list_slices(files.join(self._folder, PUBLISHED)).items()}
        entries = {
            name: replace(entry, version=moved[name].version) if f"{PUBLISHED}/{name}" in change.incoming else entry
            for name, entry in self.entries.items()
        }
        now = Ledger(1, entries, {name: file.version for name, file in self._present_listings().items()})
        if now != self._ledger:
            self._guard()
            files.write(files.join(self._folder, ledger.NAME), ledger.ledger_bytes(now))

    def _derive_rejected(self, change: swap.Change) -> dict[str, str]:
        """Adds to `change` what rejected/ lacks. Returns the versions of the files that are right as they are."""
        present, wanted = self._present_listings(), self._wanted_listings()
        known = self._inventory.ledger or Ledger(1, {})

        def is_right(name: str) -> bool:
            file, slice_name = self.published[wanted[name]], str(wanted[name])
            is_unchanged = name in present and known.listings.get(name) == present[name].version
            if is_unchanged and known.slices.get(slice_name) == self.entries[slice_name]:
                return True
            content = b"".join(map(rejection_line, read_footer(file).rejections))
            if name in present and files.read(present[name].uri) == content:
                return True
            self._guard()
            files.write(files.join(self._folder, swap.SCRATCH, name), content)
            change.incoming[f"{_REJECTED}/{name}"] = f"{swap.SCRATCH}/{name}"
            return False

        change.discarded += [f"{_REJECTED}/{name}" for name in present.keys() - wanted.keys()]
        with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
            return {
                name: present[name].version
                for name, right in zip(wanted, pool.map(is_right, wanted), strict=True)
                if right
            }

    def _wanted_listings(self) -> dict[str, SliceName]:
        rejecting = (name for name, file in self.published.items() if self._inventory.entry(file).counts.rejected)
        return {str(name).replace(".parquet", ".jsonl"): name for name in rejecting}

    def _present_listings(self) -> dict[str, File]:
        found = files.matching(files.join(self._folder, _REJECTED), rf"{STEM}\.jsonl")
        return {files.basename(file.uri): file for file in found}

    def _write_part(self, name: SliceName) -> File:
        held = self._layout.parts[name]
        self._guard()
        write_part(files.join(self._folder, swap.SCRATCH, str(name)), self._layout.held[name].uri, held)
        return self._file(f"{swap.SCRATCH}/{name}")

    def _file(self, name: str) -> File:
        file = files.stat(files.join(self._folder, name))
        assert file
        return file

    def _name(self, file: File) -> str:
        return files.relative(file.uri, self._folder)
