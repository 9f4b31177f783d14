"""Reading a finished run's results, one slice at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest
from itertools import groupby
from operator import itemgetter
from typing import Any

from recam import metrics
from recam.breakdown import Breakdown
from recam.errors import RecamError, UsageError
from recam.metrics import Counts
from recam.records import Rejection
from recam.settings import ScoreSettings
from recam.store import files, results, swap
from recam.store.documents import read_document
from recam.store.inventory import PUBLISHED, Inventory
from recam.store.ledger import Entries
from recam.store.predictions import (
    Prediction,
    read_predictions,
    read_rejections,
    read_surest_mistakes,
)


@dataclass(frozen=True)
class Run:
    folder: str
    description: dict[str, Any]  # run.json
    metrics: dict[str, Any]
    slices: Entries

    @classmethod
    def open(cls, location: str) -> "Run":
        folder = files.normalize(location)
        swap.settle(folder)
        if not read_document(files.join(folder, results.METRICS), metrics.FORMAT_VERSION):
            raise UsageError(f"{folder} holds no finished run. Give the --output of a `recam score` that has ended.")
        inventory = Inventory(folder)
        for file in inventory.damaged.values():
            raise RecamError(f"{file.uri} is damaged. Run the scoring command again, which mends that.")
        run = cls(
            folder,
            _required(folder, results.RUN, results.FORMAT_VERSION),
            _required(folder, results.METRICS, metrics.FORMAT_VERSION),
            {str(name): inventory.entry(file) for name, file in inventory.published.items()},
        )
        found, expected = run.counts.rows, run.metrics["rows"]["read"]
        if found != expected:
            raise UsageError(
                f"{folder} holds {found:,} rows, where its run left {expected:,}. "
                "Run the scoring command again, which mends that."
            )
        return run

    @cached_property
    def settings(self) -> ScoreSettings:
        return ScoreSettings.model_validate(self.description["settings"])

    @cached_property
    def counts(self) -> Counts:
        return Counts.total(entry.counts for entry in self.slices.values())

    @cached_property
    def breakdown(self) -> Breakdown:
        return Breakdown.total(entry.breakdown for entry in self.slices.values())

    @cached_property
    def sources(self) -> list[str]:
        return sorted({entry.source for entry in self.slices.values()})

    def require_exact_inputs(self) -> None:
        """Else the rows' numbers would be off."""
        if vanished := self.metrics.get("vanished"):
            raise UsageError(
                f"{self.folder} also holds the rows of {vanished:,} shards that were not among its last run's inputs. "
                "Score again with all the inputs, or with --prune."
            )
        for file in self.metrics.get("unreadable", []):
            raise UsageError("{source} could not be read: {reason}. Mend it, and score again.".format(**file))
        for hold in self.metrics.get("held", []):
            raise UsageError(f"A gate holds {hold['rows']:,} rows of {self.folder} back. Mend them, or pass --accept.")

    def predictions(self, subtask: str | None = None) -> Iterator[Prediction]:
        """By source and row."""
        for name in self._in_order:
            if subtask is None or self.slices[name].counts.scored[subtask]:
                yield from (row for row in read_predictions(self._uri(name)) if subtask in (None, row["subtask"]))

    def rejections(self) -> Iterator[Rejection]:
        for name in self._in_order:
            if self.slices[name].counts.rejected:
                yield from self._rejections_in(name)

    def numbered(self) -> Iterator[tuple[str, int, Prediction | None]]:
        """Each row's subtask, and its number there, through the shards in name order. None is a rejected row."""
        self.require_exact_inputs()
        numbers: Counter[str] = Counter()
        for source, names in groupby(self._in_order, lambda name: self.slices[name].source):
            for name in names:
                rows: list[tuple[int, str, Prediction | None]] = [
                    (row["row"], row["subtask"], row) for row in read_predictions(self._uri(name))
                ]
                if self.slices[name].counts.rejected:
                    rows += [
                        (rejection.row, self._only_subtask(source), None) for rejection in self._rejections_in(name)
                    ]
                for _, subtask, row in sorted(rows, key=itemgetter(0)):
                    yield subtask, numbers[subtask], row
                    numbers[subtask] += 1

    def surest_mistakes(self, count: int) -> list[Prediction]:
        """They lie in the `count` slices whose own surest mistakes are surest."""
        surest = {
            name: confidence
            for name in self._in_order
            if (confidence := self.slices[name].breakdown.surest_mistake) is not None
        }
        names = nlargest(count, surest, key=surest.__getitem__)
        return read_surest_mistakes([self._uri(name) for name in names], count)

    @cached_property
    def _in_order(self) -> list[str]:
        # The names of a shard's slices differ only in their numbers.
        return sorted(self.slices, key=lambda name: (self.slices[name].source, len(name), name))

    @cached_property
    def _subtasks_by_source(self) -> dict[str, set[str]]:
        subtasks: dict[str, set[str]] = defaultdict(set)
        for entry in self.slices.values():
            subtasks[entry.source].update(entry.counts.scored)
        return subtasks

    def _only_subtask(self, source: str) -> str:
        """A rejected row has none of its own."""
        subtasks = self._subtasks_by_source[source]
        if len(subtasks) != 1:
            raise UsageError(
                f"The subtask of the rejected rows of {source} is not known, so later rows cannot be numbered. "
                "Mend those rows, and score again."
            )
        return next(iter(subtasks))

    def _rejections_in(self, name: str) -> list[Rejection]:
        return read_rejections(self._uri(name))

    def _uri(self, name: str) -> str:
        return files.join(self.folder, PUBLISHED, name)


def _required(folder: str, name: str, format_version: int) -> dict[str, Any]:
    if document := read_document(files.join(folder, name), format_version):
        return document
    raise UsageError(f"{folder} lacks {name}. Run the scoring command again, which writes it.")
