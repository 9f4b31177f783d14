"""`bert-c` (Markchom and Liang) works like `bert-s`, but compares the gap and an option with a perceptron."""

from torch import nn

from recam.models.runtime import Runtime
from recam.systems.embedded import EmbeddingProcessor, TanhNetwork, perceptron


class _PerceptronNetwork(TanhNetwork):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.perceptron = perceptron(2 * width)


class BertC(EmbeddingProcessor):
    def network(self, embeddings: nn.Embedding, runtime: Runtime) -> _PerceptronNetwork:
        return _PerceptronNetwork(self.config.hidden_size)
