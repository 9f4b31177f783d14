"""`mlp` (Markchom and Liang): a perceptron says of each option, joined to the gap, whether it is right."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from recam.models.runtime import Runtime
from recam.systems.embedded import Embedded, VectorNetwork, perceptron
from recam.systems.processor import Reading


class _Binary(VectorNetwork):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.perceptron = perceptron(2 * width)

    def forward(self, readings: Sequence[Reading]) -> Tensor:
        return self.perceptron(torch.cat(self.pairs(readings), 1))

    def loss(self, logits: Tensor, readings: Sequence[Reading]) -> Tensor:
        right = [option == reading.label for reading in readings for option in range(len(reading.options))]
        shares = logits.new_tensor([1 / len(reading.options) for reading in readings for _ in reading.options])
        return functional.binary_cross_entropy_with_logits(logits, logits.new_tensor(right), shares, reduction="sum")


class Mlp(Embedded):
    name = "mlp"

    def network(self, embeddings: nn.Embedding, runtime: Runtime) -> _Binary:
        return _Binary(self.config.hidden_size)
