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
