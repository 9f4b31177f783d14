"""What a folder of results holds now: its published, held and staged slices, and their counts."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from recam.core.metrics import Counts
from recam.core.records import chunks
from recam.outputs import holds, ledger
from recam.outputs.ledger import ShardEntry, SliceEntry, read_entry, version_of
from recam.outputs.predictions import DamagedSlice, read_anchor
from recam.outputs.row_keys import numbers_in
from recam.outputs.slices.names import Origin, SliceName, Slices, list_slices, parse_name
from recam.storage import files
from recam.storage.files import File
from recam.storage.journal import Journal

PUBLISHED, HELD, STAGED = "predictions", "held", "staging"
_REMEMBERED_ENTRIES = 2048


@dataclass(frozen=True)
class ScoredShard:
    """One version of one shard, as one system has scored it. It may lack slices."""

    origin: Origin
    slices: Slices  # in order
    summary: ShardEntry
    read_entry: Callable[[File], SliceEntry]

    @property
    def source(self) -> str:
        return self.summary.total.source

    @property
    def counts(self) -> Counts:
        return self.summary.total.counts

    @property
    def is_finished(self) -> bool:
        return self.summary.total.whole

    @property
    def identity(self) -> int | None:
        """Equal for equal rows, however they are ordered and cut into slices. None if 0.1.0 wrote a slice."""
        return self.summary.total.identity

    @cached_property
    def anchor(self) -> int | None:
        first = next(iter(self.slices.values()))
        if self.summary.total.anchor is None and self.read_entry(first).counts.rows:  # 0.1.0 stored none
            return read_anchor(first.uri)
        return self.summary.total.anchor

    def entries(self) -> dict[SliceName, SliceEntry]:
        """This opens the slices."""
        return dict(zip(self.slices, files.in_parallel(self.read_entry, self.slices.values()), strict=True))


class Inventory:
    """It holds a name for each slice, and counts only for each shard."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.ledger = Journal(files.join(folder, ledger.FOLDER), ShardEntry)
        self.by_slice = ledger.read_by_slice(folder)
        self.holds = holds.read_holds(files.join(folder, holds.NAME))
        self.held = list_slices(files.join(folder, HELD))
        self.published: Slices = {}
        self.damaged: Slices = {}  # in predictions/
        self.strays: list[str] = []  # likewise
        self.unjudged: Slices = {}  # likewise: 0.1.0 committed there, and judged only at the end of a run
        self.entry: Callable[[File], SliceEntry] = lru_cache(_REMEMBERED_ENTRIES)(read_entry)
        self._scored_shards: dict[Origin, list[ScoredShard]] = defaultdict(list)
        self._list_published()
        self.list_staged()

    def list_staged(self) -> None:
        self.staged = self.unjudged | list_slices(files.join(self.folder, STAGED))

    def scored_shards(self, slices: Slices) -> dict[Origin, ScoredShard]:
        """The same slices give the same object."""
        groups = by_origin(slices)
        known = {origin: self._known(origin, own) for origin, own in groups.items()}
        for origins in _in_batches({origin: groups[origin] for origin, found in known.items() if not found}):
            files.in_parallel(self.entry, [file for origin in origins for file in groups[origin].values()])
            for origin in origins:
                summary = ShardEntry.of({name: self.entry(file) for name, file in groups[origin].items()})
                known[origin] = self._remember(groups[origin], summary)
        return {origin: scored for origin, scored in known.items() if scored}

    def was_published(self, name: SliceName) -> bool:
        """Whole, even if its file is lost."""
        if summary := self.ledger.values.get(str(name.origin)):
            return any(start <= name.index < stop for start, stop in summary.whole_slices)
        return str(name) in (self.by_slice or ())

    def lost(self) -> list[SliceName]:
        """The slices that were published, and whose files are gone."""
        names = [*map(parse_name, self.by_slice or ())]
        for origin, summary in self._outdated.items():
            names += [SliceName(origin, index, summary.count) for index in numbers_in(summary.whole_slices)]
        return [name for name in names if name and name not in self.published and name not in self.damaged]

    def _known(self, origin: Origin, slices: Slices) -> ScoredShard | None:
        return next((scored for scored in self._scored_shards.get(origin, ()) if scored.slices == slices), None)

    def _remember(self, slices: Slices, summary: ShardEntry) -> ScoredShard:
        scored = ScoredShard(next(iter(slices)).origin, slices, summary, self.entry)
        self._scored_shards[scored.origin].append(scored)
        return scored

    def _list_published(self) -> None:
        folder, present = files.join(self.folder, PUBLISHED), {}
        for file in files.walk(folder):
            path = files.relative(file.uri, folder)
            if name := parse_name(path):
                present[name] = file
            elif not any(part.startswith((".", "_")) for part in path.split("/")):  # as readers of Parquet have it
                self.strays.append(file.uri)
        self._outdated: dict[Origin, ShardEntry] = {}
        unknown: dict[Origin, Slices] = {}
        for origin, own in by_origin(present).items():
            summary = self.ledger.values.get(str(origin))
            if summary and summary.slices_version == version_of(own):
                self.published |= self._remember(own, summary).slices
                continue
            unknown[origin] = own
            self._outdated |= {origin: summary} if summary else {}
        has_ledger = bool(self.ledger.values) or self.by_slice is not None
        all_were_judged = bool(unknown and not has_ledger and files.stat(files.join(self.folder, "metrics.json")))
        for origins in _in_batches(unknown):
            slices = {name: file for origin in origins for name, file in unknown[origin].items()}
            entries = dict(zip(slices, files.in_parallel(self._checked, slices, slices.values()), strict=True))
            for origin in origins:
                self._sort(unknown[origin], entries, all_were_judged)

    def _sort(self, slices: Slices, entries: dict[SliceName, SliceEntry | None], all_were_judged: bool) -> None:
        """Those of one shard in predictions/, which the ledger does not vouch for."""
        judged = {}
        for name, file in slices.items():
            if not (entry := entries[name]):
                self.damaged[name] = file
            elif entry.identity is not None or not entry.whole or all_were_judged or self.was_published(name):
                judged[name] = entry
            else:
                self.unjudged[name] = file
        if judged:
            self.published |= self._remember({name: slices[name] for name in judged}, ShardEntry.of(judged)).slices

    def _checked(self, name: SliceName, file: File) -> SliceEntry | None:
        if (entry := (self.by_slice or {}).get(str(name))) and entry.version == file.version:
            return entry
        try:
            return read_entry(file, checking_pages=True)
        except DamagedSlice:
            return None


def by_origin(slices: Slices) -> dict[Origin, Slices]:
    groups: dict[Origin, Slices] = defaultdict(dict)
    for name in sorted(slices):
        groups[name.origin][name] = slices[name]
    return groups


def _in_batches(groups: dict[Origin, Slices]) -> Iterable[list[Origin]]:
    """Of enough slices to keep many requests going, and few enough to hold their entries."""
    return chunks(groups, len(groups), lambda origin: len(groups[origin]), _REMEMBERED_ENTRIES // 4)
