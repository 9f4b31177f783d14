"""This module reads JSON Lines, and JSON whose objects are in an array or run over several lines."""

import codecs
import json
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO

from recam.core.errors import ShardError
from recam.core.records import Rejection
from recam.inputs.columns import Columns
from recam.inputs.readers.base import HEAD_BYTES, Reader, Span, TextReader, lines, open_text
from recam.inputs.rows import MAX_ROW_BYTES, RawRow, field_names, parse_row
from recam.storage.files import File

# A file is not JSON Lines if it starts with an array of objects, an indented object, or lines that end in CR alone.
_NOT_LINES = re.compile(rb'\s*+(\[\s*+(\{|\]\s*+$)|\{[^\S\n]*+\n\s*+"|\{[^\n]*\}\r++\{)')
_TEXT_ABOVE_ARRAY = re.compile(rb"\s*+(?:[^\s{\[][^\n]*+\n\s*+)++\[\s*+\{")  # such as a comment or a Markdown fence
_MARK = re.compile(rb'\\.?|["{}\[\],]', re.DOTALL)
_CLOSING = {b"{": b"}", b"[": b"]"}
_BETWEEN_OBJECTS = re.compile(rb"\}\s*+,?\s*+\{")
_NEXT_OBJECT = re.compile(rb'\}(?=\s*+(?:\xef\xbb\xbf)?\{\s*+"[^"\\]*+"\s*+:)')  # no string can hold that
_NESTED = rb"%b\s*+:\s*+[\[{]|[\[,]\s*+\{[^{]*%b"  # a field that holds many values, or that inner objects have


def open_json(shard: File, columns: Columns, codec: str | None) -> Reader:
    """Return the reader that suits a JSON file, which its first bytes decide and not its extension."""
    with open_text(shard, codec, buffer_bytes=HEAD_BYTES) as stream:
        head = stream.read(HEAD_BYTES).removeprefix(codecs.BOM_UTF8)
        first_line = b"" if b"\n" in head else head + stream.readline(MAX_ROW_BYTES)
    if b"\0" in head[:16]:
        raise ShardError(shard.uri, "it is not UTF-8 text; save it as UTF-8 or, if it is compressed, add .gz or .zst")
    if _TEXT_ABOVE_ARRAY.match(head):  # read as JSON Lines, each line of the array would count as one bad row
        raise ShardError(shard.uri, "it has text that is not JSON above its array; remove all text outside the array")
    has_objects_without_breaks = len(first_line) > MAX_ROW_BYTES and _NEXT_OBJECT.search(first_line)
    if _NOT_LINES.match(head) or has_objects_without_breaks:
        return JsonValues(shard, columns, codec)
    return JsonLines(shard, columns, codec)


class _JsonReader(TextReader):
    """A `_JsonReader` gives each row of a JSON file as the bytes of one object, for `rows.py` to parse.

    Damage in which any number of rows may hide makes the file unreadable. It must not count as one bad row.
    """

    @abstractmethod
    def values(self, stream: IO[bytes], at_start: bool) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and the bytes of each stretch of a JSON stream that may be one row. Some are blank."""

    def names(self) -> Iterator[Sequence[str]]:
        return (field_names(row, self.columns) for row in self.rows(Span(), HEAD_BYTES))

    def split(self, stream: IO[bytes], at_start: bool) -> Iterator[tuple[int, RawRow]]:
        values = ((offset, value) for offset, value in self.values(stream, at_start) if _is_row(value))
        first = list(islice(values, 2))
        if at_start and len(first) == 1 and self._holds_rows(first[0][1]):
            raise ShardError(self.shard.uri, "its rows are inside one object; write an array, or one object a line")
        return chain(first, values)

    def _holds_rows(self, value: bytes) -> bool:
        """Return whether a file's only JSON value is no row itself, but has the rows or their columns nested in it."""
        names = self.columns.names_of("question" if self.columns.kind == "questions" else "article")
        field = b'"(?:%b)"' % "|".join(map(re.escape, names)).encode()
        if not re.search(_NESTED % (field, field), value, re.IGNORECASE):
            return False
        first, *_ = parse_row(value, "", 0, None, self.columns)
        return isinstance(first, Rejection) and first.gap_number is None


class JsonLines(_JsonReader):
    def values(self, stream: IO[bytes], at_start: bool) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its offset, and split a line that holds several objects.

        Firehose writes such lines, and so does `cat` after a file that ends without a line break.
        """
        for offset, whole in lines(stream, (b"\n",)):
            line, start = whole.removesuffix(b"\n").removesuffix(b"\r"), 0
            if line.find(b"}") == len(line) - 1:  # the usual line has one object, and the search below is slow
                yield offset, line
                continue
            for found in _NEXT_OBJECT.finditer(line):
                if len(line) > MAX_ROW_BYTES and not whole.endswith(b"\n"):
                    raise ShardError(self.shard.uri, f"the line at byte {offset} is overlong, and holds several rows")
                yield offset + start, line[start : found.end()]
                start = found.end()
            yield offset + start, line[start:]


class JsonValues(_JsonReader):
    """A `JsonValues` reads JSON that is not one object a line, by matching brackets to find where each value ends.

    A streaming parser would give no offsets, would hold an overlong row whole, and would stop at one bad value.
    """

    def values(self, stream: IO[bytes], at_start: bool) -> Iterator[tuple[int, bytes]]:
        value, value_offset, chunk_offset = b"", 0, 0
        open_arrays = 0  # those around the values, not those inside one
        in_string, ends_in_backslash = False, False
        awaited = bytearray()  # the brackets that would close the value
        while chunk := stream.read(HEAD_BYTES):
            marks = _MARK.finditer(chunk, 1 if ends_in_backslash else 0)
            ends_in_backslash = False
            taken = 0  # how much of the chunk has gone into values
            for found in marks:
                mark = found[0]
                if mark == b'"':
                    in_string = not in_string
                    continue
                if mark == b"\\":  # the character that it escapes is the next chunk's first
                    ends_in_backslash = True
                    continue
                if in_string or mark.startswith(b"\\"):
                    continue
                is_between_values = not awaited and mark in b"[],"
                if is_between_values:
                    if mark == b"[":
                        open_arrays += 1
                    elif mark == b"]":
                        open_arrays -= 1
                elif mark in _CLOSING:
                    awaited += _CLOSING[mark]
                elif mark != b",":
                    if not awaited.endswith(mark):
                        raise self._unbalanced(value_offset)
                    awaited.pop()
                if awaited:
                    continue
                value += chunk[taken : found.start() if is_between_values else found.end()]
                if _BETWEEN_OBJECTS.search(value) and not _is_json(value):  # stray quotes have merged several rows
                    raise self._unbalanced(value_offset)
                yield value_offset, value
                taken = found.end()
                value, value_offset = b"", chunk_offset + taken
            value = (value + chunk[taken:])[: MAX_ROW_BYTES + 1]
            chunk_offset += len(chunk)
        if awaited or in_string or (at_start and open_arrays):
            raise self._unbalanced(value_offset)
        yield value_offset, value

    def _unbalanced(self, offset: int) -> ShardError:
        return ShardError(self.shard.uri, f"a quote or bracket is missing or stray in the JSON after byte {offset}")


def _is_row(text: bytes) -> bool:
    """Return whether some bytes are more than white space, or are too long to tell."""
    return len(text) > MAX_ROW_BYTES or bool(text.removeprefix(codecs.BOM_UTF8).strip())


def _is_json(value: bytes) -> bool:
    try:
        json.loads(value.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return False
    return True
