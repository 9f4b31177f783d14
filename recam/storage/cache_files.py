"""Write, index and merge a cache's Parquet files.

The first column is the key, and the footer lists the first 8 bytes of every key. So a worker learns what a file holds
from its footer alone, and then fetches only the row groups that it needs.
"""

import base64
import logging
import math
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recam.core.errors import RecamError, ShardError, first_line
from recam.core.records import chunks, group_by
from recam.storage import files
from recam.storage.files import File
from recam.storage.parquet import open_parquet

NAME = r"[0-9a-f]{32}\.parquet"
_PREFIXES = b"recam.key_prefixes"
_GROUP_ROWS = 1024
_SMALL_FILES = 12  # more are merged
_FULL_BYTES = 32 << 20  # a file of this size is left as it is

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caches:
    """`Caches` holds the folders in which a run caches summaries and embeddings."""

    summaries: str
    embeddings: str | None = None

    @property
    def folders(self) -> list[str]:
        return [folder for folder in (self.summaries, self.embeddings) if folder]


@dataclass(frozen=True)
class RowGroup:
    file: File
    metadata: pq.FileMetaData
    number: int

    def read(self) -> pa.Table:
        with open_parquet(self.file, self.metadata) as table:
            return table.read_row_group(self.number, use_threads=False)


def prefixes_of(keys: Iterable[bytes]) -> np.ndarray:
    """Return the first 8 bytes of each key, as an array of integers."""
    return np.frombuffer(b"".join(key[:8] for key in keys), np.uint64)


def write(folder: str, tables: Iterable[pa.Table]) -> None:
    """Write the tables as one new cache file in `folder`, with the prefixes of their keys in its footer."""
    content, prefixes, writer = pa.BufferOutputStream(), [], None
    for batch in chunks(tables, _GROUP_ROWS, len, _GROUP_ROWS):
        table = pa.concat_tables(batch).replace_schema_metadata()
        if writer is None:
            writer = pq.ParquetWriter(content, table.schema, compression="zstd", write_statistics=False)
        writer.write_table(table, 2 * _GROUP_ROWS)
        prefixes.append(prefixes_of(table[0].to_pylist()))
    if writer:
        writer.add_key_value_metadata({_PREFIXES: base64.b64encode(np.concatenate(prefixes).tobytes())})
        writer.close()
        files.write(files.join(folder, f"{uuid.uuid4().hex}.parquet"), content.getvalue().to_pybytes())


def row_groups(file: File) -> list[tuple[RowGroup, np.ndarray]]:
    """Return each row group of a cache file, with the prefixes of the keys that it holds."""
    with open_parquet(file) as table:
        metadata = table.metadata
        if listed := (metadata.metadata or {}).get(_PREFIXES):
            prefixes = np.frombuffer(base64.b64decode(listed), np.uint64)
        else:  # 0.1.0 listed none
            prefixes = prefixes_of(table.read(table.schema_arrow.names[:1], use_threads=False)[0].to_pylist())
    ends = np.cumsum([metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)])
    return [(RowGroup(file, metadata, number), part) for number, part in enumerate(np.split(prefixes, ends)[:-1])]


def merge_small_files(caches: Caches) -> None:
    """Merge the caches' small files into larger ones, at the end of a run. A failure is only logged.

    A file is deleted only after its rows are in another, so other runs may use the cache meanwhile.
    """
    try:
        for cache in caches.folders:
            not_full = (
                file
                for file in files.walk(files.join(cache, "v1"))
                if re.fullmatch(NAME, files.basename(file.uri)) and file.size < _FULL_BYTES
            )
            for folder, small in group_by(not_full, lambda file: file.uri.rpartition("/")[0]).items():
                for sources in chunks(_worth_merging(small), len(small), lambda file: file.size, 2 * _FULL_BYTES):
                    _merge(folder, sources)
    except RecamError as error:
        log.warning("The cache's small files were not merged: %s.", first_line(error))


def _worth_merging(small: Sequence[File]) -> list[File]:
    """Choose which of a folder's small files to merge, which is none while they are few.

    A file that outweighs all smaller ones together is left alone, so that a row is rewritten only a few times.
    """
    if len(small) <= _SMALL_FILES:
        return []
    by_size, smaller_bytes = sorted(small, key=lambda file: -file.size), sum(file.size for file in small)
    for place, file in enumerate(by_size):
        smaller_bytes -= file.size
        if file.size <= smaller_bytes or place == math.ceil(_SMALL_FILES / 2):
            break
    return by_size[place:]


def _merge(folder: str, sources: Sequence[File]) -> None:
    """Write the distinct rows of the `sources` into one new cache file, and delete the files that were merged."""
    merged: list[str] = []
    seen: set[bytes] = set()
    # This fails without the right to delete, where every run would otherwise add one more copy of the rows.
    files.delete(files.join(folder, ".absent"))

    def read(file: File) -> pa.Table | None:
        try:
            with open_parquet(file) as table:
                return table.read(use_threads=False)
        except ShardError:  # damaged, or merged by another run
            return None

    def tables() -> Iterator[pa.Table]:
        schema = None
        for batch in chunks(sources, files.PARALLEL_REQUESTS):
            for file, table in zip(batch, files.in_parallel(read, batch), strict=True):
                if table is None:
                    continue
                schema = schema or table.schema
                if table.schema.equals(schema):
                    merged.append(file.uri)
                    keys = table[0].to_pylist()
                    yield table.filter(pa.array([key not in seen for key in keys], pa.bool_()))
                    seen.update(keys)

    write(folder, tables())
    files.in_parallel(files.delete, merged)
