"""Cutting shards into slices, the unit of work, retry and commit."""

import codecs
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from recam.errors import RecamError
from recam.records import Question, Rejection
from recam.store import files
from recam.store.files import File
from recam.store.rows import MAX_ROW_BYTES, parse_row

# These fix the slices' bounds, so changing one needs a new output format version.
ROW_STEP = 32
SLICES_PER_SHARD = 16
MAX_SLICE_ROWS = 4096
_READ_BYTES = 4 << 20


@dataclass(frozen=True)
class Slice:
    """Number `index` of the `count` runs of rows that make up `shard`."""

    shard: File
    index: int
    count: int
    first_row: int
    rows: int
    start: int  # in bytes
    stop: int


def slice_rows(shard_rows: int) -> int:
    """Enough slices to keep workers busy on one small file, and few files for a large corpus."""
    steps = math.ceil(shard_rows / SLICES_PER_SHARD / ROW_STEP)
    return min(max(steps, 1) * ROW_STEP, MAX_SLICE_ROWS)


def cut(shard: File) -> list[Slice]:
    """Read `shard` once to learn where its rows begin. An empty shard gives one empty slice."""
    step_starts, total = [0], 0
    for total, (offset, _) in enumerate(_lines(shard, 0, shard.size), start=1):
        if total > 1 and (total - 1) % ROW_STEP == 0:
            step_starts.append(offset)
    size = slice_rows(total)
    starts = step_starts[:: size // ROW_STEP]
    return [
        Slice(shard, index, len(starts), index * size, min(size, total - index * size), start, stop)
        for index, (start, stop) in enumerate(zip(starts, [*starts[1:], shard.size], strict=True))
    ]


def read_slice(part: Slice, subtask: str | None) -> list[Question | Rejection]:
    lines = islice(_lines(part.shard, part.start, part.stop), part.rows)
    rows = _parse(lines, part.shard, part.first_row, subtask)
    # Ray gives each node its own copy of a job's files, with its own modification times.
    if not files.in_job_folder(part.shard.uri) and files.stat(part.shard.uri) != part.shard:
        raise RecamError(f"{part.shard.uri} changed while it was being scored. Run the command again.")
    return rows


def read_shard(shard: File, subtask: str | None) -> list[Question | Rejection]:
    return _parse(_lines(shard, 0, shard.size), shard, 0, subtask)


def _parse(
    lines: Iterator[tuple[int, bytes]], shard: File, first_row: int, subtask: str | None
) -> list[Question | Rejection]:
    return [parse_row(line, shard.uri, row, subtask) for row, (_, line) in enumerate(lines, start=first_row)]


def _lines(shard: File, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its offset. Of a line past the limit, only enough to tell."""
    if start == stop:
        return
    with files.open_file(shard.uri) as file:
        stream = io.BufferedReader(file.get_stream(start, stop - start), _READ_BYTES)
        end = start
        while line := stream.readline(MAX_ROW_BYTES + len(b"\r\n")):
            offset, end, rest = end, end + len(line), line
            while rest and not rest.endswith(b"\n"):
                rest = stream.readline(_READ_BYTES)
                end += len(rest)
            if line.removeprefix(codecs.BOM_UTF8).strip() or end - offset > len(line):
                yield offset, line.removesuffix(b"\n").removesuffix(b"\r")
