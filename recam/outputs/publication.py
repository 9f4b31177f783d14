"""From where each slice belongs to the change that puts it there, with the files that are derived from the slices."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from recam.core.metrics import Counts
from recam.outputs import holds, ledger
from recam.outputs.holds import Hold
from recam.outputs.inventory import HELD, PUBLISHED, STAGED, Inventory, by_origin
from recam.outputs.ledger import version_of
from recam.outputs.predictions import read_footer, write_part
from recam.outputs.results import METRICS, REPORT, RUN
from recam.outputs.row_keys import RowRanges
from recam.outputs.same_columns import with_same_columns
from recam.outputs.slices.names import STEM, Origin, SliceName, Slices, list_slices, listing_name, parse_name
from recam.storage import files, swap
from recam.storage.documents import document_bytes, rejection_line
from recam.storage.files import File

_REJECTED = "rejected"


@dataclass
class Layout:
    """Each slice with the file that holds it now. Any other that the folder has is removed."""

    published: Slices
    held: Slices = field(default_factory=dict)
    staged: Slices = field(default_factory=dict)
    damaged: Slices = field(default_factory=dict)  # they stay in predictions/, for nothing could take their place
    parts: dict[SliceName, RowRanges] = field(default_factory=dict)  # held slices that are published without these rows
    holds: list[Hold] = field(default_factory=list)

    def withdraw(self, names: Iterable[SliceName]) -> None:
        for name in list(names):
            self.published.pop(name, None)


class Publication:
    def __init__(self, inventory: Inventory, layout: Layout, guard: swap.LeaseCheck) -> None:
        self._inventory, self._folder, self._layout, self._guard = inventory, inventory.folder, layout, guard
        self._judged = layout.published | {name: self._write_part(name) for name in layout.parts}
        self.published = with_same_columns(inventory, self._judged, guard)
        staying = (name for name, file in self._judged.items() if inventory.published.get(name) == file)
        inventory.published |= {name: self.published[name] for name in staying}
        self.scored_shards = inventory.scored_shards(self.published)
        self.counts = Counts.total(scored.counts for scored in self.scored_shards.values())
        self._arriving = {name: file for name, file in self.published.items() if inventory.published.get(name) != file}

    def reused(self, earlier: Collection[File]) -> int:
        """The rows that no model has answered since the folder held the unpublished files `earlier`."""
        wholes = {name: self._judged[name] for name in self._arriving} | {
            name: self._layout.held[name] for name in self._layout.parts
        }
        fresh = {name: self._arriving[name] for name, file in wholes.items() if file not in earlier}
        totals = (scored.summary.total for scored in self._inventory.scored_shards(fresh).values())
        return self.counts.scored.total() - sum(total.counts.scored.total() - total.reused for total in totals)

    def change(self, run: dict[str, Any], metrics: dict[str, Any], earlier: Collection[File]) -> swap.Change:
        """The slices `earlier` may have lain where they are for long, so they are checked as they are published."""
        inventory, layout = self._inventory, self._layout
        change = swap.Change(METRICS, documents={RUN: document_bytes(run), METRICS: document_bytes(metrics)})
        places = {PUBLISHED: self._arriving | layout.damaged, HELD: layout.held, STAGED: layout.staged}
        targets = {self._name(file): f"{place}/{name}" for place, own in places.items() for name, file in own.items()}
        for source, target in targets.items():
            if source != target:
                is_withdrawn = source.startswith(f"{PUBLISHED}/") or target.startswith(f"{STAGED}/")
                change.set_aside |= {source: target} if is_withdrawn else {}
                change.incoming |= {} if is_withdrawn else {target: source}
        waited = [file for file in self._arriving.values() if file in earlier]
        files.in_parallel(lambda file: bool(read_footer(file, checking_pages=True)), waited)
        leaving = (self._name(file) for name, file in inventory.published.items() if self.published.get(name) != file)
        change.replaced = [name for name in leaving if name not in targets]
        others = (inventory.held, inventory.staged, inventory.unjudged, inventory.damaged)
        unused = {self._name(file) for slices in others for file in slices.values()} - targets.keys()
        # A file that is written over need not go first, and may be where another has just been set aside.
        change.discarded = sorted(unused - {*change.set_aside.values()})
        if layout.holds != inventory.holds:
            change.documents |= {holds.NAME: holds.holds_bytes(layout.holds)} if layout.holds else {}
            change.discarded += [] if layout.holds else [holds.NAME]
        listings = self._derive_rejected(change)
        self._add_ledger(change, {}, listings)
        if (change.incoming or change.replaced or change.set_aside) and files.stat(files.join(self._folder, REPORT)):
            change.discarded.append(REPORT)  # it is drawn from the published slices, so it has to follow them
        return change

    def note_versions(self, change: swap.Change) -> None:
        """Call after the change. In S3 a moved file may have another ETag, and the next run would open it."""
        if not change.incoming:
            return
        moved = {}
        if files.is_s3(self._folder) and self._arriving:
            present = list_slices(files.join(self._folder, PUBLISHED))
            for origin in {name.origin for name in self._arriving}:
                moved[origin] = {name: present[name] for name in self.scored_shards[origin].slices}
        now = swap.Change(METRICS)
        self._add_ledger(now, moved, {origin: version_of(own) for origin, own in self._listings().items()})
        for name, content in now.documents.items():
            if content != change.documents.get(name):
                self._guard()
                files.write(files.join(self._folder, name), content)

    def _add_ledger(self, change: swap.Change, moved: dict[Origin, Slices], listings: dict[Origin, str]) -> None:
        """`moved` has the shards whose slices are other files by now, and `listings` the versions in rejected/."""
        summaries, journal = {}, self._inventory.ledger
        for origin, scored in self.scored_shards.items():
            summary = scored.summary
            versions = version_of(moved.get(origin, scored.slices)), listings.get(origin, "")
            if versions != (summary.slices_version, summary.listings_version):
                summary = replace(summary, slices_version=versions[0], listings_version=versions[1])
            summaries[str(origin)] = summary
        content, merged = journal.update(summaries)
        if content is not None:
            change.documents[f"{ledger.FOLDER}/{journal.next_name}"] = content
        change.discarded += [f"{ledger.FOLDER}/{name}" for name in merged]
        change.discarded += [ledger.BY_SLICE] * (self._inventory.by_slice is not None)

    def _derive_rejected(self, change: swap.Change) -> dict[Origin, str]:
        """Adds to `change` what rejected/ lacks. Returns the versions of the shards' lists that are right already."""
        listings, right = self._listings(), {}

        def is_right(name: SliceName, file: File | None, present: File | None) -> bool:
            content = b"".join(map(rejection_line, read_footer(file).rejections)) if file else b""
            if (content and files.read(present.uri) == content) if present else not content:
                return True
            target = f"{_REJECTED}/{listing_name(name)}"
            if content:
                self._guard()
                files.write(files.join(self._folder, swap.SCRATCH, listing_name(name)), content)
                change.incoming[target] = f"{swap.SCRATCH}/{listing_name(name)}"
            else:
                change.discarded.append(target)
            return False

        for origin in listings.keys() | {origin for origin, one in self.scored_shards.items() if one.counts.rejected}:
            scored, present = self.scored_shards.get(origin), listings.get(origin, {})
            if not (scored and present and scored.summary.listings_version == version_of(present)):
                slices = scored.slices if scored else {}
                names = [*slices.keys() | present.keys()]
                if not all(files.in_parallel(is_right, names, map(slices.get, names), map(present.get, names))):
                    continue
            right[origin] = version_of(present)
        return right

    def _listings(self) -> dict[Origin, Slices]:
        found = files.matching(files.join(self._folder, _REJECTED), rf"{STEM}\.jsonl")
        names = ((parse_name(files.basename(file.uri).replace(".jsonl", ".parquet")), file) for file in found)
        return by_origin({name: file for name, file in names if name})

    def _write_part(self, name: SliceName) -> File:
        uri = files.join(self._folder, swap.SCRATCH, str(name))
        self._guard()
        write_part(uri, self._layout.held[name].uri, self._layout.parts[name])
        file = files.stat(uri)
        assert file
        return file

    def _name(self, file: File) -> str:
        return files.relative(file.uri, self._folder)
