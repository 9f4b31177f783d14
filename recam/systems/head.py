"""Systems that train a small network of their own on top of a frozen encoder."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recam.core.records import Answer
from recam.models.inputs import Output
from recam.models.runtime import Runtime
from recam.systems.processor import Processor, Reading


class Network(nn.Module):
    """`forward` takes readings, and gives one logit for each option of each, in one row."""

    def loss(self, logits: Tensor, readings: Sequence[Reading]) -> Tensor:
        """The sum over the readings."""
        rows = nn.utils.rnn.pad_sequence(by_reading(logits, readings), batch_first=True, padding_value=-math.inf)
        labels = torch.tensor([reading.label for reading in readings], device=logits.device)
        return functional.cross_entropy(rows, labels, reduction="sum")

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), learning_rate)


class Headed(Processor):
    """Its `inputs` are those whose vectors the network takes."""

    batch_size = 32
    question_first = True

    @abstractmethod
    def network(self, embeddings: nn.Embedding, runtime: Runtime) -> Network:
        """With new weights. `embeddings` are the encoder's."""

    def answer(self, reading: Reading, outputs: Sequence[Output]) -> Answer:
        [logits] = outputs
        return self.likeliest(reading, logits.scores)

    def examples(self, reading: Reading, random: Random) -> list[Any]:
        return [reading]


def by_reading(per_option: Tensor, readings: Sequence[Reading]) -> list[Tensor]:
    return list(per_option.split([len(reading.options) for reading in readings]))


def for_each_option(per_reading: Tensor, readings: Sequence[Reading]) -> Tensor:
    return per_reading[[row for row, reading in enumerate(readings) for _ in reading.options]]
