"""CSV and TSV.

Bytes pass through `csv` as Latin-1, one character each. So offsets are exact, and only the cells that are used are
decoded as UTF-8, row by row.
"""

import codecs
import csv
import io
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO

from recam.core.errors import ShardError
from recam.core.records import GAP
from recam.inputs.readers.base import HEAD_BYTES, Reader, TextReader, lines, open_text
from recam.inputs.rows import MAX_ROW_BYTES, TOO_LONG, RawRow, UnparsedRow, field_name
from recam.storage.files import File

_DELIMITERS = ",;\t"
_HEADER_LINES = 20  # a title, or Excel's `sep=;`, may stand above the header
_BYTES = "latin-1"
_BOM = codecs.BOM_UTF8.decode(_BYTES)

Line = tuple[int, str]


def open_delimited(shard: File, codec: str | None, of_passages: bool) -> Reader:
    """The header is the first line that names the required columns, and so it shows the delimiter too."""
    required = ["article"] if of_passages else ["article", "question"]
    with open_text(shard, codec, buffer_bytes=HEAD_BYTES) as stream:
        head = [line.removeprefix(_BOM) for _, line in islice(_lines(stream), _HEADER_LINES)]
    if not "".join(head).strip() and len(head) < _HEADER_LINES:
        return Delimited(shard, codec, ",", (), len(head), of_passages=of_passages)
    for number, line in enumerate(head, start=1):
        try:
            text = line.encode(_BYTES).decode()
        except UnicodeDecodeError:
            raise ShardError(shard.uri, f"line {number} is not UTF-8; save the file as UTF-8") from None
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                columns = tuple(field_name(name, of_passages) or "" for name in _cells(iter([text]), delimiter))
                if set(required) <= set(columns):
                    # A lone column shows no delimiter, and its text is likely to hold the other two.
                    delimiter = delimiter if len(columns) > 1 else "\t"
                    return Delimited(shard, codec, delimiter, columns, number, of_passages=of_passages)
    names = "the column 'article'" if of_passages else "the columns 'article' and 'question'"
    raise ShardError(shard.uri, f"no header names {names}, between commas, semicolons or tabs")


@dataclass(frozen=True)
class Delimited(TextReader):
    delimiter: str
    columns: tuple[str, ...]  # "" for those of no use
    header_lines: int

    def split(self, stream: IO[bytes], at_start: bool) -> Iterator[tuple[int, RawRow]]:
        unread = islice(_lines(stream), self.header_lines if at_start else 0, None)
        ahead: deque[Line] = deque()
        while ahead or _pull(unread, ahead):
            offset = ahead[0][0]
            row, used = self._row(ahead, unread)
            for _ in range(used):
                ahead.popleft()
            if row is not None:
                yield offset, row

    def _row(self, ahead: deque[Line], unread: Iterator[Line]) -> tuple[RawRow | None, int]:
        """The row that begins with the first line `ahead`, or None if it is blank, and the lines that it takes.

        A bad row takes one line only. Else a stray quote would swallow the good rows after it.
        """
        first, used = ahead[0][1], 0

        def feed() -> Iterator[str]:
            nonlocal used
            size, quoted_cells = 0, 0
            # Past as many cells as the header has, the row is bad. Else each of many lines could scan 1 MiB ahead.
            while (
                size <= MAX_ROW_BYTES
                and quoted_cells <= len(self.columns)
                and (used < len(ahead) or _pull(unread, ahead))
            ):
                line = ahead[used][1]
                used, size = used + 1, size + len(line)
                quoted_cells += '"' in line.replace('""', "")
                yield line

        if len(first.rstrip("\r\n")) > MAX_ROW_BYTES:
            return UnparsedRow(TOO_LONG, first.encode(_BYTES)), 1
        try:
            cells = _cells(feed(), self.delimiter)
        except csv.Error:
            cells = None
        if used > 1 and self._is_whole_row(first) and self._is_whole_row(ahead[used - 1][1]):
            cells = None  # two stray quotes, which would make one cell of all the rows between them
        if cells is not None and not "".join(cells).strip(" \t\r\n"):
            return None, used
        if cells is not None and self._fits(cells):
            return self._named(cells), used
        # Many programs write TSV without quoting, so that a quote is just a character.
        if self.delimiter == "\t" and self._fits(plain := first.rstrip("\r\n").split("\t")):
            return self._named(plain), 1
        if cells is None or used > 1:
            reason = 'a quoted cell does not end properly within 1 MiB; write a quote inside a cell as ""'
        else:
            reason = f"the row has {len(cells)} cells and the header {len(self.columns)}; quote cells with delimiters"
        return UnparsedRow(reason, first.encode(_BYTES)), 1

    def _is_whole_row(self, line: str) -> bool:
        cells = line.rstrip("\r\n").split(self.delimiter)
        if self.of_passages:  # a line of a passage may well hold a comma, but hardly a tab
            return self.delimiter == "\t" and len(cells) == len(self.columns) > 1
        return self._fits(cells) and GAP in cells[self.columns.index("question")]

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) >= len(self.columns) and not "".join(cells[len(self.columns) :]).strip()

    def _named(self, cells: list[str]) -> RawRow:
        named = ((name, cell.encode(_BYTES)) for name, cell in zip(self.columns, cells, strict=False) if name)
        return [(name, cell if cell.strip() else None) for name, cell in named]


def _lines(stream: IO[bytes]) -> Iterator[Line]:
    return lines(io.TextIOWrapper(stream, _BYTES, newline=""), ("\n", "\r"))


def _pull(unread: Iterator[Line], ahead: deque[Line]) -> bool:
    line = next(unread, None)
    ahead.extend([line] if line else [])
    return line is not None


def _cells(text: Iterator[str], delimiter: str) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), 3 * MAX_ROW_BYTES))
    return next(csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True))
