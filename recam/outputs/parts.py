"""Reading a shard's rows from slices or parts, and writing them as the parts of a version."""

import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recam.core.breakdown import Breakdown
from recam.core.digests import digest
from recam.core.metrics import Counts
from recam.core.records import Rejection, chunks
from recam.inputs.columns import ALL_COLUMNS
from recam.inputs.kept import conformed, is_kept
from recam.outputs.copies import md5_of
from recam.outputs.log import new_name
from recam.outputs.predictions import FACT_COLUMNS, FACTS, Facts, ScoredRows
from recam.outputs.row_keys import KEY, Keys, RowRanges, are_in, encode_keys, sample_keys
from recam.outputs.slices.columns import encode_schema, kept_schema, own_names, whole_schema
from recam.outputs.state import Part, Version
from recam.storage import files
from recam.storage.documents import rejection_line
from recam.storage.files import File

LEFT_OUT = "left out"  # as a row's status, it keeps the row from being written
SLICES_PER_PART = 16
_PART_BYTES = 32 << 20


class Statuses(NamedTuple):
    """The status of each row of a shard, packed, since it passes through the driver."""

    names: tuple[str, ...]
    codes: bytes

    @classmethod
    def pack(cls, statuses: Iterable[str]) -> "Statuses":
        names: dict[str, int] = {}
        codes = np.array([names.setdefault(status, len(names)) for status in statuses], np.int32)
        return cls(tuple(names), zlib.compress(codes.tobytes(), 1))

    def unpack(self) -> NDArray[np.object_]:
        return np.array(self.names, object)[np.frombuffer(zlib.decompress(self.codes), np.int32)]


@dataclass(frozen=True)
class Writer:
    """What holds for all versions that one run writes."""

    data: str  # the folder
    number: int  # the commit with which the run began
    undoable_runs: Collection[str] = ()
    run: str | None = None
    keep_columns: Collection[str] = (ALL_COLUMNS,)
    samples: Keys = field(default_factory=lambda: np.empty(0, KEY))  # sorted: the keys to look out for
    drops_excerpts: bool = False


@dataclass(frozen=True)
class WriteTask:
    uri: str
    input_version: str
    files: tuple[File, ...]
    columns: pa.Schema  # the kept ones
    statuses: Statuses | None = None  # None leaves them as they are
    reusable: bool = True


class Written(NamedTuple):
    version: Version
    answered: int  # its rows that this run's models answered
    found: Keys  # the writer's samples that it has


def files_of(data: str, version: Version) -> tuple[File, ...]:
    return tuple(File(files.join(data, f"{part.name}.parquet"), part.size, part.md5) for part in version.parts)


def read_groups(stored: Sequence[File], columns: Iterable[str] | None = None) -> Iterator[list[ScoredRows]]:
    """Yield the files' rows in order, as many files at a time as make one part."""
    for group in chunks(stored, SLICES_PER_PART, lambda file: file.size, _PART_BYTES):
        if len(group) == 1:
            yield [ScoredRows.read(group[0].uri, columns)]
        else:
            yield files.in_parallel(lambda file: ScoredRows.read(file.uri, columns), group)


def read_keys(stored: Sequence[File]) -> Keys:
    return np.concatenate([np.empty(0, KEY), *(rows.keys for group in read_groups(stored, ()) for rows in group)])


def read_facts(stored: Sequence[File]) -> Facts:
    facts = (rows.facts() for group in read_groups(stored, FACT_COLUMNS) for rows in group)
    return np.concatenate([np.empty(0, FACTS), *facts])


def rewrite(data: str, uri: str, version: Version, columns: pa.Schema, statuses: Statuses | None = None) -> WriteTask:
    """Return the task of writing a stored version again."""
    return WriteTask(uri, version.input_version, files_of(data, version), columns, statuses, version.reusable)


