import gc
import weakref
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recam.models.batching import even_batches, run_batches, token_batches

LENGTHS = st.lists(st.integers(1, 80), max_size=40)


def map_batched(function, items, lengths, budget, side_by_side=False):
    def run(batch):
        return function([items[index] for index in batch])

    results = run_batches(run, token_batches(lengths, budget, padded=False), lengths, side_by_side)
    indexed = [pair for batch, outputs in results for pair in zip(batch, outputs, strict=True)]
    return [output for _, output in sorted(indexed)]


@given(LENGTHS, st.integers(1, 200), st.booleans())
def test_batches_are_sorted_full_and_within_budget(lengths, budget, padded):
    def size(batch):
        return len(batch) * lengths[batch[0]] if padded else sum(lengths[index] for index in batch)

    batches = token_batches(lengths, budget, padded)
    order = [index for batch in batches for index in batch]
    assert sorted(order) == list(range(len(lengths)))
    assert [lengths[index] for index in order] == sorted(lengths, reverse=True)
    assert all(len(batch) == 1 or size(batch) <= budget for batch in batches)
    assert all(size([*batch, following[0]]) > budget for batch, following in pairwise(batches))


@given(LENGTHS.filter(bool), st.integers(1, 200), st.integers(1, 4))
def test_even_batches_give_every_thread_as_much(lengths, budget, threads):
    batches = even_batches(lengths, budget, threads)
    sizes = [sum(lengths[index] for index in batch) for batch in batches]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert len(batches) % threads == 0 or len(batches) == len(lengths)
    assert min(sizes) > 0 and max(sizes) <= min(min(sizes), budget) + max(lengths)


@given(LENGTHS, st.integers(1, 4))
def test_batches_side_by_side_share_the_threads_and_give_them_back(lengths, threads):
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        results = map_batched(lambda batch: [(*batch, torch.get_num_threads())], lengths, lengths, 1, side_by_side=True)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(usual)
    assert [length for length, _ in results] == lengths
    assert len(lengths) < threads or {used for _, used in results} == {1}


@pytest.mark.parametrize("exhaust", [lambda: torch.empty(1 << 58), mock.Mock(side_effect=torch.OutOfMemoryError())])
def test_a_batch_that_runs_out_of_memory_is_halved_and_later_ones_stay_small(exhaust):
    sizes = []

    def negate(batch):
        sizes.append(len(batch))
        if len(batch) > 2:
            exhaust()
        return [-item for item in batch]

    assert map_batched(negate, range(16), [1] * 16, 8) == [-item for item in range(16)]
    assert sizes == [8, 4] + [2] * 8
    with pytest.raises(RuntimeError):
        map_batched(lambda _: exhaust(), range(2), [1, 1], 8)


def test_another_error_is_not_taken_for_a_lack_of_memory():
    function = mock.Mock(side_effect=RuntimeError("shapes differ"))
    with pytest.raises(RuntimeError):
        map_batched(function, range(4), [1] * 4, 8)
    assert function.call_count == 1


def test_what_a_batch_function_holds_is_freed_without_the_cycle_collector():
    def run_with_a_cache():
        cache = torch.ones(4)
        map_batched(lambda batch: cache[batch].tolist(), range(4), [1] * 4, 2)
        return weakref.ref(cache)

    gc.disable()
    try:
        assert run_with_a_cache()() is None
    finally:
        gc.enable()
