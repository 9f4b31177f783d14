"""Adding up the workers' gradients, of which the first are sent while the backward pass computes the rest."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from recam.core.records import chunks

BUCKET_NUMBERS = 8 << 20


class SharedGradients:
    """The gradients and the loss as views of one buffer, which is sent in buckets from its end to its start.

    Every worker sends every bucket once in a step, in the same order. So none can be left waiting, even for one whose
    share of the batch is empty, which DistributedDataParallel does not allow.
    """

    def __init__(self, weights: Sequence[nn.Parameter], start_sum: Callable[[Tensor], Any] | None) -> None:
        """`start_sum` begins to add a tensor up over the workers, and returns what to `wait` on. Alone it is None."""
        starts = list(accumulate((weight.numel() for weight in weights), initial=1))
        self._buffer, self._start_sum = torch.zeros(starts[-1], device=weights[0].device), start_sum
        self.loss = self._buffer[:1]
        for weight, start in zip(weights, starts, strict=False):
            weight.grad = self._buffer[start : start + weight.numel()].view_as(weight)
        last_first = reversed(range(len(weights))) if start_sum else ()
        groups = list(chunks(last_first, len(weights), lambda place: weights[place].numel(), BUCKET_NUMBERS))
        self._buckets = [self._buffer[starts[places[-1]] : starts[places[0] + 1]] for places in groups]
        self._weights_in = list(map(len, groups))
        for bucket, places in enumerate(groups):
            for place in places:
                weights[place].register_post_accumulate_grad_hook(partial(self._note_gradient, bucket))
        self._awaited: list[int] = []  # in the last backward pass, the gradients that each bucket still lacks
        self._sent: list[Any] = []

    @property
    def has_sent(self) -> bool:
        return bool(self._sent)

    def zero(self) -> None:
        self._buffer.zero_()
        self._awaited, self._sent = [], []

    def expect_last_pass(self) -> None:
        """Call before a step's last backward pass. Each bucket then leaves as soon as it is complete."""
        self._awaited = list(self._weights_in)

    def finish(self) -> None:
        """Send what is left, and wait until the buffer holds the sums."""
        if not self._start_sum:
            return
        self._sent += map(self._start_sum, [*self._buckets[len(self._sent) :], self.loss])
        for work in self._sent:
            work.wait()
        self._awaited = []

    def _note_gradient(self, bucket: int, _weight: Tensor) -> None:
        if not (self._awaited and self._start_sum):
            return
        self._awaited[bucket] -= 1
        while len(self._sent) < len(self._buckets) and not self._awaited[len(self._sent)]:
            self._sent.append(self._start_sum(self._buckets[len(self._sent)]))