def write_version(task: WriteTask, writer: Writer) -> Written:
    statuses = task.statuses.unpack() if task.statuses else np.empty(0, object)

    def with_statuses(rows: ScoredRows) -> ScoredRows:
        nonlocal statuses
        these, statuses = np.split(statuses, [rows.footer.counts.rows])
        return rows.with_statuses(these).only(these != LEFT_OUT)

    def joined() -> Iterator[ScoredRows]:
        for group in read_groups(task.files):
            yield join(list(map(with_statuses, group)) if task.statuses else group, task.columns, writer)

    return store_version(joined(), task.input_version, writer, task.reusable)


def join(group: Sequence[ScoredRows], columns: pa.Schema, writer: Writer) -> ScoredRows:
    """Return the rows of several files as one, with the kept columns `columns`."""

    def as_stored(rejection: Rejection) -> Rejection:
        kept = {name: cell for name, cell in (rejection.kept or {}).items() if is_kept(name, writer.keep_columns)}
        return replace(rejection, kept=kept or None, excerpt="" if writer.drops_excerpts else rejection.excerpt)

    schema, footers = whole_schema(group[0].table.schema, columns), [rows.footer for rows in group]
    tables = [rows.table for rows in group]
    if writer.drops_excerpts and "passage_excerpt" in own_names(schema):
        tables = [table.drop_columns("passage_excerpt") for table in tables]
    breakdown = Breakdown.total(footer.breakdown for footer in footers)
    by_column = {name: groups for name, groups in breakdown.by_column.items() if name in columns.names}
    held: dict[str, RowRanges] = {}
    for footer, first in zip(footers, accumulate((one.counts.rows for one in footers), initial=0), strict=False):
        for hold, places in footer.held.items():
            held.setdefault(hold, []).extend((first + start, first + stop) for start, stop in places)
    footer = replace(
        footers[0],
        counts=Counts.total(footer.counts for footer in footers),
        rejections=[as_stored(rejection) for footer in footers for rejection in footer.rejections],
        breakdown=replace(breakdown, by_column=by_column),
        keys=encode_keys(np.concatenate([rows.keys for rows in group])),
        seen=[bounds for footer in footers for bounds in footer.seen],
        held=held,
    )
    return ScoredRows(pa.concat_tables(conformed(table, schema) for table in tables).combine_chunks(), footer)


def store_version(joined: Iterable[ScoredRows], input_version: str, writer: Writer, reusable: bool = True) -> Written:
    parts, keys, counts, breakdown, first_rejection = [], [], Counts(), Breakdown(), None
    published_by, answered, columns, digests = Counter[str](), 0, "", []
    for rows in joined:
        footer, name, content = rows.footer, new_name(writer.number), rows.encode()
        files.write(files.join(writer.data, f"{name}.parquet"), content)
        if listing := b"".join(map(rejection_line, footer.rejections)):
            files.write(files.join(writer.data, f"{name}.jsonl"), listing)
            first_rejection = first_rejection or replace(footer.rejections[0], kept=None, excerpt="")
        rejected_md5 = md5_of(listing) if listing else None
        parts.append(Part(name, len(content), md5_of(content), rejected_md5, footer.breakdown.surest_mistake))
        keys.append(rows.keys)
        # The footer is left out, since its sums of floats depend on which answers were reused.
        pages = content[: -int.from_bytes(content[-8:-4], "little") - 8]
        digests += [md5_of(pages), rejected_md5, md5_of(footer.keys.encode()), footer.seen]
        counts, breakdown = Counts.total([counts, footer.counts]), Breakdown.total([breakdown, footer.breakdown])
        published_by.update(_occurrences(rows.table["published_by"]))
        answered += _occurrences(rows.table["run"]).get(writer.run or "", 0)
        columns = encode_schema(kept_schema(rows.table.schema))
    all_keys = np.concatenate(keys)
    undoable = {run: rows for run, rows in published_by.items() if run in writer.undoable_runs}
    tallies = counts, breakdown, sample_keys(all_keys), columns, first_rejection, undoable, reusable
    found = np.unique(all_keys[are_in(all_keys, writer.samples)])
    return Written(Version(input_version, tuple(parts), digest([digests, columns]), *tallies), answered, found)


def _occurrences(column: pa.ChunkedArray) -> dict[str, int]:
    return {pair["values"]: pair["counts"] for pair in column.value_counts().to_pylist()}
