"""This module reads CSV and TSV files.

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
_LATIN_1 = "latin-1"
_BOM = codecs.BOM_UTF8.decode(_LATIN_1)
_ESCAPED, _UNESCAPED = re.compile(r'\\["\\]'), {'\\"': '""', "\\\\": "\\"}

Line = tuple[int, str]  # an offset, and the line that begins there


def open_delimited(shard: File, columns: Columns, codec: str | None) -> Reader:
    """Find a CSV or TSV file's header and delimiter, and return its reader.

    The header is the first line that names the required columns when it is split at one of the delimiters.
    """
    with open_text(shard, codec, buffer_bytes=HEAD_BYTES) as stream:
        head = [line.removeprefix(_BOM) for _, line in islice(_lines(stream), _HEADER_LINES)]
    if not "".join(head).strip() and len(head) < _HEADER_LINES:
        return Delimited(shard, columns, codec, ",", (), len(head), False)
    likeliest: list[str] = []  # the cells that look most like a header, for the message if no line is one
    for number, line in enumerate(head, start=1):
        try:
            text = line.encode(_LATIN_1).decode()
        except UnicodeDecodeError:
            if len(likeliest) > 1:
                break
            raise ShardError(shard.uri, f"line {number} is not UTF-8; save the file as UTF-8") from None
        splits = {}
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                splits[delimiter] = names = _parse_cells(iter([text]), delimiter)
                if not columns.missing([*names, *path_columns(shard.uri)]):
                    if len(names) <= 1:  # a lone column shows no delimiter, and its text is least likely to hold a tab
                        delimiter = "\t"
                    is_quoted = text.rstrip().endswith('"')
                    return Delimited(shard, columns, codec, delimiter, tuple(names), number, is_quoted)
        if _count_filled(likeliest) < 2 and not text.startswith("sep="):
            likeliest = max([likeliest, *splits.values()], key=_count_filled)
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
    """A `Delimited` reads the rows of a CSV or TSV file whose header and delimiter are known."""

    delimiter: str
    header: tuple[str, ...]
    header_lines: int
    quotes_all_text: bool  # as R does, so that a bare NA is no text

    def names(self) -> Iterator[Sequence[str]]:
        return iter([self.header] if self.header else [])

    def split(self, stream: IO[bytes], at_start: bool) -> Iterator[tuple[int, RawRow]]:
        unread = islice(_lines(stream), self.header_lines if at_start else 0, None)
        ahead: deque[Line] = deque()  # lines that were read in search of a row's end, and belong to no row yet
        while ahead or _read_ahead(unread, ahead):
            offset = ahead[0][0]
            row, used = self._next_row(ahead, unread)
            for _ in range(used):
                ahead.popleft()
            if row is not None:
                yield offset, row

    def _next_row(self, ahead: deque[Line], unread: Iterator[Line]) -> tuple[RawRow | None, int]:
        """Parse the CSV row that begins at the first line of `ahead`, and return it with its number of lines.

        The row is None if it is blank. A row that does not parse comes back with the reason, and takes one line only.
        Otherwise a stray quote would swallow the good rows after it.
        """
        first, escape = ahead[0][1], self.columns.format.csv_escape
        if len(first.rstrip("\r\n")) > MAX_ROW_BYTES:
            return UnparsedRow(TOO_LONG, first.encode(_LATIN_1)), 1
        cells, taken = self._parse(ahead, unread, backslashes=escape == "backslash")
        if cells is not None and not "".join(cells).strip(" \t\r\n"):
            return None, len(taken)
        if escape == "auto" and any('\\"' in line for line in taken) and self._quoted_cell.search(first):
            if self._fits(cells):
                same_lines = deque(islice(ahead, len(taken)))
                unescaped, _ = self._parse(same_lines, iter(()), backslashes=True)
                if self._fits(unescaped) and unescaped != cells:
                    reason = 'a \\" in it can be read in two ways; pass --csv-escape backslash, or --csv-escape quote'
                    return UnparsedRow(reason, first.encode(_LATIN_1)), len(taken)
            else:
                unescaped, unescaped_lines = self._parse(ahead, unread, backslashes=True)
                if self._fits(unescaped):
                    cells, taken = unescaped, unescaped_lines
        if cells and self._fits(cells):
            return self._named_cells(cells, taken), len(taken)
        # Many programs write TSV without quoting, so that a quote is just a character.
        if self.delimiter == "\t" and self._fits(plain := first.rstrip("\r\n").split("\t")):
            return self._named_cells(plain, [first]), 1
        if cells is None or len(taken) > 1:
            reason = 'a quoted cell does not end properly within 1 MiB; write a quote inside a cell as ""'
        else:
            reason = f"the row has {len(cells)} cells and the header {len(self.header)}; quote cells with delimiters"
        return UnparsedRow(reason, first.encode(_LATIN_1)), 1

    def _parse(
        self, ahead: deque[Line], unread: Iterator[Line], backslashes: bool
    ) -> tuple[list[str] | None, list[str]]:
        """Return the next row's cells, or None if its quotes do not pair up, and the lines that were read for it."""
        taken: list[str] = []

        def feed() -> Iterator[str]:
            size, quoted_cells = 0, 0
            # Past as many cells as the header has, the row is bad. Else each of many lines could scan 1 MiB ahead.
            while (
                size <= MAX_ROW_BYTES
                and quoted_cells <= len(self.header)
                and (len(taken) < len(ahead) or _read_ahead(unread, ahead))
            ):
                line = ahead[len(taken)][1]
                if backslashes:  # csv's `escapechar` would also drop the backslash of C:\Users
                    line = _ESCAPED.sub(lambda found: _UNESCAPED[found[0]], line)
                taken.append(line)
                size += len(line)
                if '"' in line.replace('""', ""):
                    quoted_cells += 1
                yield line

        try:
            cells = _parse_cells(feed(), self.delimiter)
        except csv.Error:
            return None, taken
        # Two stray quotes would make one cell of all the rows between them.
        if len(taken) > 1 and self._is_whole_row(taken[0]) and self._is_whole_row(taken[-1]):
            return None, taken
        return cells, taken

    def _is_whole_row(self, line: str) -> bool:
        """Return whether a line looks like a complete row by itself, if quotes are taken as plain characters."""
        cells = line.rstrip("\r\n").split(self.delimiter)
        if self.columns.kind != "questions":  # a line of a passage may well hold a comma, but hardly a tab
            return self.delimiter == "\t" and len(cells) == len(self.header) > 1
        gap = self.columns.format.gap.encode().decode(_LATIN_1)
        return self._fits(cells) and any(
            gap in cells[place] for place, _, use in self._used if "question" in use.fields
        )

    def _fits(self, cells: list[str] | None) -> bool:
        """Return whether a row has a cell for each column of the header, and only blank cells beyond those."""
        return cells is not None and len(cells) >= len(self.header) and not "".join(cells[len(self.header) :]).strip()

    def _named_cells(self, cells: list[str], taken: list[str]) -> RawRow:
        """Return a CSV row's (column name, cell) pairs for the columns in use, each cell as bytes or None for null.

        If its last option is an NA that may or may not be a null, return an UnparsedRow that says so.
        """
        null = self.columns.format.csv_null
        if null is None and "NA" in cells and self.quotes_all_text:
            without_bare_na = _parse_cells((self._bare_na.sub(r"\1", line) for line in taken), self.delimiter)
            cells = [cell if remainder else "" for cell, remainder in zip(cells, without_bare_na, strict=False)]
        elif null is None and "NA" in cells and self._last_option is not None and cells[self._last_option] == "NA":
            reason = "its last option is NA; pass --csv-null NA if that stands for none, or else --csv-null ''"
            return UnparsedRow(reason, taken[0].encode(_LATIN_1))
        pairs = []
        for place, name, _ in self._used:
            cell = cells[place]
            is_null = not cell.strip(" \t\r\n\v\f") or cell == "\\N" or cell == null
            pairs.append((name, None if is_null else cell.encode(_LATIN_1)))
        return pairs

    @cached_property
    def _used(self) -> list[tuple[int, str, ColumnUse]]:
        """Return the index, name and use of each column that recam reads."""
        return [(place, name, use) for place, name in enumerate(self.header) if (use := self.columns.use(name))]

    @cached_property
    def _last_option(self) -> int | None:
        """Return the index of the CSV column that has a question's last option.

        Return None if there are only two such columns, which every row must fill.
        """
        places = {field: place for place, _, use in self._used for field in use.fields if field.startswith("option_")}
        return places.get(f"option_{len(places) - 1}") if len(places) > 2 else None

    @cached_property
    def _quoted_cell(self) -> re.Pattern[str]:
        return re.compile(f'(?:^|{re.escape(self.delimiter)}) *+"')

    @cached_property
    def _bare_na(self) -> re.Pattern[str]:
        return re.compile(f"(^|{re.escape(self.delimiter)})NA(?=[{re.escape(self.delimiter)}\r\n]|$)")


def _lines(stream: IO[bytes]) -> Iterator[Line]:
    return lines(io.TextIOWrapper(stream, _LATIN_1, newline=""), ("\n", "\r"))


def _read_ahead(unread: Iterator[Line], ahead: deque[Line]) -> bool:
    """Move the next line from `unread` to the end of `ahead`, and return whether there was one."""
    line = next(unread, None)
    if line is None:
        return False
    ahead.append(line)
    return True


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _parse_cells(text: Iterator[str], delimiter: str) -> list[str]:
    """Parse one CSV row from `text`, reading as many lines as it takes."""
    csv.field_size_limit(max(csv.field_size_limit(), 3 * MAX_ROW_BYTES))
    return next(csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True))
