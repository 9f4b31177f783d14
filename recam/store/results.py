"""The folder that a scoring run writes: which slices it has, where new ones go, and how they are published.

Every step follows from a listing, so publishing can be interrupted and repeated at any point.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from recam.errors import ShardError, UsageError
from recam.metrics import Counts, summarize_counts
from recam.records import Rejection
from recam.settings import ScoreSettings, digest
from recam.store import files
from recam.store.documents import read_document, write_document, write_rejections
from recam.store.files import File
from recam.store.ledger import Entries, read_ledger, tally, write_ledger
from recam.store.predictions import read_footer
from recam.store.slice_names import STEM, Origin, SliceName, finished_origins, list_slices
from recam.store.slices import Slice

FORMAT_VERSION = 1

Item = TypeVar("Item")


@dataclass(frozen=True)
class Publication:
    metrics: dict[str, Any]
    new: Counts  # rows that no finished run had published, whichever run scored them
    before: Counts  # what the last finished run left
    first_rejection: Rejection | None
    ledger: Entries


def stored_settings(folder: str) -> ScoreSettings | None:
    """Those of the results in `folder`. A run that failed before its first slice has left none."""
    run = read_document(files.join(folder, "run.json"), FORMAT_VERSION)
    if not run or not list_slices(files.join(folder, "predictions")):
        return None
    return ScoreSettings.model_validate(run["settings"])


class Results:
    """One run's view of `folder`, for these settings and shards. It calls `guard` before each change."""

    def __init__(
        self,
        folder: str,
        settings: ScoreSettings,
        shards: Sequence[File],
        run: dict[str, Any],
        guard: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder, self._settings, self._guard = folder, settings, guard
        self._predictions = files.join(folder, "predictions")
        self._staging = files.join(folder, "staging")
        self._metrics = files.join(folder, "metrics.json")
        self._run = {"format_version": FORMAT_VERSION, **run, "settings": settings.model_dump(mode="json")}
        self._fingerprint = settings.fingerprint
        self._origins = {shard: Origin(digest(shard.uri), digest(shard.version), self._fingerprint) for shard in shards}
        self._current = {origin.source: origin for origin in self._origins.values()}
        self._published = list_slices(self._predictions)
        self._done = self._published | list_slices(self._staging)
        self._finished = finished_origins(self._done)
        self.overwrites = any(name.origin.fingerprint != self._fingerprint for name in self._published)
        self._replacing = self.overwrites or any(self._superseded(name.origin) for name in self._published)
        self._ledger = read_ledger(folder)
        self._found = tally(_by_text(self._done), self._ledger or {})
        # A complete folder without a ledger: all that it holds is old.
        self._lacks_ledger = self._ledger is None and bool(files.stat(self._metrics))

    def shards_by_state(self) -> dict[str, list[File]]:
        states: dict[str, list[File]] = {"new": [], "changed": [], "unfinished": [], "finished": []}
        begun = {name.origin for name in self._done}
        known = {name.origin.source for name in self._published}
        for shard, origin in self._origins.items():
            state = "unfinished" if origin in begun else "changed" if origin.source in known else "new"
            states["finished" if origin in self._finished else state].append(shard)
        return states

    def shards_to_read(self, retry_rejected: bool = False) -> list[File]:
        again = {name.origin for name in self._done if retry_rejected and self._found[str(name)].counts.rejected}
        return [shard for shard, origin in self._origins.items() if origin not in self._finished or origin in again]

    def vanished_sources(self) -> list[str]:
        gone = (name for name in self._published if name.origin.source not in self._current)
        return sorted({self._found[str(name)].source for name in gone})

    def committed(self, part: Slice) -> File | None:
        """What an earlier run made of `part`."""
        return self._done.get(self._name(part))

    def has_rejections(self, part: Slice) -> bool:
        return bool(self._found[str(self._name(part))].counts.rejected)

    def destination(self, part: Slice) -> str:
        """Replacements are built aside, so that a run that fails leaves the earlier results whole."""
        if earlier := self.committed(part):
            return earlier.uri
        return files.join(self._staging if self._replacing else self._predictions, str(self._name(part)))

    def begin(self, destinations: Iterable[str]) -> None:
        """Call before the first slice is written."""
        if any(uri.startswith(self._predictions) for uri in destinations):
            self._mark_incomplete()

    def publish(self, prune: bool = False, unreadable: Sequence[ShardError] = ()) -> Publication:
        """Swap in the replacements and derive rejected/. `complete` must follow."""
        published, staged = list_slices(self._predictions), list_slices(self._staging)
        final = self._choose(published | staged, prune)
        ledger = tally(_by_text(final), self._found)
        counts = Counts.total(entry.counts for entry in ledger.values())
        first_rejection = next(filter(None, (entry.first_rejection for entry in ledger.values())), None)
        if self.overwrites and (unreadable or not counts.scored):
            why = (
                unreadable[0]
                if unreadable
                else f"No row could be scored: {getattr(first_rejection, 'reason', 'none')}."
            )
            raise UsageError(f"{why}\nThe earlier results in {self._folder} were not overwritten.")

        if final != published:
            self._mark_incomplete()
        self._swap(published, staged, final, prune)
        self._derive_rejected(ledger)
        reused = sum(self._found[name].counts.scored.total() for name in ledger if name in self._found)
        metrics = summarize_counts(counts, reused, self._settings)
        if unreadable:
            metrics["unreadable"] = [{"source": error.source, "reason": error.reason} for error in unreadable]
        if vanished := {name.origin.source for name in final} - self._current.keys():
            metrics["vanished"] = len(vanished)
        # A slice gains rows when its rejected ones are tried again.
        new = Counts.total(
            entry.counts.since(self._before[name].counts) if name in self._before else entry.counts
            for name, entry in ledger.items()
            if entry != self._before.get(name)
        )
        before = Counts.total(entry.counts for entry in self._before.values())
        return Publication(metrics, new, before, first_rejection, ledger)

    def description(self, hardware: list[dict[str, Any]]) -> dict[str, Any]:
        """The content of run.json. A run that scored nothing keeps the hardware of the one before."""
        earlier = {} if hardware else read_document(files.join(self._folder, "run.json"), FORMAT_VERSION) or {}
        return {**self._run, "hardware": hardware or earlier.get("hardware", [])}

    def complete(self, publication: Publication, hardware: list[dict[str, Any]]) -> None:
        self._guard()
        write_document(files.join(self._folder, "run.json"), self.description(hardware))
        if publication.ledger != self._ledger:
            write_ledger(self._folder, publication.ledger)
        self._guard()
        write_document(self._metrics, publication.metrics)

    @cached_property
    def _before(self) -> Entries:
        if self._lacks_ledger:
            return {str(name): self._found[str(name)] for name in self._published}
        return self._ledger or {}

    def _choose(self, slices: dict[SliceName, File], prune: bool) -> dict[SliceName, File]:
        """One whole version of each shard. A part must not pass for all of it."""
        finished = {origin for origin in finished_origins(slices) if origin.fingerprint == self._fingerprint}
        # A shard that is gone, or cannot be read now, keeps what was published.
        chosen = {name.origin.source: name.origin for name in self._published if name.origin in finished}
        chosen |= {source: origin for source, origin in self._current.items() if origin in finished}
        return {
            name: file
            for name, file in slices.items()
            if chosen.get(name.origin.source) == name.origin and (name.origin.source in self._current or not prune)
        }

    def _swap(
        self, published: dict[SliceName, File], staged: dict[SliceName, File], final: dict[SliceName, File], prune: bool
    ) -> None:
        def worth_keeping(name: SliceName) -> bool:
            """Paid for, and a later run may finish it."""
            if name.origin.fingerprint != self._fingerprint:
                return name in staged and not (prune or self.overwrites)
            return name.origin == self._current.get(name.origin.source) or not (prune or self._superseded(name.origin))

        def withdraw(name: SliceName) -> None:
            if worth_keeping(name):
                files.move(published[name].uri, files.join(self._staging, str(name)))
            else:
                files.delete(published[name].uri)

        def bring_in(name: SliceName) -> None:
            if name in final:
                files.move(staged[name].uri, files.join(self._predictions, str(name)))
            elif not worth_keeping(name):
                files.delete(staged[name].uri)

        self._each(withdraw, [name for name in published if name not in final])
        self._each(bring_in, staged)
        if not files.is_s3(self._folder):
            for folder in (self._predictions, self._staging):
                files.delete_matching(folder, files.DRAFT)

    def _derive_rejected(self, ledger: Entries) -> None:
        folder = files.join(self._folder, "rejected")
        present = {file.uri for file in files.matching(folder, rf"{STEM}\.jsonl")}
        wanted = {
            files.join(folder, name.replace(".parquet", ".jsonl")): name
            for name, entry in ledger.items()
            if entry.counts.rejected
        }

        def write(uri: str) -> None:
            file = files.stat(files.join(self._predictions, wanted[uri]))
            assert file
            write_rejections(uri, read_footer(file).rejections)

        known = self._ledger or {}
        self._each(files.delete, present - set(wanted))
        self._each(
            write, [uri for uri, name in wanted.items() if uri not in present or known.get(name) != ledger[name]]
        )
        if not files.is_s3(folder):
            files.delete_matching(folder, files.DRAFT)

    def _each(self, change: Callable[[Item], None], items: Iterable[Item]) -> None:
        def guarded(item: Item) -> None:
            self._guard()
            change(item)

        with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
            list(pool.map(guarded, items))

    def _mark_incomplete(self) -> None:
        self._guard()
        if self._lacks_ledger:
            write_ledger(self._folder, self._before)
        files.delete(self._metrics)
        write_document(files.join(self._folder, "run.json"), self._run)

    def _name(self, part: Slice) -> SliceName:
        return SliceName(self._origins[part.shard], part.index, part.count)

    def _superseded(self, origin: Origin) -> bool:
        return self._current.get(origin.source, origin) != origin


def _by_text(slices: Mapping[SliceName, File]) -> dict[str, File]:
    return {str(name): file for name, file in slices.items()}
