"""Hashes by which a row is known again, in another shard or another version of its own. They are stored."""

import base64
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from recam.core.digests import key_of
from recam.core.records import Question, Rejection

KEY = np.dtype("<u8")
Keys = NDArray[np.uint64]
RowRanges = list[tuple[int, int]]  # of row numbers, each from the first up to the second

_SMALLEST_SAMPLE = 32
_ROWS_PER_SAMPLED_KEY = 256


def content_key(row: Question | Rejection) -> int:
    """Return the hash of a row's texts. A gap's leaves out the other gaps' options, so that it outlives their edits."""
    if isinstance(row, Rejection):
        return row.key
    if row.gaps:
        return key_of(len(row.passage), row.passage, row.text, row.gap_number, row.options)
    return key_of(len(row.passage), row.passage, row.text, *row.options)


def encode_keys(keys: Keys) -> str:
    return base64.b64encode(keys.astype(KEY).tobytes()).decode()


def decode_keys(*encoded: str) -> Keys:
    return np.frombuffer(b"".join(map(base64.b64decode, encoded)), KEY)


def sample_keys(keys: Keys) -> str:
    """Return a random sample of a shard's keys, which is the same in whatever order they come."""
    return encode_keys(np.unique(keys)[: max(_SMALLEST_SAMPLE, len(keys) // _ROWS_PER_SAMPLED_KEY)])


def are_in(keys: Keys, sorted_pool: Keys) -> NDArray[np.bool_]:
    return np.searchsorted(sorted_pool, keys) < np.searchsorted(sorted_pool, keys, "right")


def is_mostly_in(keys: Keys, sorted_pool: Keys) -> bool:
    """Apply the rule of half, without which a row that really recurs each day would be taken for a move.

    It must hold both of the rows and of the different rows, since one boilerplate row may make up most of each day.
    """
    distinct, counts = np.unique(keys, return_counts=True)
    found = np.minimum(counts, np.searchsorted(sorted_pool, distinct, "right") - np.searchsorted(sorted_pool, distinct))
    return bool(2 * found.sum() > len(keys) and 2 * np.count_nonzero(found) > len(distinct))


def may_be_mostly_in(sample: str, sorted_pool: Keys) -> bool:
    """Return whether the rule of half is worth applying to a shard, with a wide margin for its sample's luck."""
    keys = decode_keys(sample)
    return bool(4 * are_in(keys, sorted_pool).sum() > len(keys))


def matches(keys: Keys, pool: Keys) -> NDArray[np.int64]:
    """Return for each key the place of an equal one in `pool`, or -1. No place is given twice, and early ones first."""
    order, pool_order = np.argsort(keys, kind="stable"), np.argsort(pool, kind="stable")
    ours, theirs = keys[order], pool[pool_order]
    wanted = np.searchsorted(theirs, ours) + np.arange(len(ours)) - np.searchsorted(ours, ours)
    found = wanted < np.searchsorted(theirs, ours, "right")
    places = np.full(len(keys), -1)
    places[order[found]] = pool_order[wanted[found]]
    return places


def ranges_of(rising: Iterable[int]) -> RowRanges:
    ranges: RowRanges = []
    for number in rising:
        start = ranges.pop()[0] if ranges and ranges[-1][1] == number else number
        ranges.append((start, number + 1))
    return ranges


def numbers_in(ranges: RowRanges) -> Iterator[int]:
    return (number for start, stop in ranges for number in range(start, stop))
