"""Sum the gradients over the workers, sending the first ones while the backward pass computes the rest."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from recam.core.records import chunks

BUCKET_NUMBERS = 8 << 20


class SharedGradients:
    """`SharedGradients` keeps the loss and all gradients in one buffer, and all-reduces it in buckets, last to first.

    Every worker sends every bucket once in a step, in the same order. So none can be left waiting, even for one whose
    share of the batch is empty, which DistributedDataParallel does not allow.
    """

    def __init__(self, weights: Sequence[nn.Parameter], start_sum: Callable[[Tensor], Any] | None) -> None:
        """Allocate one flat buffer for the loss and all gradients, and divide it into buckets to all-reduce.

        Each weight's `grad` becomes a view of the buffer, and a hook notes when it is ready. `start_sum` begins to sum
        a tensor over the workers, and returns what to `wait` on. A lone worker passes None.
        """
        starts = list(accumulate((weight.numel() for weight in weights), initial=1))
        self._buffer, self._start_sum = torch.zeros(starts[-1], device=weights[0].device), start_sum
        self.loss = self._buffer[:1]
        for weight, start in zip(weights, starts, strict=False):
            weight.grad = self._buffer[start : start + weight.numel()].view_as(weight)
        groups: list[list[int]] = []  # the indices of each bucket's weights, from the last weight to the first
        if start_sum:
            last_first = reversed(range(len(weights)))
            groups = list(chunks(last_first, len(weights), lambda index: weights[index].numel(), BUCKET_NUMBERS))
        self._buckets = [self._buffer[starts[indices[-1]] : starts[indices[0] + 1]] for indices in groups]
        self._weights_per_bucket = list(map(len, groups))
        for bucket, indices in enumerate(groups):
            for index in indices:
                weights[index].register_post_accumulate_grad_hook(partial(self._note_gradient, bucket))
        self._awaited: list[int] = []  # in the last backward pass, the gradients that each bucket still lacks
        self._sent: list[Any] = []

    @property
    def has_sent(self) -> bool:
        return bool(self._sent)

    def zero(self) -> None:
        self._buffer.zero_()
        self._awaited, self._sent = [], []

    def expect_last_pass(self) -> None:
        """Announce that the next backward pass is the step's last, so that gradients are all-reduced while it runs.

        Each bucket of gradients is then sent as soon as it is complete.
        """
        self._awaited = list(self._weights_per_bucket)

    def finish(self) -> None:
        """All-reduce the loss and the gradient buckets not yet sent, and wait until all are summed over the workers."""
        if not self._start_sum:
            return
        self._sent += map(self._start_sum, [*self._buckets[len(self._sent) :], self.loss])
        for work in self._sent:
            work.wait()
        self._awaited = []

    def _note_gradient(self, bucket: int, _weight: Tensor) -> None:
        """Note that one more gradient of a bucket is ready, and start to all-reduce the next complete buckets."""
        if not (self._awaited and self._start_sum):
            return
        self._awaited[bucket] -= 1
        while len(self._sent) < len(self._buckets) and not self._awaited[len(self._sent)]:
            self._sent.append(self._start_sum(self._buckets[len(self._sent)]))
