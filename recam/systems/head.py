"""Systems that train a small network of their own on top of a frozen encoder."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from recam.errors import UsageError
from recam.nn.encoder import Encoder
from recam.nn.optimizer import Learner
from recam.records import Answer
from recam.systems.stage import Reading, Stage

HEAD_FILE = "model-head.safetensors"
_ROWS_AT_ONCE = 32


class Network(nn.Module):
    """`forward` takes readings, and gives one logit for each option of each, in one row."""

    def loss(self, logits: Tensor, readings: Sequence[Reading]) -> Tensor:
        """The sum over the readings."""
        rows = nn.utils.rnn.pad_sequence(by_reading(logits, readings), batch_first=True, padding_value=-math.inf)
        labels = torch.tensor([reading.label for reading in readings], device=logits.device)
        return functional.cross_entropy(rows, labels, reduction="sum")

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), learning_rate)


class Head(Learner):
    """Its examples are readings. It is saved beside a copy of the encoder, so that the folder needs no other."""

    def __init__(self, network: Network, encoder: Encoder) -> None:
        self.runtime, self._encoder = encoder.runtime, encoder
        self.network = network.to(self.runtime.device).eval()

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return dict(self.network.named_parameters())

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return self.network.optimizer(learning_rate)

    def losses(self, examples: Sequence[Any]) -> Iterator[Tensor]:
        return (self.network.loss(self.network(readings), readings) for readings in _chunks(examples))

    def set_dropout(self, on: bool) -> None:
        self.network.train(on)

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        self._encoder.save({}, folder)
        save_file({name: weight.detach().cpu().contiguous() for name, weight in weights.items()}, folder / HEAD_FILE)


class Headed(Stage):
    learner: Head
    batch_size = 32
    question_first = True
    trains_encoder = False

    @abstractmethod
    def network(self) -> Network:
        """With new weights."""

    def load_learner(self, folder: Path) -> Head:
        head = Head(self.network(), self.encoder)
        if not self.recipe:
            try:
                head.network.load_state_dict(load_file(folder / HEAD_FILE))
            except (OSError, RuntimeError, SafetensorError) as error:
                raise UsageError(
                    f"{folder} holds no head for {self.name}. Make one with `recam train {self.name}`."
                ) from error
        return head

    def answer(self, readings: Sequence[Reading]) -> list[Answer]:
        answers = []
        for chunk in _chunks(self.prepare(readings)):
            with self.encoder.runtime.turn, torch.no_grad():
                logits = by_reading(self.learner.network(chunk).cpu(), chunk)
            answers += [self.likeliest(reading, own.tolist()) for reading, own in zip(chunk, logits, strict=True)]
        return answers

    def examples(self, reading: Reading, random: Random) -> list[Any]:
        return [reading]


def by_reading(per_option: Tensor, readings: Sequence[Reading]) -> list[Tensor]:
    return list(per_option.split([len(reading.options) for reading in readings]))


def for_each_option(per_reading: Tensor, readings: Sequence[Reading]) -> Tensor:
    return per_reading[[row for row, reading in enumerate(readings) for _ in reading.options]]


def _chunks(readings: Sequence[Reading]) -> list[Sequence[Reading]]:
    return [readings[start : start + _ROWS_AT_ONCE] for start in range(0, len(readings), _ROWS_AT_ONCE)]
