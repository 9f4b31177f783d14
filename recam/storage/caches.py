"""Summaries and embeddings kept between runs: Parquet files in a folder for each model."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from threading import RLock
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from recam.core.digests import digest
from recam.core.errors import ShardError
from recam.core.formats import FORMAT_VERSION, ModelRef, SummarySettings
from recam.core.records import Summary
from recam.storage import cache_files, files
from recam.storage.cache_files import RowGroup, prefixes_of
from recam.storage.files import File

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
        try:
            return self._find(keys)
        except ShardError:  # another run may have merged that file into a new one
            vars(self).pop("_index", None)
            return self._find(keys, forgiving=True)

    def add(self, values: Mapping[bytes, Value]) -> None:
        with self._changing:
            self._unsaved.update(values)
            if len(self._unsaved) >= _WORTH_A_FILE:
                self.save()

    def save(self) -> None:
        with self._changing:
            if self._unsaved:
                columns = [list(self._unsaved), *map(list, zip(*map(self._cells, self._unsaved.values()), strict=True))]
                cache_files.write(self._folder, [pa.table(columns, schema=self.schema)])
                self._unsaved = {}

    def _find(self, keys: Sequence[bytes], forgiving: bool = False) -> dict[bytes, Value]:
        groups, prefixes, owners = self._index
        if not len(prefixes):
            return {}
        asked = prefixes_of(keys)
        places = np.searchsorted(prefixes, asked).clip(max=len(prefixes) - 1)
        holders = [groups[owner] for owner in np.unique(owners[places[prefixes[places] == asked]])]
        wanted = set(keys)

        def values_in(group: RowGroup) -> dict[bytes, Value]:
            with _damage_forgiven() if forgiving else nullcontext():
                rows = zip(*(column.to_pylist() for column in group.read().columns), strict=True)
                return {key: self._value(cells) for key, *cells in rows if key in wanted}
            return {}

        return {key: value for found in files.in_parallel(values_in, holders) for key, value in found.items()}

    @cached_property
    def _index(self) -> tuple[list[RowGroup], np.ndarray, np.ndarray]:
        """The row groups, the sorted starts of all keys, and the group that holds each."""

        def groups_of(file: File) -> list[tuple[RowGroup, np.ndarray]]:
            with _damage_forgiven():
                return cache_files.row_groups(file)
            return []

        stored = files.matching(self._folder, cache_files.NAME)
        each = [one for own in files.in_parallel(groups_of, stored) for one in own]
        prefixes = np.concatenate([prefixes_of([]), *(own for _, own in each)])
        owners = np.repeat(np.arange(len(each), dtype=np.uint32), np.array([len(own) for _, own in each], int))
        order = prefixes.argsort()
        return [group for group, _ in each], prefixes[order], owners[order]


class SummaryCache(Cache[Summary]):
    schema = pa.schema({"passage_sha256": pa.binary(32), "summary": pa.string(), "truncated": pa.bool_()})

    def __init__(self, cache: str, summarizer: ModelRef, settings: SummarySettings | None = None) -> None:
        own = f"-{settings.fingerprint}" if settings and settings != SummarySettings() else ""
        if summarizer.prompt:
            own += f"-{digest(summarizer.prompt)}"
        super().__init__(files.join(cache, f"v{FORMAT_VERSION}", summarizer.revision + own))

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


@contextmanager
def _damage_forgiven() -> Iterator[None]:
    try:
        yield
    except ShardError as error:
        log.warning("%s What it held will be made again.", error)
