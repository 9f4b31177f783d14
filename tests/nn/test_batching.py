from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recam.nn.batching import map_batched, token_batches

LENGTHS = st.lists(st.integers(1, 80), max_size=40)


@given(LENGTHS, st.integers(1, 200))
def test_batches_are_sorted_full_and_within_budget(lengths, budget):
    batches = list(token_batches(lengths, budget))
    order = [index for batch in batches for index in batch]
    assert sorted(order) == list(range(len(lengths)))
    assert [lengths[index] for index in order] == sorted(lengths, reverse=True)
    assert all(len(batch) == 1 or len(batch) * lengths[batch[0]] <= budget for batch in batches)
    assert all((len(batch) + 1) * lengths[batch[0]] > budget for batch in batches[:-1])


@given(LENGTHS, st.integers(1, 200))
def test_results_come_back_in_order(lengths, budget):
    assert map_batched(lambda batch: [-item for item in batch], lengths, lengths, budget) == [-n for n in lengths]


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
