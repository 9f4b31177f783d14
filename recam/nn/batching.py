"""Batches by token budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")


def token_batches(lengths: Sequence[int], budget: int, shortest: int = 0) -> Iterator[list[int]]:
    """Each index once, in batches of like lengths that fit `budget` when padded. A longer item goes alone.

    The longest come first, so that a lack of memory shows at once. No item counts for less than `shortest`.
    """
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch and (len(batch) + 1) * max(lengths[batch[0]], shortest) > budget:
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
    side_by_side: bool = False,
    shortest: int = 0,
) -> list[Result]:
    """Apply `function` batch by batch, and give the results in the order of `items`.

    A batch that runs out of memory is halved, and the batches after it keep below its size.
    `side_by_side` divides torch's threads between batches, so `function` must be safe to call from several.
    """
    results: dict[int, Result] = {}

    too_much = math.inf

    def run(batch: list[int]) -> None:
        nonlocal too_much
        size = len(batch) * max(lengths[batch[0]], shortest)
        if size < too_much or len(batch) == 1:
            try:
                results.update(zip(batch, function([items[index] for index in batch]), strict=True))
                return
            except (RuntimeError, MemoryError) as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                too_much = min(too_much, size)
        # Outside the handler, whose traceback still holds the tensors.
        run(batch[: len(batch) // 2])
        run(batch[len(batch) // 2 :])

    batches = list(token_batches(lengths, budget, shortest))
    if side_by_side and min(len(batches), torch.get_num_threads()) > 1:
        _run_side_by_side(run, batches)
    else:
        for batch in batches:
            run(batch)
    return [results[index] for index in range(len(items))]


def is_out_of_memory(error: Exception) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)


def _run_side_by_side(run: Callable[[list[int]], None], batches: list[list[int]]) -> None:
    """Threads that share a batch wait for each other after every operation. With a batch each, they never do."""
    threads = torch.get_num_threads()
    streams = max(count for count in range(1, len(batches) + 1) if threads % count == 0)

    def take_share() -> None:
        torch.get_num_threads()  # a thread's first question resets it to the process's number
        torch.set_num_threads(threads // streams)

    try:
        with ThreadPoolExecutor(streams, initializer=take_share) as pool:
            list(pool.map(run, batches))
    finally:
        torch.set_num_threads(threads)


def padded(batch: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> dict[str, Tensor]:
    """The arguments of a Hugging Face model."""
    lengths = np.array([len(ids) for ids in batch])
    filled = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(filled.shape, pad_id, np.int64)
    ids[filled] = np.concatenate(batch)
    return {"input_ids": torch.from_numpy(ids).to(device), "attention_mask": torch.from_numpy(filled).to(device).long()}
