"""Numbers by which a row is known again, in another place or another version of its shard. They are stored."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from recam.core.records import Question, Rejection

KEY = np.dtype("<u8")
Keys = NDArray[np.uint64]
RowRanges = list[tuple[int, int]]  # of row numbers, each from the first up to the second


def key_of(*texts: object) -> int:
    return int.from_bytes(hashlib.sha256("\0".join(map(str, texts)).encode(errors="replace")).digest()[:8], "little")


def content_key(row: Question | Rejection) -> int:
    """Of all that a system reads."""
    if isinstance(row, Rejection):
        return key_of(row.excerpt)
    return key_of(len(row.passage), row.passage, row.text, *row.options)


def rough_key(question: str, options: Sequence[str], passage_words: int) -> int:
    """For slices of 0.1.0, which have no keys and do not hold the passage."""
    return key_of(question, *options, passage_words)


@lru_cache(maxsize=1024)
def verdict_key(label: int | None, subtask: str | None) -> int:
    """With a content key, it makes a row's identity: a row with another label is new to the gates."""
    return key_of(label, subtask)


def anchor_of(first: Question | Rejection) -> int:
    """By it a shard finds the one that it may have been. It is the same whether or not a model rejects the row."""
    return key_of(first.excerpt)


def matches(keys: Keys, pool: Keys) -> NDArray[np.int64]:
    """For each key, the place of an equal one in `pool`, or -1. No place is given twice, and early keys come first."""
    order, pool_order = np.argsort(keys, kind="stable"), np.argsort(pool, kind="stable")
    ours, theirs = keys[order], pool[pool_order]
    wanted = np.searchsorted(theirs, ours) + np.arange(len(ours)) - np.searchsorted(ours, ours)
    found = wanted < np.searchsorted(theirs, ours, "right")
    places = np.full(len(keys), -1)
    places[order[found]] = pool_order[wanted[found]]
    return places


def ranges_of(numbers: Iterable[int]) -> RowRanges:
    """`numbers` rise."""
    runs: RowRanges = []
    for number in numbers:
        runs.append((runs.pop()[0] if runs and runs[-1][1] == number else number, number + 1))
    return runs


def numbers_in(runs: RowRanges) -> Iterator[int]:
    return (number for start, stop in runs for number in range(start, stop))


def length_of(runs: RowRanges) -> int:
    return sum(stop - start for start, stop in runs)
