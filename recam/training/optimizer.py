"""One optimizer step over a batch that any number of workers share."""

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
    """Steps count from 1, and none has a rate of 0."""
    rising = round(recipe.warmup * steps)
    if step <= rising:
        return recipe.learning_rate * step / rising
    return recipe.learning_rate * ((steps + 1 - step) / (steps - rising) if recipe.schedule == "linear" else 1)


class DistributedContext:
    """This worker's place among the training workers. Without a process group it works alone."""

    def __init__(self) -> None:
        joined = distributed.is_initialized()
        self.rank = distributed.get_rank() if joined else 0
        self.size = distributed.get_world_size() if joined else 1

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Each item goes to exactly one worker. A share may be empty."""
        return items[self.rank :: self.size]

    def gather(self, results: Sequence[Item]) -> list[Item]:
        """The results for every worker's share, in the order of the items that were shared."""
        shares: list[Any] = [results] * self.size
        if self.size > 1:
            distributed.all_gather_object(shares, results)
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def start_sum(self, tensor: Tensor) -> Any:
        """Begin to add the tensor up over the workers, in place, and return what to `wait` on."""
        return distributed.all_reduce(tensor, async_op=True)


class SharedOptimizer:
    """Steps on the mean loss of a whole batch, however the batch is divided."""

    def __init__(self, trainable: TrainableModel, recipe: Recipe, dist: DistributedContext) -> None:
        self._trainable = trainable
        self._dist = dist
        self._clip_norm = recipe.clip_norm
        self._weights = weights = list(trainable.trained_weights().values())
        self.optimizer = trainable.optimizer(recipe)
        self._gradients = SharedGradients(weights, dist.start_sum if dist.size > 1 else None)
        for weight in weights if trainable.runtime.on_cpu else ():  # where one backward pass may take minutes
            weight.register_post_accumulate_grad_hook(heartbeat.tick)

    def step(self, batch: Sequence[Any]) -> float:
        """Every worker passes the same batch, and gets its mean loss."""
        while not self._add_up_share(batch):
            pass
        self._gradients.finish()
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._weights, self._clip_norm)
        self.optimizer.step()
        return self._gradients.loss.item()

    def set_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def _add_up_share(self, batch: Sequence[Any]) -> bool:
        """False if the memory ran out, and it is worth starting again."""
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
