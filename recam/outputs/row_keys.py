"""A row's key is a stored hash by which the row is recognized in another shard, or in another version of its shard."""

import base64
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from recam.core.digests import key_of
from recam.core.records import Question, Rejection

KEY = np.dtype("<u8")
Keys = NDArray[np.uint64]
RowRanges = list[tuple[int, int]]  # half-open ranges of row numbers

_SMALLEST_SAMPLE = 32
_ROWS_PER_SAMPLED_KEY = 256


def content_key(row: Question | Rejection) -> int:
    """Return the hash of a row's passage, question and options.

    A gap's hash leaves out the other gaps' options, so that it outlives their edits.
    """
    if isinstance(row, Rejection):
        return row.key
    if row.gaps:
        return key_of(len(row.passage), row.passage, row.text, row.gap_number, row.options)
    return key_of(len(row.passage), row.passage, row.text, *row.options)


def encode_keys(keys: Keys) -> str:
    return base64.b64encode(keys.astype(KEY).tobytes()).decode()


def decode_keys(*encoded: str) -> Keys:
    return np.frombuffer(b"".join(map(base64.b64decode, encoded)), KEY)


def concat_keys(arrays: Iterable[Keys]) -> Keys:
    return np.concatenate([np.empty(0, KEY), *arrays])


def sample_keys(keys: Keys) -> str:
    """Return a small pseudo-random sample of a shard's row hashes, encoded as text.

    The sample is the same in whatever order the hashes come.
    """
    return encode_keys(np.unique(keys)[: max(_SMALLEST_SAMPLE, len(keys) // _ROWS_PER_SAMPLED_KEY)])


def are_in(keys: Keys, sorted_pool: Keys) -> NDArray[np.bool_]:
    return np.searchsorted(sorted_pool, keys) < np.searchsorted(sorted_pool, keys, "right")


def distinct_in(keys: Keys, sorted_pool: Keys) -> Keys:
    """Return the keys that are also in the pool, sorted and without repeats."""
    return np.unique(keys[are_in(keys, sorted_pool)])


def is_mostly_in(keys: Keys, sorted_pool: Keys) -> bool:
    """Return whether more than half of the row hashes `keys`, and of the distinct ones, are in a sorted pool.

    Without this rule of half, a row that really recurs each day would be taken for a move. The distinct keys count too,
    since one boilerplate row may make up most of each day.
    """
    distinct, counts = np.unique(keys, return_counts=True)
    found = np.minimum(counts, np.searchsorted(sorted_pool, distinct, "right") - np.searchsorted(sorted_pool, distinct))
    return bool(2 * found.sum() > len(keys) and 2 * np.count_nonzero(found) > len(distinct))


def may_be_mostly_in(sample: str, sorted_pool: Keys) -> bool:
    """Guess from a sample of a shard's row hashes whether most of its rows are in a sorted pool of hashes.

    The guess errs widely towards yes.
    """
    keys = decode_keys(sample)
    return bool(4 * are_in(keys, sorted_pool).sum() > len(keys))


def matches(keys: Keys, pool: Keys) -> NDArray[np.int64]:
    """Return for each key the index of an equal key in `pool`, or -1. Each index is used once, the lowest first."""
    order, pool_order = np.argsort(keys, kind="stable"), np.argsort(pool, kind="stable")
    sorted_keys, sorted_pool = keys[order], pool[pool_order]
    rank_among_equals = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    wanted = np.searchsorted(sorted_pool, sorted_keys) + rank_among_equals
    found = wanted < np.searchsorted(sorted_pool, sorted_keys, "right")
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
