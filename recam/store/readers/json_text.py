"""JSON Lines, and JSON whose objects are in an array or run over several lines."""

import codecs
import re
from collections.abc import Iterator
from typing import IO

from recam.errors import ShardError
from recam.store.files import File
from recam.store.readers.base import HEAD_BYTES, Reader, TextReader, lines, open_text
from recam.store.rows import MAX_ROW_BYTES, RawRow

_NOT_LINES = re.compile(rb'\s*(\[\s*(\{|\]\s*$)|\{\s*\n\s*")')
_MARK = re.compile(rb'\\.?|["{}\[\],]', re.DOTALL)


def open_json(shard: File, codec: str | None) -> Reader:
    with open_text(shard, codec, buffer_bytes=HEAD_BYTES) as stream:
        head = stream.read(HEAD_BYTES).removeprefix(codecs.BOM_UTF8)
    return (JsonValues if _NOT_LINES.match(head) else JsonLines)(shard, codec)


class JsonLines(TextReader):
    def split(self, stream: IO[bytes], at_start: bool) -> Iterator[tuple[int, RawRow]]:
        for offset, line in lines(stream, (b"\n",)):
            line = line.removesuffix(b"\n").removesuffix(b"\r")
            if _is_row(line):
                yield offset, line


class JsonValues(TextReader):
    """Only finds where each value ends, for `json` to parse.

    A streaming parser would give no offsets, would hold an overlong row whole, and would stop at one bad value.
    """

    def split(self, stream: IO[bytes], at_start: bool) -> Iterator[tuple[int, RawRow]]:
        value, value_offset, chunk_offset = b"", 0, 0
        depth, quoted, escaped = 0, False, False
        while chunk := stream.read(HEAD_BYTES):
            marks, escaped, taken = _MARK.finditer(chunk, escaped), False, 0
            for found in marks:
                mark = found[0]
                escaped = mark == b"\\"  # alone only at the chunk's end
                quoted ^= mark == b'"'
                if quoted or mark[:1] in b'"\\':
                    continue
                separates = depth == 0 and mark in b"[],"
                if not separates:
                    depth = max(0, depth + (mark in b"{[") - (mark in b"}]"))
                if depth == 0:
                    value += chunk[taken : found.start() if separates else found.end()]
                    if _is_row(value):
                        yield value_offset, value
                    taken = found.end()
                    value, value_offset = b"", chunk_offset + taken
            value = (value + chunk[taken:])[: MAX_ROW_BYTES + 1]
            chunk_offset += len(chunk)
        if depth or quoted:
            # Any number of rows may hide in it, so it cannot count as one bad row.
            raise ShardError(self.shard.uri, f"the JSON value at byte {value_offset} lacks a closing quote or bracket")
        if _is_row(value):
            yield value_offset, value


def _is_row(text: bytes) -> bool:
    return len(text) > MAX_ROW_BYTES or bool(text.removeprefix(codecs.BOM_UTF8).strip())
