"""Summaries and embeddings kept between runs: Parquet files that are only ever added, in a folder for each model."""

import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from threading import RLock
from typing import Any, Generic, TypeVar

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
_WORTH_A_FILE = 256

Value = TypeVar("Value")

log = logging.getLogger(__name__)


class Cache(ABC, Generic[Value]):
    """It finds what was there at its first look. Any number of workers and runs may share the folder."""

    schema: pa.Schema  # the key comes first

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._unsaved: dict[bytes, Value] = {}
        self._changing = RLock()

    @abstractmethod
    def _cells(self, value: Value) -> tuple[Any, ...]: ...

    @abstractmethod
    def _value(self, cells: Sequence[Any]) -> Value: ...

    def find(self, keys: Sequence[bytes]) -> dict[bytes, Value]:
        batches, prefixes, owners = self._index
        if not len(prefixes):
            return {}
        asked = _prefixes(keys)
        places = np.searchsorted(prefixes, asked).clip(max=len(prefixes) - 1)
        holders = [batches[owner] for owner in np.unique(owners[places[prefixes[places] == asked]])]
        wanted = set(keys)

        def values_in(batch: File) -> dict[bytes, Value]:
            rows = zip(*_read(batch, self.schema.names), strict=True)
            return {key: self._value(cells) for key, *cells in rows if key in wanted}

        with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
            return {key: value for found in pool.map(values_in, holders) for key, value in found.items()}

    def add(self, values: Mapping[bytes, Value]) -> None:
        with self._changing:
            self._unsaved.update(values)
            if len(self._unsaved) >= _WORTH_A_FILE:
                self.save()

    def save(self) -> None:
        with self._changing:
            if self._unsaved:
                self._write_unsaved()

    def _write_unsaved(self) -> None:
        columns = [list(self._unsaved), *map(list, zip(*map(self._cells, self._unsaved.values()), strict=True))]
        content = pa.BufferOutputStream()
        pq.write_table(pa.table(columns, schema=self.schema), content, compression="zstd")
        files.write(files.join(self._folder, f"{uuid.uuid4().hex}.parquet"), content.getvalue().to_pybytes())
        self._unsaved = {}

    @cached_property
    def _index(self) -> tuple[list[File], np.ndarray, np.ndarray]:
        """The files, the sorted starts of all keys, and the file that holds each: 12 bytes for a value."""
        batches = files.matching(self._folder, r"[0-9a-f]{32}\.parquet")
        with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
            each = list(pool.map(lambda batch: _prefixes(_read(batch, self.schema.names[:1])[0]), batches))
        prefixes = np.concatenate([_prefixes([]), *each])
        owners = np.repeat(np.arange(len(batches), dtype=np.uint32), np.array([len(one) for one in each], int))
        order = prefixes.argsort()
        return batches, prefixes[order], owners[order]


class SummaryCache(Cache[Summary]):
    schema = pa.schema({"passage_sha256": pa.binary(32), "summary": pa.string(), "truncated": pa.bool_()})

    def __init__(self, cache: str, summarizer: ModelRef) -> None:
        super().__init__(files.join(cache, f"v{FORMAT_VERSION}", summarizer.revision))

    def _cells(self, value: Summary) -> tuple[Any, ...]:
        return value.text, value.truncated

    def _value(self, cells: Sequence[Any]) -> Summary:
        return Summary(*cells)


class EmbeddingCache(Cache[np.ndarray]):
    schema = pa.schema({"input_sha256": pa.binary(32), "vector": pa.binary()})

    def __init__(self, cache: str, encoder: str) -> None:
        super().__init__(files.join(cache, f"v{FORMAT_VERSION}", encoder))

    def _cells(self, value: np.ndarray) -> tuple[Any, ...]:
        return (value.astype("<f4").tobytes(),)

    def _value(self, cells: Sequence[Any]) -> np.ndarray:
        return np.frombuffer(cells[0], "<f4")


def _prefixes(keys: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(key[:8] for key in keys), np.uint64)


def _read(batch: File, columns: list[str]) -> list[list]:
    try:
        with open_parquet(batch) as table:
            return [column.to_pylist() for column in table.read(columns, use_threads=False).columns]
    except ShardError as error:
        log.warning("%s What it held will be made again.", error)
        return [[] for _ in columns]
