"""This module reads Arrow's IPC files, such as Feather's, and its IPC streams. Spans count record batches."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import pyarrow as pa

from recam.core.errors import ShardError
from recam.inputs.columns import Columns
from recam.inputs.readers.base import HEAD_BYTES, READ_BYTES, ROW_STEP, Index, Reader, Span
from recam.inputs.readers.columnar import ColumnarReader, table_rows
from recam.inputs.rows import RawRow
from recam.storage import files
from recam.storage.files import File
from recam.storage.parquet import damage_explained

_FILE_MAGIC = b"ARROW1"


def open_arrow(shard: File, columns: Columns, codec: str | None) -> Reader:
    if codec:
        raise ShardError(shard.uri, "it is an Arrow file that is compressed as a whole; unpack it")
    return ArrowReader(shard, columns)


class ArrowReader(ColumnarReader):
    def column_names(self) -> Sequence[str]:
        return next((batch.schema.names for batch in self._batches(0) if batch.num_rows), ())

    def index(self, most_rows: int | None = None) -> Index:
        sizes = [(batch.num_rows, batch.nbytes) for batch in self._batches(0)]
        *firsts, total = accumulate((rows for rows, _ in sizes), initial=0)
        row_bytes = sum(size for _, size in sizes) / max(total, 1)
        can_seek = total > 0 and self._has_file_format()  # a stream can be read only from its start

        def span(first: int, _stop: int) -> Span:
            number = bisect_right(firsts, first) - 1
            return Span(firsts[number], number) if can_seek else Span()

        return Index(min(total, most_rows or total), span, lambda first, stop: round((stop - first) * row_bytes))

    def rows(self, span: Span, buffer_bytes: int = READ_BYTES) -> Iterator[RawRow]:
        for batch in self._batches(span.start or 0):
            used = batch.select([place for place, name in enumerate(batch.schema.names) if self.columns.reads(name)])
            for first in range(0, batch.num_rows, ROW_STEP):
                yield from table_rows(used.slice(first, ROW_STEP), self.columns)

    def _has_file_format(self) -> bool:
        return files.RangeReader(self.shard).read(len(_FILE_MAGIC)) == _FILE_MAGIC

    def _batches(self, first: int) -> Iterator[pa.RecordBatch]:
        """Yield the validated record batches, from number `first` on. For a stream, `first` must be 0."""
        source = files.stream(self.shard, buffer_bytes=HEAD_BYTES)
        with damage_explained(self.shard, "Arrow or Feather 2"):
            if self._has_file_format():
                reader = pa.ipc.open_file(source)
                batches: Iterator[pa.RecordBatch] = map(reader.get_batch, range(first, reader.num_record_batches))
            else:
                batches = iter(pa.ipc.open_stream(source))
            for batch in batches:
                batch.validate(full=True)  # the format has no checksums, and a damaged offset would crash the process
                yield batch
