"""What the training loop needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recam.core.formats import Recipe
from recam.models.runtime import Runtime


class TrainableModel(ABC):
    """The part of a stage that training changes."""

    runtime: Runtime

    @abstractmethod
    def trained_weights(self) -> dict[str, nn.Parameter]: ...

    @abstractmethod
    def optimizer(self, recipe: Recipe) -> torch.optim.Optimizer: ...

    @abstractmethod
    def losses(self, examples: Sequence[Any]) -> Iterator[Tensor]:
        """Parts that add up to the sum of the examples' losses. Each is small enough for the memory."""

    def add_gradients(self, examples: Sequence[Any], scale: float, before_last: Callable[[], None]) -> Iterator[Tensor]:
        """Add the gradients of `scale` times the examples' losses to the weights' `grad`, and yield the loss's parts.

        A part holds its value only until the next is asked for. Each `grad` must stay the same tensor between calls.
        A large model calls `before_last` before its last backward pass, if that runs the weights' hooks.
        """
        for summed in self.losses(examples):
            loss = summed * scale
            loss.backward()
            yield loss.detach()

    def use_less_memory(self) -> bool:
        """Make smaller parts from now on than the one that ran out of memory. False if it cannot."""
        return False

    @abstractmethod
    def set_dropout(self, on: bool) -> None: ...

    @abstractmethod
    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write all that scoring needs, with `weights` in place of the trained ones."""

    @abstractmethod
    def load(self, folder: Path) -> dict[str, Tensor]:
        """The `weights` that `save` was given."""
