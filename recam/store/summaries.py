"""Summaries kept between runs: Parquet files that are only ever added, in one folder for each summarizer."""

import logging
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from threading import RLock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recam.errors import ShardError
from recam.records import Summary
from recam.settings import ModelRef
from recam.store import files
from recam.store.files import File
from recam.store.readers.parquet import open_parquet

FORMAT_VERSION = 1
_SCHEMA = pa.schema({"passage_sha256": pa.binary(32), "summary": pa.string(), "truncated": pa.bool_()})
_WORTH_A_FILE = 256

log = logging.getLogger(__name__)


class SummaryCache:
    """It finds what was there at its first look. Any number of workers and runs may share the folder."""

    def __init__(self, cache: str, summarizer: ModelRef) -> None:
        self._folder = files.join(cache, f"v{FORMAT_VERSION}", summarizer.revision)
        self._unsaved: dict[bytes, Summary] = {}
        self._changing = RLock()

    def find(self, keys: Sequence[bytes]) -> dict[bytes, Summary]:
        batches, prefixes, owners = self._index
        if not len(prefixes):
            return {}
        asked = _prefixes(keys)
        places = np.searchsorted(prefixes, asked).clip(max=len(prefixes) - 1)
        holders = [batches[owner] for owner in np.unique(owners[places[prefixes[places] == asked]])]
        wanted = set(keys)

        def summaries_in(batch: File) -> dict[bytes, Summary]:
            rows = zip(*_read(batch, _SCHEMA.names), strict=True)
            return {key: Summary(text, truncated) for key, text, truncated in rows if key in wanted}

        with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
            return {key: summary for found in pool.map(summaries_in, holders) for key, summary in found.items()}

    def add(self, summaries: Mapping[bytes, Summary]) -> None:
        with self._changing:
            self._unsaved.update(summaries)
            if len(self._unsaved) >= _WORTH_A_FILE:
                self.save()

    def save(self) -> None:
        with self._changing:
            if self._unsaved:
                self._write_unsaved()

    def _write_unsaved(self) -> None:
        summaries = self._unsaved.values()
        columns = [list(self._unsaved), [one.text for one in summaries], [one.truncated for one in summaries]]
        content = pa.BufferOutputStream()
        pq.write_table(pa.table(columns, schema=_SCHEMA), content, compression="zstd")
        files.write(files.join(self._folder, f"{uuid.uuid4().hex}.parquet"), content.getvalue().to_pybytes())
        self._unsaved = {}

    @cached_property
    def _index(self) -> tuple[list[File], np.ndarray, np.ndarray]:
        """The files, the sorted starts of all keys, and the file that holds each: 12 bytes for a summary."""
        batches = files.matching(self._folder, r"[0-9a-f]{32}\.parquet")
        with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
            each = list(pool.map(lambda batch: _prefixes(_read(batch, _SCHEMA.names[:1])[0]), batches))
        prefixes = np.concatenate([_prefixes([]), *each])
        owners = np.repeat(np.arange(len(batches), dtype=np.uint32), np.array([len(one) for one in each], int))
        order = prefixes.argsort()
        return batches, prefixes[order], owners[order]


def _prefixes(keys: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(key[:8] for key in keys), np.uint64)


def _read(batch: File, columns: list[str]) -> list[list]:
    try:
        with open_parquet(batch) as table:
            return [column.to_pylist() for column in table.read(columns, use_threads=False).columns]
    except ShardError as error:
        log.warning("%s Its summaries will be made again.", error)
        return [[] for _ in columns]
