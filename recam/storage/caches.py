"""Cache summaries and embeddings between runs, as Parquet files in a folder for each model."""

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

_WORTH_A_FILE = 256  # unsaved values

Value = TypeVar("Value")

log = logging.getLogger(__name__)


class Cache(ABC, Generic[Value]):
    """A `Cache` stores values by key in a folder, which any number of workers and runs may share.

    It lists the folder at its first lookup, so it may miss values that are added later.
    """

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
        """Return the stored values of those `keys` that the cache holds."""
        try:
            return self._find(keys)
        except ShardError:  # another run may have merged that file into a new one
            vars(self).pop("_index", None)
            return self._find(keys, forgiving=True)

    def add(self, values: Mapping[bytes, Value]) -> None:
        """Add values to the cache. They are written once there are enough for a file, or by `save`."""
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
        groups, prefixes, group_numbers = self._index
        if not len(prefixes):
            return {}
        asked = prefixes_of(keys)
        places = np.searchsorted(prefixes, asked).clip(max=len(prefixes) - 1)
        hits = places[prefixes[places] == asked]
        holders = [groups[number] for number in np.unique(group_numbers[hits])]
        wanted = set(keys)

        def values_in(group: RowGroup) -> dict[bytes, Value]:
            with _damage_forgiven() if forgiving else nullcontext():
                rows = zip(*(column.to_pylist() for column in group.read().columns), strict=True)
                return {key: self._value(cells) for key, *cells in rows if key in wanted}
            return {}

        return {key: value for found in files.in_parallel(values_in, holders) for key, value in found.items()}

    @cached_property
    def _index(self) -> tuple[list[RowGroup], np.ndarray, np.ndarray]:
        """Build and return an index from key prefixes to the Parquet row groups of the cache that hold them.

        It has the row groups, all key prefixes sorted, and each prefix's group number.
        """

        def groups_of(file: File) -> list[tuple[RowGroup, np.ndarray]]:
            with _damage_forgiven():
                return cache_files.row_groups(file)
            return []

        stored = files.matching(self._folder, cache_files.NAME)
        listed = [entry for of_file in files.in_parallel(groups_of, stored) for entry in of_file]
        groups = [group for group, _ in listed]
        prefixes_by_group = [prefixes for _, prefixes in listed]
        prefixes = np.concatenate([prefixes_of([]), *prefixes_by_group])
        sizes = np.array(list(map(len, prefixes_by_group)), int)
        group_numbers = np.repeat(np.arange(len(groups), dtype=np.uint32), sizes)
        order = prefixes.argsort()
        return groups, prefixes[order], group_numbers[order]


class SummaryCache(Cache[Summary]):
    schema = pa.schema({"passage_sha256": pa.binary(32), "summary": pa.string(), "truncated": pa.bool_()})

    def __init__(self, cache: str, summarizer: ModelRef, settings: SummarySettings | None = None) -> None:
        name = summarizer.revision
        if settings and settings != SummarySettings():
            name += f"-{settings.fingerprint}"
        if summarizer.prompt:
            name += f"-{digest(summarizer.prompt)}"
        super().__init__(files.join(cache, f"v{FORMAT_VERSION}", name))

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
    """Log a warning in place of raising, if the block cannot read a cache file."""
    try:
        yield
    except ShardError as error:
        log.warning("%s What it held will be made again.", error)
