"""Declare what the training loop needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recam.core.formats import Recipe
from recam.models.runtime import Runtime


class TrainableModel(ABC):
    """A `TrainableModel` is the part of a stage that training changes: its weights, its losses and its optimizer."""

    runtime: Runtime

    @abstractmethod
    def trained_weights(self) -> dict[str, nn.Parameter]: ...

    @abstractmethod
    def optimizer(self, recipe: Recipe) -> torch.optim.Optimizer: ...

    @abstractmethod
    def losses(self, examples: Sequence[Any]) -> Iterator[Tensor]:
        """Run the model on training examples in passes that fit the memory, and yield each pass's summed loss.

        The yielded losses add up to the sum of all the examples' losses.
        """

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
        """Make later training passes smaller than the one that just ran out of memory.

        It returns True if they are, and False if they cannot be.
        """
        return False

    @abstractmethod
    def set_dropout(self, on: bool) -> None: ...

    @abstractmethod
    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write a model folder with all that scoring needs, and with `weights` as the trained weights' values."""

    @abstractmethod
    def load(self, folder: Path) -> dict[str, Tensor]:
        """Read the trained weights from a model folder that `save` wrote, and return them by name.

        The model's own weights stay as they are.
        """
