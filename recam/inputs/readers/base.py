"""What every reader does, and what those of text share."""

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
    """A stretch of a file that can be read by itself. `start` and `stop` are in the reader's own units."""

    first_row: int = 0
    start: int | None = None  # None: from the file's first row
    stop: int | None = None


@dataclass(frozen=True)
class Index:
    rows: int
    span: Callable[[int, int], Span]  # one that holds the rows from the first number up to the second
    size: Callable[[int, int], int]  # of those rows in bytes, uncompressed, and roughly


@dataclass(frozen=True)
class Reader(ABC):
    """Travels to workers with each slice. A file that cannot be read at all raises ShardError."""

    shard: File
    columns: Columns

    @abstractmethod
    def names(self) -> Iterator[Sequence[str]]:
        """Of a table's columns if it has rows, or else of each row's fields."""

    @abstractmethod
    def index(self, most_rows: int | None = None) -> Index:
        """Count the rows, and find where reading can begin."""

    @abstractmethod
    def rows(self, span: Span, buffer_bytes: int = READ_BYTES) -> Iterator[RawRow]:
        """Every row in `span`, good or bad, and the same rows whichever span they are read from."""


@dataclass(frozen=True)
class TextReader(Reader):
    codec: str | None

    @abstractmethod
    def split(self, stream: IO[bytes], at_start: bool) -> Iterator[tuple[int, RawRow]]:
        """Each row with its offset in `stream`, which begins at a row or, if `at_start`, where the file does."""

    def index(self, most_rows: int | None = None) -> Index:
        starts, total, offset = array("q"), 0, 0
        with open_text(self.shard, self.codec) as stream:
            for offset, _ in islice(
                self.split(stream, at_start=True), most_rows or None
            ):  # the last offset stands for the end
                if total % ROW_STEP == 0:
                    starts.append(offset)
                total += 1

        def span(first: int, stop: int) -> Span:
            if self.codec or not total:  # a compressed file can be read only from its start
                return Span()
            return Span(first, starts[first // ROW_STEP], starts[stop // ROW_STEP] if stop < total else None)

        def size(first: int, stop: int) -> int:
            return (starts[stop // ROW_STEP] if stop < total else offset) - starts[first // ROW_STEP] if total else 0

        return Index(total, span, size)

    def rows(self, span: Span, buffer_bytes: int = READ_BYTES) -> Iterator[RawRow]:
        with open_text(self.shard, self.codec, span.start or 0, span.stop, buffer_bytes) as stream:
            yield from (row for _, row in self.split(stream, at_start=span.start is None))


@contextmanager
def open_text(
    shard: File, codec: str | None, start: int = 0, stop: int | None = None, buffer_bytes: int = READ_BYTES
) -> Iterator[IO[bytes]]:
    stream = files.stream(shard, start, stop, buffer_bytes)
    with damage_explained(shard, codec or "text"):
        yield io.BufferedReader(pa.CompressedInputStream(stream, codec), HEAD_BYTES) if codec else stream


def lines(stream: IO[AnyStr], endings: tuple[AnyStr, ...]) -> Iterator[tuple[int, AnyStr]]:
    """Each line with its offset. Of a line past the limit only enough to tell, so that it is never held whole."""
    end = 0
    while line := stream.readline(MAX_ROW_BYTES + len("\r\n")):
        offset, end, rest = end, end + len(line), line
        while rest and not rest.endswith(endings):
            rest = stream.readline(MAX_ROW_BYTES)
            end += len(rest)
        yield offset, line
