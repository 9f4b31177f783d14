"""Batches by token budget."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Item = TypeVar("Item")
Result = TypeVar("Result")


def token_batches(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Each index once, in batches of like lengths that fit `budget` when padded. A longer item goes alone.

    The longest come first, so that a lack of memory shows at once.
    """
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch and (len(batch) + 1) * lengths[batch[0]] > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def map_batched(
    function: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    lengths: Sequence[int],
    budget: int,
) -> list[Result]:
    """Apply `function` batch by batch, and give the results in the order of `items`."""
    results: dict[int, Result] = {}
    for batch in token_batches(lengths, budget):
        results.update(zip(batch, function([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


def padded(batch: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> dict[str, Tensor]:
    """The arguments of a Hugging Face model."""
    rows = [torch.tensor(ids) for ids in batch]
    return {
        "input_ids": pad_sequence(rows, batch_first=True, padding_value=pad_id).to(device),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(device),
    }
