"""Declare what models need of a cache, so that they need not know where it is stored."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

Value = TypeVar("Value")


class CacheBackend(Protocol[Value]):
    """A `CacheBackend` stores one model's outputs between runs, keyed by the SHA-256 of their inputs."""

    def find(self, keys: Sequence[bytes]) -> dict[bytes, Value]:
        """Return the stored values of those keys that the cache has."""

    def add(self, values: Mapping[bytes, Value]) -> None:
        """Put values into the cache. They are sure to outlast the run only after `save`."""

    def save(self) -> None:
        """Write the added values to storage. Another thread may be adding values meanwhile."""
