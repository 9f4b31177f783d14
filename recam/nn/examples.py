"""What an encoder learns from."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from recam.nn.tokens import Input

LogScores = Mapping[Input, Tensor]  # each [wanted positions, classes]


@dataclass(frozen=True)
class Example:
    input: Input
    targets: tuple[int, ...]  # a class for each wanted position

    @property
    def inputs(self) -> list[Input]:
        return [self.input]

    def loss(self, scores: LogScores) -> Tensor:
        return -scores[self.input][range(len(self.targets)), list(self.targets)].mean()


@dataclass(frozen=True)
class Choice:
    """Options that compete with each other alone. Those with the same `Input` share a pass through the model."""

    options: tuple[Example, ...]
    right: int

    @property
    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(option.input for option in self.options))

    def loss(self, scores: LogScores) -> Tensor:
        return -torch.stack([-option.loss(scores) for option in self.options]).log_softmax(0)[self.right]
