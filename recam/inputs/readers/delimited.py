"""CSV and TSV.

Bytes pass through `csv` as Latin-1, one character each. So offsets are exact, and only the cells that are used are
decoded as UTF-8, row by row.
"""

import codecs
import csv
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import IO

from recam.core.errors import ShardError
from recam.inputs.columns import Columns, ColumnUse, path_columns
from recam.inputs.readers.base import HEAD_BYTES, Reader, TextReader, lines, open_text
from recam.inputs.rows import MAX_ROW_BYTES, TOO_LONG, RawRow, UnparsedRow
from recam.storage.files import File

_DELIMITERS = ",;\t|"
_HEADER_LINES = 20  # a title, or Excel's `sep=;`, may stand above the header
_COLUMN_NAME = re.compile(r"(?!.*@|.*[.!?]$)(?=.{1,40}$)\S+(?:\s+\S+){0,2}")  # up to three words, and no sentence
_BYTES = "latin-1"
_BOM = codecs.BOM_UTF8.decode(_BYTES)
_ESCAPED, _UNESCAPED = re.compile(r'\\["\\]'), {'\\"': '""', "\\\\": "\\"}

Line = tuple[int, str]


def open_delimited(shard: File, columns: Columns, codec: str | None) -> Reader:
    """The header is the first line that names the required columns, and so it shows the delimiter too."""
    with open_text(shard, codec, buffer_bytes=HEAD_BYTES) as stream:
        head = [line.removeprefix(_BOM) for _, line in islice(_lines(stream), _HEADER_LINES)]
    if not "".join(head).strip() and len(head) < _HEADER_LINES:
        return Delimited(shard, columns, codec, ",", (), len(head), False)
    likeliest: list[str] = []
    for number, line in enumerate(head, start=1):
        try:
            text = line.encode(_BYTES).decode()
        except UnicodeDecodeError:
            if len(likeliest) > 1:
                break
            raise ShardError(shard.uri, f"line {number} is not UTF-8; save the file as UTF-8") from None
        splits = {}
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                splits[delimiter] = names = _cells(iter([text]), delimiter)
                if not columns.missing([*names, *path_columns(shard.uri)]):
                    # A lone column shows no delimiter, and its text is likely to hold the others.
                    delimiter, is_quoted = delimiter if len(names) > 1 else "\t", text.rstrip().endswith('"')
                    return Delimited(shard, columns, codec, delimiter, tuple(names), number, is_quoted)
        if len(list(filter(None, likeliest))) < 2 and not text.startswith("sep="):
            likeliest = max([likeliest, *splits.values()], key=lambda names: len(list(filter(None, names))))
    if not all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in likeliest if cell.strip()):
        # These may be the cells of a row, which no message quotes.
        required = ", ".join(columns.missing(path_columns(shard.uri)))
        raise ShardError(
            shard.uri, f"no line near its start names the columns {required}; add a header, or pass --column"
        )
    reason = columns.why_missing([*filter(None, likeliest), *path_columns(shard.uri)])
    raise ShardError(shard.uri, f"{reason}. If those are not the names of columns, add a header")


