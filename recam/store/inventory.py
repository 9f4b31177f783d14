"""What a folder of results holds now: its published, held and staged slices, and their counts."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from recam.metrics import Counts
from recam.store import files, holds
from recam.store.files import File
from recam.store.ledger import Entry, read_entry, read_ledger
from recam.store.predictions import DamagedSlice, read_anchor
from recam.store.slice_names import Origin, SliceName, Slices, list_slices, parse_name

PUBLISHED, HELD, STAGED = "predictions", "held", "staging"


@dataclass(frozen=True)
class Scoring:
    """One version of one shard, as one system has scored it. It may lack slices."""

    origin: Origin
    slices: Slices  # in order
    entries: dict[SliceName, Entry]

    @property
    def source(self) -> str:
        return self._first.source

    @cached_property
    def anchor(self) -> int | None:
        if self._first.identity is None and self._first.counts.rows:  # 0.1.0 stored none
            return read_anchor(next(iter(self.slices.values())).uri)
        return self._first.anchor

    @cached_property
    def counts(self) -> Counts:
        return Counts.total(entry.counts for entry in self.entries.values())

    @property
    def is_finished(self) -> bool:
        return sum(entry.whole for entry in self.entries.values()) == next(iter(self.slices)).count

    @property
    def identity(self) -> int | None:
        """Equal for equal rows, however they are ordered and cut into slices. None if 0.1.0 wrote a slice."""
        parts = [entry.identity for entry in self.entries.values() if entry.identity is not None]
        return sum(parts) % 2**64 if len(parts) == len(self.entries) else None

    @property
    def _first(self) -> Entry:
        return next(iter(self.entries.values()))


class Inventory:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.ledger = read_ledger(folder)
        self.holds = holds.read_holds(files.join(folder, holds.NAME))
        self.held = list_slices(files.join(folder, HELD))
        self.published: Slices = {}
        self.damaged: Slices = {}  # in predictions/
        self.strays: list[str] = []  # likewise
        self.unjudged: Slices = {}  # likewise: 0.1.0 committed there, and judged only at the end of a run
        self._entries: dict[File, Entry] = {}
        self._list_published()
        self.list_staged()

    def list_staged(self) -> None:
        self.staged = self.unjudged | list_slices(files.join(self.folder, STAGED))

    def entry(self, file: File) -> Entry:
        if file not in self._entries:
            self._entries[file] = read_entry(file)
        return self._entries[file]

    def read_entries(self, slices: Iterable[File]) -> None:
        with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
            list(pool.map(self.entry, [file for file in slices if file not in self._entries]))

    def scorings(self, slices: Slices) -> dict[Origin, Scoring]:
        self.read_entries(slices.values())
        by_origin: dict[Origin, Slices] = defaultdict(dict)
        for name in sorted(slices, key=lambda name: name.index):
            by_origin[name.origin][name] = slices[name]
        return {
            origin: Scoring(origin, own, {name: self.entry(file) for name, file in own.items()})
            for origin, own in by_origin.items()
        }

    def was_published(self, name: SliceName) -> bool:
        """Whole, even if its file is lost."""
        entry = self.ledger and self.ledger.slices.get(str(name))
        return bool(entry and entry.whole)

    def lost(self) -> list[SliceName]:
        """The slices that were published, and whose files are gone."""
        names = map(parse_name, self.ledger.slices if self.ledger else ())
        return [name for name in names if name and name not in self.published and name not in self.damaged]

    def _list_published(self) -> None:
        folder, known = files.join(self.folder, PUBLISHED), self.ledger.slices if self.ledger else {}
        unknown: Slices = {}
        for file in files.walk(folder):
            path = files.relative(file.uri, folder)
            if name := parse_name(path):
                if (entry := known.get(path)) and entry.version == file.version:
                    self.published[name], self._entries[file] = file, entry
                else:
                    unknown[name] = file
            elif not any(part.startswith((".", "_")) for part in path.split("/")):  # as readers of Parquet have it
                self.strays.append(file.uri)
        all_were_judged = bool(unknown and not self.ledger and files.stat(files.join(self.folder, "metrics.json")))
        with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
            for (name, file), entry in zip(unknown.items(), pool.map(_checked, unknown.values()), strict=True):
                if not entry:
                    self.damaged[name] = file
                    continue
                was_judged = entry.identity is not None or all_were_judged or str(name) in known
                (self.published if was_judged else self.unjudged)[name], self._entries[file] = file, entry


def _checked(file: File) -> Entry | None:
    try:
        return read_entry(file, checking_pages=True)
    except DamagedSlice:
        return None
