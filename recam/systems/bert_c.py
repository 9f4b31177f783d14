"""`bert-c` (Markchom and Liang): `bert-s` with a perceptron in place of the similarity."""

from torch import nn

from recam.models.runtime import Runtime
from recam.systems.embedded import EmbeddingProcessor, TanhNetwork, perceptron


class _Compared(TanhNetwork):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.perceptron = perceptron(2 * width)


class BertC(EmbeddingProcessor):
    def network(self, embeddings: nn.Embedding, runtime: Runtime) -> _Compared:
        return _Compared(self.config.hidden_size)
