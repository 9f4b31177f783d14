"""What models need of a cache, without knowing where it is."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

Value = TypeVar("Value")


class CacheBackend(Protocol[Value]):
    """Where one model's outputs outlast a run, by their inputs' SHA-256."""

    def find(self, keys: Sequence[bytes]) -> dict[bytes, Value]: ...

    def add(self, values: Mapping[bytes, Value]) -> None: ...

    def save(self) -> None:
        """May be called while another thread adds."""
