"""This module reads Parquet files. Spans count row groups, and only the columns that are used are fetched."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from recam.inputs.columns import Columns
from recam.inputs.readers.base import READ_BYTES, ROW_STEP, Index, Reader, Span
from recam.inputs.readers.columnar import ColumnarReader, table_rows
from recam.inputs.rows import RawRow
from recam.storage.files import File
from recam.storage.parquet import open_parquet


def open_parquet_reader(shard: File, columns: Columns, codec: str | None) -> Reader:
    """Return a Parquet file's reader. It ignores `codec`, which in `.parquet.gzip` is the one inside the file."""
    return ParquetReader(shard, columns)


class ParquetReader(ColumnarReader):
    def column_names(self) -> Sequence[str]:
        with open_parquet(self.shard) as table:
            return table.schema_arrow.names if table.metadata.num_rows else ()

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
            used = [name for name in dict.fromkeys(names) if self.columns.reads(name)] or names[:1]
            for group in range(span.start or 0, table.num_row_groups):
                for batch in table.iter_batches(ROW_STEP, [group], used, use_threads=False):
                    yield from table_rows(batch, self.columns)
