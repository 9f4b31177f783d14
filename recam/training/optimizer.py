"""Take one optimizer step over a batch that any number of workers share."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from recam.core import heartbeat
from recam.core.formats import Recipe
from recam.models.batching import is_out_of_memory
from recam.models.trainable import TrainableModel
from recam.training.gradients import SharedGradients

Item = TypeVar("Item")


def rate_at(recipe: Recipe, step: int, steps: int) -> float:
    """Return the learning rate of a step: it rises through the warm-up, and then stays or falls linearly.

    Steps count from 1, and none has a rate of 0.
    """
    warmup_steps = round(recipe.warmup * steps)
    if step <= warmup_steps:
        return recipe.learning_rate * step / warmup_steps
    if recipe.schedule == "linear":
        return recipe.learning_rate * ((steps + 1 - step) / (steps - warmup_steps))
    return recipe.learning_rate


class DistributedContext:
    """A `DistributedContext` knows this worker's rank, and divides and gathers work among the training workers.

    Without a process group, the worker works alone.
    """

    def __init__(self) -> None:
        joined = distributed.is_initialized()
        self.rank = distributed.get_rank() if joined else 0
        self.size = distributed.get_world_size() if joined else 1

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this worker's share of the items, which is every Nth and may be empty."""
        return items[self.rank :: self.size]

    def gather(self, results: Sequence[Item]) -> list[Item]:
        """All-gather the workers' results for their shares of a list, and return them all in the order of that list."""
        shares: list[Any] = [results] * self.size
        if self.size > 1:
            distributed.all_gather_object(shares, results)
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def start_sum(self, tensor: Tensor) -> Any:
        """Begin to add the tensor up over the workers, in place, and return what to `wait` on."""
        return distributed.all_reduce(tensor, async_op=True)


class SharedOptimizer:
    """A `SharedOptimizer` steps on the mean loss of a whole batch, however the workers divide that batch."""

    def __init__(self, trainable: TrainableModel, recipe: Recipe, dist: DistributedContext) -> None:
        self._trainable = trainable
        self._dist = dist
        self._clip_norm = recipe.clip_norm
        self._weights = weights = list(trainable.trained_weights().values())
        self.optimizer = trainable.optimizer(recipe)
        self._gradients = SharedGradients(weights, dist.start_sum if dist.size > 1 else None)
        if trainable.runtime.on_cpu:  # where one backward pass may take minutes
            for weight in weights:
                weight.register_post_accumulate_grad_hook(heartbeat.tick)

    def step(self, batch: Sequence[Any]) -> float:
        """Take one optimizer step, and return the batch's mean loss. Every worker must pass the same batch."""
        while not self._add_up_share(batch):
            pass  # the next try takes smaller passes
        self._gradients.finish()
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._weights, self._clip_norm)
        self.optimizer.step()
        return self._gradients.loss.item()

    def set_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def _add_up_share(self, batch: Sequence[Any]) -> bool:
        """Compute the gradients and the loss of this worker's share of the batch.

        Return False if the memory ran out and a try with smaller passes may succeed.
        """
        gradients = self._gradients
        gradients.zero()
        try:
            for loss in self._trainable.add_gradients(
                self._dist.share(batch), 1 / len(batch), gradients.expect_last_pass
            ):
                gradients.loss += loss
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error) and not gradients.has_sent and self._trainable.use_less_memory():
                return False
            raise
        return True
