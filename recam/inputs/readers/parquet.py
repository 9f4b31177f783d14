"""Parquet. Spans are counted in row groups, and only the columns that are used are fetched."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import pyarrow as pa

from recam.inputs.columns import Columns
from recam.inputs.readers.base import READ_BYTES, ROW_STEP, Index, Reader, Span
from recam.inputs.rows import RawRow
from recam.storage.files import File
from recam.storage.parquet import open_parquet


def open_table(shard: File, columns: Columns, codec: str | None) -> Reader:
    """In `.parquet.gzip`, the codec is the one inside the file."""
    return ParquetReader(shard, columns)


class ParquetReader(Reader):
    def names(self) -> Iterator[Sequence[str]]:
        with open_parquet(self.shard) as table:
            yield from [table.schema_arrow.names] * bool(table.metadata.num_rows)

    def index(self, most_rows: int | None = None) -> Index:
        with open_parquet(self.shard) as table:
            groups = [table.metadata.row_group(group) for group in range(table.num_row_groups)]
        *firsts, total = accumulate((group.num_rows for group in groups), initial=0)
        row_bytes = sum(group.total_byte_size for group in groups) / max(total, 1)

        def span(first: int, _stop: int) -> Span:
            group = bisect_right(firsts, first) - 1
            return Span(firsts[group], group) if total else Span()

        return Index(min(total, most_rows or total), span, lambda first, stop: round((stop - first) * row_bytes))

    def rows(self, span: Span, buffer_bytes: int = READ_BYTES) -> Iterator[RawRow]:
        with open_parquet(self.shard) as table:
            names = table.schema_arrow.names
            used = [name for name in dict.fromkeys(names) if self.columns.use(name)] or names[:1]
            for group in range(span.start or 0, table.num_row_groups):
                for batch in table.iter_batches(ROW_STEP, [group], used, use_threads=False):
                    yield from table_rows(batch, self.columns)


def table_rows(batch: pa.RecordBatch, columns: Columns) -> Iterator[RawRow]:
    """Lazily, so that a row that is passed over costs next to nothing."""
    cells: list[list[Any]] = []

    def row(number: int) -> Iterator[tuple[str, Any]]:
        if not cells:
            cells.extend(_cells(column, name, columns) for name, column in zip(names, batch.columns, strict=True))
        yield from zip(names, [own[number] for own in cells], strict=True)

    names = batch.schema.names
    return map(row, range(batch.num_rows))


def _cells(column: pa.Array, name: str, columns: Columns) -> list[Any]:
    """Plain values, or arrays of one, which keep their type. A value that Python cannot hold costs only its row."""
    if not ((use := columns.use(name)) and use.kept_as):
        with suppress(ValueError, OverflowError):
            return column.to_pylist()
    column = column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column
    return [column.slice(row, 1) for row in range(len(column))]