@dataclass(frozen=True)
class Delimited(TextReader):
    delimiter: str
    header: tuple[str, ...]
    header_lines: int
    quotes_all_text: bool  # as R does, so that a bare NA is no text

    def names(self) -> Iterator[Sequence[str]]:
        return iter([self.header] * bool(self.header))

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
        first, escape = ahead[0][1], self.columns.format.csv_escape
        if len(first.rstrip("\r\n")) > MAX_ROW_BYTES:
            return UnparsedRow(TOO_LONG, first.encode(_BYTES)), 1
        cells, taken = self._parse(ahead, unread, escape == "backslash")
        if cells is not None and not "".join(cells).strip(" \t\r\n"):
            return None, len(taken)
        if escape == "auto" and any('\\"' in line for line in taken) and self._quoted_cell.search(first):
            if not self._fits(cells):
                escaped = self._parse(ahead, unread, backslashes=True)
                cells, taken = escaped if self._fits(escaped[0]) else (cells, taken)
            elif (
                self._fits(other := self._parse(deque(islice(ahead, len(taken))), iter(()), True)[0]) and other != cells
            ):
                reason = 'a \\" in it can be read in two ways; pass --csv-escape backslash, or --csv-escape quote'
                return UnparsedRow(reason, first.encode(_BYTES)), len(taken)
        if cells and self._fits(cells):
            return self._named(cells, taken), len(taken)
        # Many programs write TSV without quoting, so that a quote is just a character.
        if self.delimiter == "\t" and self._fits(plain := first.rstrip("\r\n").split("\t")):
            return self._named(plain, [first]), 1
        if cells is None or len(taken) > 1:
            reason = 'a quoted cell does not end properly within 1 MiB; write a quote inside a cell as ""'
        else:
            reason = f"the row has {len(cells)} cells and the header {len(self.header)}; quote cells with delimiters"
        return UnparsedRow(reason, first.encode(_BYTES)), 1

    def _parse(
        self, ahead: deque[Line], unread: Iterator[Line], backslashes: bool
    ) -> tuple[list[str] | None, list[str]]:
        """The next row's cells, if its quotes pair up, and the lines that were read for it."""
        taken: list[str] = []

        def feed() -> Iterator[str]:
            size, quoted_cells = 0, 0
            # Past as many cells as the header has, the row is bad. Else each of many lines could scan 1 MiB ahead.
            while (
                size <= MAX_ROW_BYTES
                and quoted_cells <= len(self.header)
                and (len(taken) < len(ahead) or _pull(unread, ahead))
            ):
                line = ahead[len(taken)][1]
                # Not by csv's `escapechar`, which would also drop the backslash of C:\Users.
                line = _ESCAPED.sub(lambda found: _UNESCAPED[found[0]], line) if backslashes else line
                taken.append(line)
                size += len(line)
                quoted_cells += '"' in line.replace('""', "")
                yield line

        try:
            cells = _cells(feed(), self.delimiter)
        except csv.Error:
            return None, taken
        # Two stray quotes would make one cell of all the rows between them.
        is_merged = len(taken) > 1 and self._is_whole_row(taken[0]) and self._is_whole_row(taken[-1])
        return None if is_merged else cells, taken

    def _is_whole_row(self, line: str) -> bool:
        cells = line.rstrip("\r\n").split(self.delimiter)
        if self.columns.kind != "questions":  # a line of a passage may well hold a comma, but hardly a tab
            return self.delimiter == "\t" and len(cells) == len(self.header) > 1
        gap = self.columns.format.gap.encode().decode(_BYTES)
        return self._fits(cells) and any(
            gap in cells[place] for place, _, use in self._used if "question" in use.fields
        )

    def _fits(self, cells: list[str] | None) -> bool:
        return cells is not None and len(cells) >= len(self.header) and not "".join(cells[len(self.header) :]).strip()

    def _named(self, cells: list[str], taken: list[str]) -> RawRow:
        null = self.columns.format.csv_null
        if null is None and "NA" in cells and self.quotes_all_text:
            without = _cells((self._bare_na.sub(r"\1", line) for line in taken), self.delimiter)
            cells = [cell and other and cell for cell, other in zip(cells, without, strict=False)]
        elif null is None and "NA" in cells and self._last_option is not None and cells[self._last_option] == "NA":
            reason = "its last option is NA; pass --csv-null NA if that stands for none, or else --csv-null ''"
            return UnparsedRow(reason, taken[0].encode(_BYTES))
        return [
            (name, cell.encode(_BYTES) if cell.strip(" \t\r\n\v\f") and cell != "\\N" and cell != null else None)
            for place, name, _ in self._used
            for cell in [cells[place]]
        ]

    @cached_property
    def _used(self) -> list[tuple[int, str, ColumnUse]]:
        return [(place, name, use) for place, name in enumerate(self.header) if (use := self.columns.use(name))]

    @cached_property
    def _last_option(self) -> int | None:
        """Its place, if rows may have fewer options than the file has columns for."""
        places = {own: place for place, _, use in self._used for own in use.fields if own.startswith("option_")}
        return places.get(f"option_{len(places) - 1}") if len(places) > 2 else None

    @cached_property
    def _quoted_cell(self) -> re.Pattern[str]:
        return re.compile(f'(?:^|{re.escape(self.delimiter)}) *+"')

    @cached_property
    def _bare_na(self) -> re.Pattern[str]:
        return re.compile(f"(^|{re.escape(self.delimiter)})NA(?=[{re.escape(self.delimiter)}\r\n]|$)")


def _lines(stream: IO[bytes]) -> Iterator[Line]:
    return lines(io.TextIOWrapper(stream, _BYTES, newline=""), ("\n", "\r"))


def _pull(unread: Iterator[Line], ahead: deque[Line]) -> bool:
    line = next(unread, None)
    ahead.extend([line] if line else [])
    return line is not None


def _cells(text: Iterator[str], delimiter: str) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), 3 * MAX_ROW_BYTES))
    return next(csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True))
