"""This module defines what every reader does, and what the readers of text files share."""

import io
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, AnyStr

import pyarrow as pa

from recam.inputs.columns import Columns
from recam.inputs.rows import MAX_ROW_BYTES, RawRow
from recam.storage import files
from recam.storage.files import File
from recam.storage.parquet import damage_explained

ROW_STEP = 32  # slices begin at multiples of it, so changing it needs a new output format version
READ_BYTES = 4 << 20
HEAD_BYTES = 64 << 10


@dataclass(frozen=True)
class Span:
    """A `Span` is a stretch of a file that can be read by itself. `start` and `stop` are in the reader's own units."""

    first_row: int = 0
    start: int | None = None  # None: from the file's first row
    stop: int | None = None


@dataclass(frozen=True)
class Index:
    """An `Index` gives a file's number of rows, and where any run of them lies."""

    rows: int
    span: Callable[[int, int], Span]  # given (first, stop), returns a span that holds those rows
    size: Callable[[int, int], int]  # given (first, stop), returns roughly their bytes, uncompressed


@dataclass(frozen=True)
class Reader(ABC):
    """A `Reader` reads the raw rows of one file, and raises ShardError if the file cannot be read at all.

    It holds nothing open, since it travels to workers with each slice.
    """

    shard: File
    columns: Columns

    @abstractmethod
    def names(self) -> Iterator[Sequence[str]]:
        """Yield the names in a file: its columns once if it has a schema or header, and else each row's fields."""

    @abstractmethod
    def index(self, most_rows: int | None = None) -> Index:
        """Return an index of the file: its number of rows, and where any range of them lies and how large it is.

        With `most_rows`, only so many rows are indexed.
        """

    @abstractmethod
    def rows(self, span: Span, buffer_bytes: int = READ_BYTES) -> Iterator[RawRow]:
        """Yield every unparsed row, good or bad, in the stretch `span` of the file.

        A row reads the same from any span that holds it.
        """


@dataclass(frozen=True)
class TextReader(Reader):
    """A `TextReader` reads a text file, which may be compressed. Its spans count bytes."""

    codec: str | None

    @abstractmethod
    def split(self, stream: IO[bytes], at_start: bool) -> Iterator[tuple[int, RawRow]]:
        """Yield each row of `stream` with its offset.

        The stream begins at a row, or where the file does if `at_start`.
        """

    def index(self, most_rows: int | None = None) -> Index:
        starts = array("q")  # the offset of every ROW_STEP-th row
        total, last_offset = 0, 0
        with open_text(self.shard, self.codec) as stream:
            for offset, _ in islice(self.split(stream, at_start=True), most_rows or None):
                last_offset = offset
                if total % ROW_STEP == 0:
                    starts.append(offset)
                total += 1

        def span(first: int, stop: int) -> Span:
            if self.codec or not total:  # a compressed file can be read only from its start
                return Span()
            return Span(first, starts[first // ROW_STEP], starts[stop // ROW_STEP] if stop < total else None)

        def size(first: int, stop: int) -> int:
            if not total:
                return 0
            end = starts[stop // ROW_STEP] if stop < total else last_offset  # near enough to the file's end
            return end - starts[first // ROW_STEP]

        return Index(total, span, size)

    def rows(self, span: Span, buffer_bytes: int = READ_BYTES) -> Iterator[RawRow]:
        with open_text(self.shard, self.codec, span.start or 0, span.stop, buffer_bytes) as stream:
            yield from (row for _, row in self.split(stream, at_start=span.start is None))


@contextmanager
def open_text(
    shard: File, codec: str | None, start: int = 0, stop: int | None = None, buffer_bytes: int = READ_BYTES
) -> Iterator[IO[bytes]]:
    """Open a range of a file as a stream of decompressed bytes. Damage found while reading raises ShardError."""
    stream = files.stream(shard, start, stop, buffer_bytes)
    with damage_explained(shard, codec or "text"):
        yield io.BufferedReader(pa.CompressedInputStream(stream, codec), HEAD_BYTES) if codec else stream


def lines(stream: IO[AnyStr], endings: tuple[AnyStr, ...]) -> Iterator[tuple[int, AnyStr]]:
    """Yield each line of a stream with its offset. A line past the limit is cut just after it, and never held whole."""
    end = 0
    while line := stream.readline(MAX_ROW_BYTES + len("\r\n")):
        offset, end, rest = end, end + len(line), line
        while rest and not rest.endswith(endings):
            rest = stream.readline(MAX_ROW_BYTES)
            end += len(rest)
        yield offset, line
