"""`bert-c` (Markchom and Liang): `bert-s` with a perceptron in place of the similarity."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recam.models.runtime import Runtime
from recam.systems.embedded import EmbeddingProcessor, TanhNetwork, perceptron
from recam.systems.processor import EncodedQuestion


class _Compared(TanhNetwork):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.perceptron = perceptron(2 * width)

    def forward(self, encodings: Sequence[EncodedQuestion]) -> Tensor:
        return self.perceptron(torch.cat(self.pairs(encodings), 1))


class BertC(EmbeddingProcessor):
    def network(self, embeddings: nn.Embedding, runtime: Runtime) -> _Compared:
        return _Compared(self.config.hidden_size)
