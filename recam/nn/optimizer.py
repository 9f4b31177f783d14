"""One optimizer step over a batch that any number of workers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.nn import functional

from recam.nn.batching import token_batches
from recam.nn.encoder import Encoder
from recam.nn.tokens import Input

Item = TypeVar("Item")


@dataclass(frozen=True)
class Example:
    input: Input
    targets: tuple[int, ...]  # a class for each wanted position


class Team:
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

    def add_up(self, tensor: Tensor) -> None:
        if self.size > 1:
            distributed.all_reduce(tensor)


class SharedAdam:
    """Adam on the mean loss of a whole batch, however the batch is divided."""

    def __init__(self, encoder: Encoder, learning_rate: float, team: Team) -> None:
        self._encoder = encoder
        self._team = team
        weights = list(encoder.trained_weights().values())
        self.adam = torch.optim.Adam(weights, lr=learning_rate, fused=True)
        # The gradients and the loss are views of one buffer. So a step is exactly one collective call on
        # every worker, even on one whose share is empty, and no worker can be left waiting.
        sizes = [weight.numel() for weight in weights]
        self._sums = torch.zeros(sum(sizes) + 1, device=encoder.runtime.device)
        *gradients, self._loss = self._sums.split([*sizes, 1])
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.view_as(weight)

    def step(self, batch: Sequence[Example]) -> float:
        """Every worker passes the same batch, and gets its mean loss."""
        self._sums.zero_()
        share = self._team.share(batch)
        for indices in token_batches([len(example.input.ids) for example in share], self._encoder.token_budget):
            loss = self._summed_loss([share[index] for index in indices]) / len(batch)
            loss.backward()
            self._loss += loss.detach()
        self._team.add_up(self._sums)
        self.adam.step()
        return self._loss.item()

    def _summed_loss(self, examples: list[Example]) -> Tensor:
        logits = self._encoder.logits([example.input for example in examples])
        targets = [target for example in examples for target in example.targets]
        weights = [1 / len(example.targets) for example in examples for _ in example.targets]
        losses = functional.cross_entropy(logits, torch.tensor(targets, device=logits.device), reduction="none")
        return losses @ logits.new_tensor(weights)
