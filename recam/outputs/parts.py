"""This module reads a shard's rows from slices or parts, and writes them as the parts of a version."""

import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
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
from recam.outputs.facts import FACT_COLUMNS, FACTS, Facts
from recam.outputs.log import new_name
from recam.outputs.row_keys import KEY, Keys, RowRanges, concat_keys, distinct_in, encode_keys, sample_keys
from recam.outputs.slices.columns import builtin_names, encode_schema, kept_schema, whole_schema
from recam.outputs.state import Part, Version
from recam.outputs.stored_rows import StoredRows
from recam.storage import files
from recam.storage.documents import rejection_line
from recam.storage.files import File

LEFT_OUT = "left out"  # as a row's status, it keeps the row from being written
SLICES_PER_PART = 16
_PART_BYTES = 32 << 20


class Statuses(NamedTuple):
    """A `Statuses` holds the status of each row of a shard, compressed since it passes through the driver."""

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
    """A `Writer` holds the settings that all versions which one run writes have in common."""

    data: str  # the URI of data/
    number: int  # the commit with which the run began
    undoable_runs: Collection[str] = ()
    run: str | None = None
    keep_columns: Collection[str] = (ALL_COLUMNS,)
    samples: Keys = field(default_factory=lambda: np.empty(0, KEY))  # sorted: the keys to look out for
    drops_excerpts: bool = False


@dataclass(frozen=True)
class WriteTask:
    """A `WriteTask` asks a worker to write the rows of `files` as one version of a shard."""

    uri: str
    input_version: str
    files: tuple[File, ...]
    columns: pa.Schema  # the kept ones
    statuses: Statuses | None = None  # None keeps the rows' stored statuses
    reusable: bool = True


class Written(NamedTuple):
    version: Version
    answered: int  # its rows that this run's models answered
    sample_hits: Keys  # the keys in the writer's `samples` that it has


def files_of(data: str, version: Version | None) -> tuple[File, ...]:
    parts = version.parts if version else ()
    return tuple(File(files.join(data, f"{part.name}.parquet"), part.size, part.md5) for part in parts)


def read_groups(stored: Sequence[File], columns: Iterable[str] | None = None) -> Iterator[list[StoredRows]]:
    """Read files of results in order, and yield their contents in groups small enough to join into one file."""
    for group in chunks(stored, SLICES_PER_PART, lambda file: file.size, _PART_BYTES):
        if len(group) == 1:
            yield [StoredRows.read(group[0].uri, columns)]
        else:
            yield files.in_parallel(lambda file: StoredRows.read(file.uri, columns), group)


def read_files(stored: Sequence[File], columns: Iterable[str] | None = None) -> Iterator[StoredRows]:
    return chain.from_iterable(read_groups(stored, columns))


def read_keys(stored: Sequence[File]) -> Keys:
    return concat_keys(rows.keys for rows in read_files(stored, ()))


def read_facts(stored: Sequence[File]) -> Facts:
    return np.concatenate([np.empty(0, FACTS), *(rows.facts() for rows in read_files(stored, FACT_COLUMNS))])


def rewrite(data: str, uri: str, version: Version, columns: pa.Schema, statuses: Statuses | None = None) -> WriteTask:
    """Return a task for a worker to rewrite a shard's stored results, casting its kept input columns to `columns`.

    `statuses` gives each row a new publication status, of which LEFT_OUT drops the row. None keeps the stored ones.
    """
    return WriteTask(uri, version.input_version, files_of(data, version), columns, statuses, version.reusable)


def write_version(task: WriteTask, writer: Writer) -> Written:
    """Merge the result files of one shard into new files in data/, and return a description of what was written.

    The rows get the task's publication statuses, and those marked LEFT_OUT are dropped.
    """
    statuses = task.statuses.unpack() if task.statuses else np.empty(0, object)

    def with_statuses(rows: StoredRows) -> StoredRows:
        nonlocal statuses
        file_statuses, statuses = np.split(statuses, [rows.footer.counts.rows])
        return rows.with_statuses(file_statuses).only(file_statuses != LEFT_OUT)

    def joined() -> Iterator[StoredRows]:
        for group in read_groups(task.files):
            yield join(list(map(with_statuses, group)) if task.statuses else group, task.columns, writer)

    return store_version(joined(), task.input_version, writer, task.reusable)


def join(group: Sequence[StoredRows], columns: pa.Schema, writer: Writer) -> StoredRows:
    """Concatenate the contents of several result files into one, with their counts and rejected rows added up.

    The columns that are copied from the input are cast to the schema `columns`.
    """

    def as_stored(rejection: Rejection) -> Rejection:
        kept = {name: cell for name, cell in (rejection.kept or {}).items() if is_kept(name, writer.keep_columns)}
        return replace(rejection, kept=kept or None, excerpt="" if writer.drops_excerpts else rejection.excerpt)

    schema, footers = whole_schema(group[0].table.schema, columns), [rows.footer for rows in group]
    tables = [rows.table for rows in group]
    if writer.drops_excerpts and "passage_excerpt" in builtin_names(schema):
        tables = [table.drop_columns("passage_excerpt") for table in tables]
    breakdown = Breakdown.total(footer.breakdown for footer in footers)
    by_column = {name: groups for name, groups in breakdown.by_column.items() if name in columns.names}
    held: dict[str, RowRanges] = {}
    offsets = accumulate((footer.counts.rows for footer in footers), initial=0)
    for footer, first in zip(footers, offsets, strict=False):
        for hold_id, places in footer.held.items():
            held.setdefault(hold_id, []).extend((first + start, first + stop) for start, stop in places)
    footer = replace(
        footers[0],
        counts=Counts.total(footer.counts for footer in footers),
        rejections=[as_stored(rejection) for footer in footers for rejection in footer.rejections],
        breakdown=replace(breakdown, by_column=by_column),
        keys=encode_keys(np.concatenate([rows.keys for rows in group])),
        seen=[bounds for footer in footers for bounds in footer.seen],
        held=held,
    )
    return StoredRows(pa.concat_tables(conformed(table, schema) for table in tables).combine_chunks(), footer)


def store_version(joined: Iterable[StoredRows], input_version: str, writer: Writer, reusable: bool = True) -> Written:
    """Write each batch of rows in `joined` as a Parquet file in data/, with a list of any rejected rows.

    Return the description of the shard version that the files make up, how many of its rows this run answered, and
    which of the writer's sampled row hashes it has.
    """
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
    version = Version(input_version, tuple(parts), digest([digests, columns]), *tallies)
    return Written(version, answered, distinct_in(all_keys, writer.samples))


def _occurrences(column: pa.ChunkedArray) -> dict[str, int]:
    return {pair["values"]: pair["counts"] for pair in column.value_counts().to_pylist()}
