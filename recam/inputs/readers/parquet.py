"""Parquet. Spans are counted in row groups, and only the columns that are used are fetched."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pyarrow as pa

from recam.inputs.readers.base import ROW_STEP, Index, Reader, Span
from recam.inputs.rows import RawRow, field_name
from recam.storage.files import File
from recam.storage.parquet import open_parquet


def open_table(shard: File, codec: str | None, of_passages: bool) -> Reader:
    """In `.parquet.gzip`, the codec is the one inside the file."""
    return ParquetReader(shard, of_passages=of_passages)


class ParquetReader(Reader):
    def index(self) -> Index:
        with open_parquet(self.shard) as table:
            groups = [table.metadata.row_group(group) for group in range(table.num_row_groups)]
        *firsts, total = accumulate((group.num_rows for group in groups), initial=0)
        row_bytes = sum(group.total_byte_size for group in groups) / max(total, 1)

        def span(first: int, _stop: int) -> Span:
            group = bisect_right(firsts, first) - 1
            return Span(firsts[group], group) if total else Span()

        return Index(total, span, lambda first, stop: round((stop - first) * row_bytes))

    def rows(self, span: Span) -> Iterator[RawRow]:
        with open_parquet(self.shard) as table:
            names = table.schema_arrow.names
            used = [name for name in dict.fromkeys(names) if field_name(name, self.of_passages)] or names[:1]
            for group in range(span.start or 0, table.num_row_groups):
                for batch in table.iter_batches(ROW_STEP, [group], used, use_threads=False):
                    columns = list(zip(batch.schema.names, batch.columns, strict=True))
                    yield from (_cells(columns, row) for row in range(batch.num_rows))


def _cells(columns: list[tuple[str, pa.Array]], row: int) -> Iterator[tuple[str, Any]]:
    """Lazily, so that a row that is passed over costs next to nothing."""
    return ((name, column[row].as_py()) for name, column in columns)
