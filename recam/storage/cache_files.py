"""A cache's Parquet files. The first column is the key, and the footer lists the start of every key.

So a worker learns what a file holds from its footer alone, and then fetches only the row groups that it needs.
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
    return np.frombuffer(b"".join(key[:8] for key in keys), np.uint64)


def write(folder: str, tables: Iterable[pa.Table]) -> None:
    content, prefixes, writer = pa.BufferOutputStream(), [], None
    for some in chunks(tables, _GROUP_ROWS, len, _GROUP_ROWS):
        table = pa.concat_tables(some).replace_schema_metadata()
        writer = writer or pq.ParquetWriter(content, table.schema, compression="zstd", write_statistics=False)
        writer.write_table(table, 2 * _GROUP_ROWS)
        prefixes.append(prefixes_of(table[0].to_pylist()))
    if writer:
        writer.add_key_value_metadata({_PREFIXES: base64.b64encode(np.concatenate(prefixes).tobytes())})
        writer.close()
        files.write(files.join(folder, f"{uuid.uuid4().hex}.parquet"), content.getvalue().to_pybytes())


def row_groups(file: File) -> list[tuple[RowGroup, np.ndarray]]:
    """Each with its keys' prefixes."""
    with open_parquet(file) as table:
        metadata = table.metadata
        if listed := (metadata.metadata or {}).get(_PREFIXES):
            prefixes = np.frombuffer(base64.b64decode(listed), np.uint64)
        else:  # 0.1.0 listed none
            prefixes = prefixes_of(table.read(table.schema_arrow.names[:1], use_threads=False)[0].to_pylist())
    ends = np.cumsum([metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)])
    return [(RowGroup(file, metadata, number), own) for number, own in enumerate(np.split(prefixes, ends)[:-1])]


def merge_small_files(caches: Caches) -> None:
    """For the end of a run. A file goes only after its rows are in another, so other runs may be using the cache."""
    try:
        for cache in caches.folders:
            own = (file for file in files.walk(files.join(cache, "v1")) if re.fullmatch(NAME, files.basename(file.uri)))
            not_full = (file for file in own if file.size < _FULL_BYTES)
            for folder, small in group_by(not_full, lambda file: file.uri.rpartition("/")[0]).items():
                for some in chunks(_worth_merging(small), len(small), lambda file: file.size, 2 * _FULL_BYTES):
                    _merge(folder, some)
    except RecamError as error:
        log.warning("The cache's small files were not merged: %s.", first_line(error))


def _worth_merging(small: Sequence[File]) -> list[File]:
    """Not a file that outweighs all smaller ones together, so that a row is written again only a few times."""
    if len(small) <= _SMALL_FILES:
        return []
    by_size, rest = sorted(small, key=lambda file: -file.size), sum(file.size for file in small)
    for place, file in enumerate(by_size):
        if file.size <= (rest := rest - file.size) or place == math.ceil(_SMALL_FILES / 2):
            break
    return by_size[place:]


def _merge(folder: str, some: Sequence[File]) -> None:
    merged: list[str] = []
    seen: set[bytes] = set()
    files.delete(files.join(folder, ".absent"))  # without that right, every run would add one more copy

    def read(file: File) -> pa.Table | None:
        try:
            with open_parquet(file) as table:
                return table.read(use_threads=False)
        except ShardError:  # damaged, or merged by another run
            return None

    def tables() -> Iterator[pa.Table]:
        schema = None
        for batch in chunks(some, files.PARALLEL_REQUESTS):
            for file, table in zip(batch, files.in_parallel(read, batch), strict=True):
                if table is not None and table.schema.equals(schema := schema or table.schema):
                    merged.append(file.uri)
                    keys = table[0].to_pylist()
                    yield table.filter(pa.array([key not in seen for key in keys], pa.bool_()))
                    seen.update(keys)

    write(folder, tables())
    files.in_parallel(files.delete, merged)
