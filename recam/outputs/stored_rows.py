"""Results are stored in Parquet files, whose footers hold the keys, counts and rejected rows, so all commit at once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import TypeAdapter

from recam.core import heartbeat
from recam.core.breakdown import Breakdown
from recam.core.errors import RecamError
from recam.core.formats import RESULTS_FORMAT_VERSION
from recam.core.metrics import Counts
from recam.core.records import MAX_GAPS, Rejection
from recam.inputs.kept import as_text
from recam.outputs.facts import FACTS, HELD_IN, PUBLISHED_BY, Facts, count, fill_facts
from recam.outputs.row_keys import Keys, RowRanges, decode_keys, encode_keys, numbers_in, ranges_of
from recam.outputs.slices.columns import EMPTY_ROW, builtin_names, kept_schema
from recam.storage import files

AnyFooter = TypeVar("AnyFooter")
_POSITIONS_PER_ROW = MAX_GAPS + 1
_FOOTER_KEY = b"recam"


@dataclass(eq=False)
class DamagedFile(RecamError):
    uri: str

    def __str__(self) -> str:
        return f"{self.uri} is damaged or lost. Run the scoring command again, which mends that."


@dataclass(frozen=True)
class Footer:
    format_version: int
    counts: Counts
    rejections: list[Rejection]
    breakdown: Breakdown
    keys: str = ""  # each row's content key, rejected or not
    seen: RowRanges = field(default_factory=list)  # the numbers of the rows that the system was trained on
    held: dict[str, RowRanges] = field(default_factory=dict)  # by hold, as places among the keys


_FOOTER = TypeAdapter(Footer)


@dataclass(frozen=True)
class StoredRows:
    """A `StoredRows` is the content of one file of results: a table of predictions, and a footer about its rows."""

    table: pa.Table
    footer: Footer

    @classmethod
    def read(cls, uri: str, columns: Iterable[str] | None = None) -> "StoredRows":
        """Read a file of results, with those of `columns` that it has, or with all its columns."""
        found = files.read_versioned(uri)
        wanted = None if columns is None else {*columns, "row", "gap_number", "published_by"}
        return cls(*decode_file(uri, found[0] if found else b"", _FOOTER, wanted))

    @classmethod
    def tallied(
        cls,
        table: pa.Table,
        rejections: list[Rejection],
        keys: Keys,
        seen: RowRanges,
        predictions: list[dict[str, Any]] | None = None,
    ) -> "StoredRows":
        """Build the content of a result file from its predictions and rejections, with their counts in the footer.

        `predictions` is `table` as dicts, if the caller has that already.
        """
        footer = Footer(RESULTS_FORMAT_VERSION, Counts(), rejections, Breakdown(), encode_keys(keys), seen)
        rows = cls(table, footer)
        kept = {name: rows.texts(name) for name in kept_schema(table.schema).names}
        breakdown = Breakdown.of(rows.predictions() if predictions is None else predictions, kept)
        return cls(table, replace(footer, counts=count(rows.facts()), breakdown=breakdown))

    def encode(self) -> bytes:
        content = pa.BufferOutputStream()
        schema = self.table.schema.remove_metadata()
        with pq.ParquetWriter(content, schema, compression="zstd", write_page_checksum=True) as writer:
            writer.write_table(self.table)
            writer.add_key_value_metadata({_FOOTER_KEY: _FOOTER.dump_json(self.footer, exclude_defaults=True)})
        return content.getvalue().to_pybytes()

    @property
    def keys(self) -> Keys:
        return decode_keys(self.footer.keys)

    @property
    def numbers(self) -> NDArray[np.int64]:
        """Return the input row numbers of all scored and rejected rows, sorted. A row is there once for each gap."""
        return np.sort(self._positions) // _POSITIONS_PER_ROW

    @property
    def places(self) -> NDArray[np.int64]:
        """Return for each scored row its index among all the rows of a result file, the rejected ones included."""
        positions = self._positions
        return np.searchsorted(np.sort(positions), positions[: len(self.table)])

    @cached_property
    def _positions(self) -> NDArray[np.int64]:
        """Return a sort key, by row and then by gap, for each scored row and then for each rejected row."""
        scored = self.table["row"].to_numpy() * _POSITIONS_PER_ROW
        if "gap_number" in builtin_names(self.table.schema):
            scored = scored + self.table["gap_number"].fill_null(-1).to_numpy() + 1
        rejected = (
            rejection.row * _POSITIONS_PER_ROW + (0 if rejection.gap_number is None else rejection.gap_number + 1)
            for rejection in self.footer.rejections
        )
        return np.concatenate([scored, np.fromiter(rejected, np.int64)])

    def predictions(self, by: Sequence[str] = ()) -> list[dict[str, Any]]:
        """Return the scored rows as dicts of recam's own columns, with `seen` for whether training had the row.

        The values of the columns `by` are listed as text under each dict's key "by".
        """
        seen = set(numbers_in(self.footer.seen))
        table = self.table.select(builtin_names(self.table.schema))
        rows = [EMPTY_ROW | row | {"seen": row["row"] in seen} for row in table.to_pylist()]
        if by:
            for row, *values in zip(rows, *map(self.texts, by), strict=True):
                row["by"] = values
        return rows

    def texts(self, name: str) -> Iterator[str]:
        """Yield each value of a column as text, which is empty for a null or if the column is missing."""
        table = self.table
        column = table[name].combine_chunks() if name in table.column_names else pa.nulls(len(table))
        return (as_text(column.slice(row, 1)) or "" for row in range(len(table)))

    def facts(self) -> Facts:
        numbers = self.numbers
        facts = np.zeros(len(numbers), FACTS)
        facts["number"], facts["key"] = numbers, self.keys
        facts["gap_number"] = np.sort(self._positions) % _POSITIONS_PER_ROW - 1
        facts["seen"] = np.isin(numbers, list(numbers_in(self.footer.seen)))
        fill_facts(facts, self.places, self.table)
        for hold_id, ranges in self.footer.held.items():
            facts["status"][list(numbers_in(ranges))] = HELD_IN + hold_id
        return facts

    def only(self, wanted: NDArray[np.bool_]) -> "StoredRows":
        """Return a result file's content with only the rows that a boolean mask selects, and its counts redone.

        The mask covers both scored and rejected rows.
        """
        if wanted.all():
            return self
        numbers, new_places = set(self.numbers[wanted].tolist()), (wanted.cumsum() - 1).tolist()

        def remaining(places: RowRanges) -> RowRanges:
            return ranges_of(new_places[place] for place in numbers_in(places) if wanted[place])

        table = self.table.filter(pa.array(wanted[self.places], pa.bool_()))
        rejections = list(compress(self.footer.rejections, np.delete(wanted, self.places)))
        seen = ranges_of(number for number in numbers_in(self.footer.seen) if number in numbers)
        rows = StoredRows.tallied(table, rejections, self.keys[wanted], seen)
        held = {hold_id: left for hold_id, ranges in self.footer.held.items() if (left := remaining(ranges))}
        return StoredRows(table, replace(rows.footer, held=held))

    def with_statuses(self, statuses: NDArray[np.object_]) -> "StoredRows":
        """Return a copy of a result file's content that records whether each row is published or held back.

        The run that published a row goes in the column `published_by`, and the held-back rows are listed in the footer.
        """
        distinct = set(statuses.tolist())
        runs = {status: status.removeprefix(PUBLISHED_BY) for status in distinct if status.startswith(PUBLISHED_BY)}
        column = pa.array(list(map(runs.get, statuses[self.places])), pa.string())
        table = self.table.set_column(self.table.column_names.index("published_by"), "published_by", column)
        held = {
            status.removeprefix(HELD_IN): ranges_of(np.flatnonzero(statuses == status).tolist())
            for status in distinct
            if status.startswith(HELD_IN)
        }
        return StoredRows(table, replace(self.footer, held=held))


def decode_file(
    uri: str, content: bytes, footer: TypeAdapter[AnyFooter], columns: set[str] | None = None
) -> tuple[pa.Table, AnyFooter]:
    """Return the table and the parsed footer in a Parquet file's bytes, or raise `DamagedFile`."""
    heartbeat.tick()
    try:
        # A thread of Arrow's that still holds Python's bytes when the interpreter ends aborts the process.
        file = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False, page_checksum_verification=True)
        names = None if columns is None else [name for name in file.schema_arrow.names if name in columns]
        table = file.read(names, use_threads=False)
        if len(table) != file.metadata.num_rows:
            raise ValueError("rows are missing")
        return table, footer.validate_json(file.metadata.metadata[_FOOTER_KEY])
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise DamagedFile(uri) from error
