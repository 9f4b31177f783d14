"""This module reads one whole publication, a part at a time. Runs may go on meanwhile, since no file changes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from recam.core.breakdown import Breakdown, confidence_of
from recam.core.errors import UsageError
from recam.core.formats import RowFormat, ScoreSettings
from recam.core.metrics import Counts
from recam.core.records import Rejection, chunks
from recam.core.wording import counted
from recam.outputs.folder import read_log
from recam.outputs.log import Log
from recam.outputs.predictions import PredictionRow
from recam.outputs.slices.columns import SCHEMA, SUMMARY_SCHEMA, decode_schema
from recam.outputs.state import Part, Version
from recam.outputs.stored_rows import StoredRows
from recam.storage import files

MOST_GROUPS = 10_000  # the most values of one column that rows are counted by
_BYTES_AT_ONCE = 1 << 20  # compressed; as rows they take some thirty times as much
_ROWS_AT_ONCE = 4096  # as Python's objects, which take far more memory than Arrow's


@dataclass(frozen=True)
class FinishedRun:
    """A `FinishedRun` reads the predictions, rejections and counts that a folder of results has published."""

    folder: str
    log: Log
    metrics: dict[str, Any]

    @classmethod
    def open(cls, location: str) -> "FinishedRun":
        log = read_log(folder := files.normalize(location))
        if log.head.metrics is None:
            raise UsageError(f"{folder} holds no finished run. Give the --output of a `recam score` that has ended.")
        return cls(folder, log, log.head.metrics)

    @property
    def description(self) -> dict[str, Any]:
        """Return the run's settings, hardware and library versions, as run.json holds them."""
        return self.log.state.description

    @cached_property
    def settings(self) -> ScoreSettings:
        return self.log.state.run_document.settings

    @cached_property
    def row_format(self) -> RowFormat:
        return self.log.state.run_document.row_format

    @cached_property
    def shards(self) -> dict[str, Version]:
        """Return the description of each input shard's published results, by the shard's URI and in that order."""
        entries = sorted(self.log.entries().values(), key=attrgetter("uri"))
        return {entry.uri: entry.published for entry in entries if entry.published}

    @cached_property
    def sources(self) -> list[str]:
        return list(self.shards)

    @cached_property
    def counts(self) -> Counts:
        return Counts.total(version.counts for version in self.shards.values())

    @cached_property
    def breakdown(self) -> Breakdown:
        return Breakdown.total((version.breakdown for version in self.shards.values()), MOST_GROUPS)

    @cached_property
    def columns(self) -> list[str]:
        """Return the names of the results' columns: the built-in ones, and then those kept from the input."""
        schemas = map(decode_schema, dict.fromkeys(version.columns for version in self.shards.values()))
        return [*SCHEMA.names, *dict.fromkeys(name for schema in schemas for name in schema.names)]

    def require_answers(self) -> "FinishedRun":
        if self.settings.summaries:
            raise UsageError(f"{self.folder} holds summaries, and no answers. Give the --output of `recam score`.")
        return self

    def require_exact_inputs(self) -> None:
        """Raise UsageError unless the published results cover all the last run's inputs and no others.

        A sample, a vanished or unreadable shard, or held-back rows would put the rows' numbers off.
        """
        if self.settings.limit:
            raise UsageError(f"{self.folder} holds only a sample. Score without --limit.")
        if vanished := self.metrics.get("vanished"):
            raise UsageError(
                f"{self.folder} also holds the rows of {counted(vanished, 'shard that was', 'shards that were')} "
                "not among its last run's inputs. "
                "Score again with all the inputs, or with --prune."
            )
        if unreadable := self.metrics.get("unreadable"):
            raise UsageError("{source} could not be read: {reason}. Mend it, and score again.".format(**unreadable[0]))
        if held := self.metrics.get("held"):
            raise UsageError(
                f"A gate holds {counted(held[0]['rows'], 'row')} of {self.folder} back. Mend them, or pass --accept."
            )

    def table(self, columns: Sequence[str] | None = None) -> pa.Table:
        parts = [part for version in self.shards.values() for part in version.parts]
        tables = files.in_parallel(lambda part: self.read(part, columns).table, parts)
        table = pa.concat_tables(tables or [(SUMMARY_SCHEMA if self.settings.summaries else SCHEMA).empty_table()])
        if missing := [name for name in columns or () if name not in table.column_names]:
            raise UsageError(f"The results have no column {missing[0]!r}.")
        return (table.select(columns) if columns else table).replace_schema_metadata()

    def predictions(
        self, subtask: str | None = None, by: Sequence[str] = (), columns: Sequence[str] | None = None
    ) -> Iterator[PredictionRow]:
        """Yield the published predictions as dicts, in order of shard and row, optionally of one subtask only.

        The values of the columns `by` are listed as text under each dict's key "by". Reading only some `columns` is
        faster.
        """
        wanted = ["subtask", *columns, *by] if columns else None
        for version in self.shards.values():
            if subtask is not None and not version.counts.scored[subtask]:
                continue
            for part in version.parts:
                rows = _as_dicts(self.read(part, wanted), by)
                yield from (row for row in rows if subtask in (None, row["subtask"]))

    def parts_with_rejections(self) -> Iterator[Part]:
        return (part for version in self.shards.values() for part in version.parts if part.rejected_md5)

    def rejections(self) -> Iterator[Rejection]:
        for part in self.parts_with_rejections():
            yield from self.read(part, ()).footer.rejections

    def numbered(self, by: Sequence[str] = ()) -> Iterator[tuple[str, int, PredictionRow | Rejection]]:
        """Yield (subtask, row number within that subtask, prediction or rejection) for all published results.

        The rows are numbered from 0 across all shards, in the order of the shards' URIs.
        """
        self.require_exact_inputs()
        numbers: Counter[str] = Counter()
        for uri, version in self.shards.items():
            for stored in map(self.read, version.parts):
                rejections, rows = iter(stored.footer.rejections), _as_dicts(stored, by)
                places = set(stored.places.tolist())
                for _, of_row in groupby(enumerate(stored.numbers.tolist()), itemgetter(1)):
                    gaps = [next(rows) if place in places else next(rejections) for place, _ in of_row]
                    subtask = next((gap["subtask"] for gap in gaps if isinstance(gap, dict)), None)
                    subtask = subtask or _only_subtask(uri, version)
                    yield from ((subtask, numbers[subtask], gap) for gap in gaps)
                    numbers[subtask] += 1

    def surest_mistakes(
        self, count: int, subtask: str | None = None, known: Sequence[PredictionRow] = ()
    ) -> list[PredictionRow]:
        """Return the `count` wrong predictions with the highest confidence, each with its data file under `part`.

        Files are opened in the order of their most confident mistakes, until no other can have a more confident one.
        `known` is an earlier result, which saves work while its files are published.
        """
        parts = {
            part.name: part
            for version in self.shards.values()
            for part in version.parts
            if part.surest_mistake is not None and (subtask is None or version.counts.labelled[subtask])
        }
        surest = list(known) if all(row["part"] in parts for row in known) else []
        read = {row["part"] for row in surest}
        unread = sorted((part for name, part in parts.items() if name not in read), key=_surest, reverse=True)
        if not count:
            return surest
        for group in chunks(unread, min(count, files.PARALLEL_REQUESTS), attrgetter("size"), _BYTES_AT_ONCE):
            floor = confidence_of(surest[-1]) if len(surest) == count else -1
            if not (group := [part for part in group if np.float32(_surest(part)) > floor]):
                break
            found = files.in_parallel(lambda part: self._mistakes(part, count, subtask), group)
            surest = nlargest(count, [*surest, *(row for rows in found for row in rows)], confidence_of)
        return surest

    def read(self, part: Part, columns: Sequence[str] | None = None) -> StoredRows:
        return StoredRows.read(files.join(self.log.data, f"{part.name}.parquet"), columns)

    def _mistakes(self, part: Part, count: int, subtask: str | None) -> list[PredictionRow]:
        rows = self.read(part, SCHEMA.names)
        facts = rows.facts()[rows.places]
        is_wrong = (facts["label"] >= 0) & (facts["label"] != facts["prediction"]) & ~facts["seen"]
        wrong = np.flatnonzero(is_wrong if subtask is None else is_wrong & (facts["subtask"] == subtask))
        surest = wrong[np.argsort(-facts["confidence"][wrong], kind="stable")[:count]]
        return [row | {"part": part.name} for row in StoredRows(rows.table.take(surest), rows.footer).predictions()]


def _surest(part: Part) -> float:
    return part.surest_mistake or 0


def _as_dicts(rows: StoredRows, by: Sequence[str]) -> Iterator[PredictionRow]:
    for start in range(0, len(rows.table), _ROWS_AT_ONCE):
        yield from StoredRows(rows.table.slice(start, _ROWS_AT_ONCE), rows.footer).predictions(by)


def _only_subtask(uri: str, version: Version) -> str:
    """Return the subtask that all of a shard's scored rows have, or raise. Rejected rows are counted under it."""
    if len(version.counts.scored) != 1:
        raise UsageError(
            f"The subtask of the rejected rows of {uri} is not known, so later rows cannot be numbered. "
            "Mend those rows, and score again."
        )
    return next(iter(version.counts.scored))
