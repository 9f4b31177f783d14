"""Divide sequences into batches by a token budget, and run those batches within the memory."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from recam.core import heartbeat

Result = TypeVar("Result")


def token_batches(lengths: Sequence[int], budget: int, padded: bool) -> list[list[int]]:
    """Group the indices of `lengths` into full batches of similar lengths, each of at most `budget` tokens.

    A sequence over the budget goes alone. If `padded`, each sequence counts as its batch's longest. The longest come
    first, so that a lack of memory shows at once.
    """
    batches: list[list[int]] = []
    room = 0
    for index in _longest_first(lengths):
        size = lengths[batches[-1][0] if padded and batches else index]
        if size > room:
            batches.append([])
            room, size = budget, lengths[index]
        batches[-1].append(index)
        room -= size
    return batches


def even_batches(lengths: Sequence[int], budget: int, threads: int) -> list[list[int]]:
    """Group the indices of `lengths` into batches of nearly equal size, so that `threads` threads finish together.

    Each batch has about `budget` tokens or fewer.
    """
    count = min(len(lengths), math.ceil(sum(lengths) / budget / threads) * threads)
    batches: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for index in _longest_first(lengths):
        load, lightest = loads[0]
        batches[lightest].append(index)
        heapq.heapreplace(loads, (load + lengths[index], lightest))
    return batches


def run_batches(
    function: Callable[[list[int]], Result],
    batches: Sequence[list[int]],
    lengths: Sequence[int],
    side_by_side: bool = False,
) -> list[tuple[list[int], Result]]:
    """Call `function` on each batch of indices, and return the batches that ran, each with its result.

    A batch that runs out of memory is halved, and the batches after it keep below its size.
    `side_by_side` divides torch's threads between batches, so `function` must be safe to call from several.
    """
    results: list[tuple[list[int], Result]] = []
    failing_size = math.inf

    def run(whole: list[int]) -> None:
        # A loop, since a function that calls itself is a cycle, and would keep `function` and its memory alive.
        nonlocal failing_size
        waiting = [whole]
        while waiting:
            heartbeat.tick()
            batch = waiting.pop()
            size = sum(lengths[index] for index in batch)
            if size < failing_size or len(batch) == 1:
                try:
                    results.append((batch, function(batch)))
                    continue
                except (RuntimeError, MemoryError) as error:
                    if len(batch) == 1 or not is_out_of_memory(error):
                        raise
                    failing_size = min(failing_size, 0.75 * size)  # the next full batch is only a few tokens smaller
            waiting += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]

    if side_by_side and min(len(batches), torch.get_num_threads()) > 1:
        _run_side_by_side(run, batches)
    else:
        for batch in batches:
            run(batch)
    return results


def is_out_of_memory(error: Exception) -> bool:
    """True if the error says that an allocation failed, on a CPU or a GPU."""
    # On a CPU, and from within CUDA's libraries, torch raises a plain RuntimeError. So does CTranslate2.
    signs = ("allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Limit torch to one thread inside the `with` block."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _run_side_by_side(run: Callable[[list[int]], None], batches: Sequence[list[int]]) -> None:
    """Call `run` on several batches at once, and divide torch's threads evenly among those calls.

    Threads that share a batch wait for each other after every operation. With a batch each, they never do.
    """
    threads = torch.get_num_threads()
    streams = max(count for count in range(1, len(batches) + 1) if threads % count == 0)

    def take_share() -> None:
        torch.get_num_threads()  # a thread's first call of this resets its count to the process's
        torch.set_num_threads(threads // streams)

    try:
        with ThreadPoolExecutor(streams, initializer=take_share) as pool:
            list(pool.map(run, batches))
    finally:
        torch.set_num_threads(threads)


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
