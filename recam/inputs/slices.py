"""This module cuts shards into slices, the unit of work, retry and commit, and reads their rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from threading import Lock

from recam.core.errors import ShardError, UsageError
from recam.core.formats import RowFormat
from recam.core.records import Passage, Question, Rejection, text_size
from recam.inputs.columns import QUESTIONS, Columns
from recam.inputs.readers.base import ROW_STEP, Reader, Span
from recam.inputs.rows import RawRow, Record, parse_passage, parse_row
from recam.inputs.survey import open_checked, require_named_columns
from recam.storage.files import File

# These fix the slices' bounds, so changing one needs a new output format version.
SLICES_PER_SHARD = 16
MAX_SLICE_ROWS = 4096

PIECE_BYTES = 16 << 20  # of a slice's text that is held at once


@dataclass(frozen=True)
class Slice:
    """A `Slice` is a run of a shard's rows that can be read alone. It is number `index` of the shard's `count`."""

    reader: Reader
    index: int
    count: int
    first_row: int
    rows: int
    span: Span
    size: int  # in bytes, uncompressed, and roughly

    def __str__(self) -> str:
        return f"rows {self.first_row} to {self.first_row + self.rows - 1}"

    @property
    def shard(self) -> File:
        return self.reader.shard


def slice_rows(shard_rows: int) -> int:
    """Return the number of rows in each slice of a shard that has `shard_rows` rows.

    That gives enough slices to keep workers busy on one small file, and few files for a large corpus.
    """
    steps = math.ceil(shard_rows / SLICES_PER_SHARD / ROW_STEP)
    return min(max(steps, 1) * ROW_STEP, MAX_SLICE_ROWS)


def cut(shard: File, columns: Columns = QUESTIONS, most_rows: int | None = None) -> list[Slice]:
    """Divide an input file, or its first `most_rows` rows, into slices: ranges of rows that can be read alone.

    An empty file gives one empty slice.
    """
    reader = open_checked(shard, columns)
    index = reader.index(most_rows)
    size = slice_rows(index.rows)
    firsts = range(0, max(index.rows, 1), size)
    bounds = ((first, min(first + size, index.rows)) for first in firsts)
    return [
        Slice(reader, number, len(firsts), first, stop - first, index.span(first, stop), index.size(first, stop))
        for number, (first, stop) in enumerate(bounds)
    ]


class SliceReader:
    """A `SliceReader` reads slices, and goes on from where its last one ended if it can.

    So a worker passes through a compressed file, or a large row group, once, and not once for each slice.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._place: tuple[Reader, Span] | None = None
        self._rows: Iterator[RawRow] = iter(())
        self._next_row = 0

    def read_piece(self, part: Slice, subtask: str | None) -> tuple[list[Question | Rejection], Slice | None]:
        """Read and parse the next rows of a slice of an input file, until their text fills PIECE_BYTES.

        Return their questions and rejections, and the unread rest of the slice or None.
        """
        return self._read(part, lambda raw, row: parse_row(raw, part.shard.uri, row, subtask, part.reader.columns))

    def read_passages(self, part: Slice) -> Iterator[list[Passage | Rejection]]:
        """Read a slice of an input file's rows, and yield lists of passages and rejections.

        Each list holds about PIECE_BYTES of text at most.
        """
        rest: Slice | None = part
        while rest:
            rows, rest = self._read(
                rest, lambda raw, row: [parse_passage(raw, part.shard.uri, row, part.reader.columns)]
            )
            yield rows

    def _read(self, part: Slice, parse: Callable[[RawRow, int], list[Record]]) -> tuple[list[Record], Slice | None]:
        with self._lock:
            place = (part.reader, part.span)
            can_continue = place == self._place and self._next_row <= part.first_row
            self._place = None  # so that a read that fails is never continued
            if not can_continue:
                self._rows = part.reader.rows(part.span)
                self._next_row = part.span.first_row
            skipped = part.first_row - self._next_row
            records: list[Record] = []
            rows_read, size = 0, 0
            for row, raw in enumerate(islice(self._rows, skipped, skipped + part.rows), start=part.first_row):
                gaps = parse(raw, row)
                records += gaps
                rows_read += 1
                size += sum(map(text_size, gaps))
                if size >= PIECE_BYTES:
                    break
            if rows_read < part.rows and size < PIECE_BYTES:
                raise ShardError(part.shard.uri, "it holds fewer rows than its index says")
            self._place = place
            self._next_row = part.first_row + rows_read
            if rows_read == part.rows:
                return records, None
            return records, replace(part, first_row=self._next_row, rows=part.rows - rows_read)


def read_shard(shard: File, subtask: str | None, columns: Columns = QUESTIONS) -> Iterator[Question | Rejection]:
    """Read an input file lazily, and return an iterator over a question or a rejection for each gap of each row."""
    rows = open_checked(shard, columns).rows(Span())
    return (gap for row, raw in enumerate(rows) for gap in parse_row(raw, shard.uri, row, subtask, columns))


def read_passages(shard: File, columns: Columns) -> Iterator[Passage | Rejection]:
    rows = open_checked(shard, columns).rows(Span())
    return (parse_passage(raw, shard.uri, row, columns) for row, raw in enumerate(rows))


def read_shards(shards: Sequence[File], subtask: str | None, form: RowFormat) -> Iterator[Question | Rejection]:
    """Return an iterator over a question or a rejection for each gap of each row in all the input files.

    It first checks that the columns that --column and --keep-columns name exist.
    """
    columns = Columns(form)
    require_named_columns(shards, columns)
    return (row for shard in shards for row in read_shard(shard, subtask, columns))


def usable_rows(shards: Sequence[File], form: RowFormat | None = None) -> Iterator[Question]:
    """Yield the shards' questions without the rejected rows, and raise UsageError at a row with many gaps.

    The experiments use this, since they compare systems and peers that take one gap.
    """
    for row in read_shards(shards, None, form or RowFormat()):
        if row.gap_number is not None:
            raise UsageError(f"Row {row.row} of {row.source} has many gaps. Give rows of one gap to this command.")
        if isinstance(row, Question):
            yield row
