"""`mlp` (Markchom and Liang) has a perceptron judge of each option, joined to the gap, whether it is right."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from recam.models.runtime import Runtime
from recam.systems.embedded import EmbeddingProcessor, VectorNetwork, perceptron
from recam.systems.processor import EncodedQuestion


class _BinaryNetwork(VectorNetwork):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.perceptron = perceptron(2 * width)

    def loss(self, logits: Tensor, encodings: Sequence[EncodedQuestion]) -> Tensor:
        right = [option == encoding.label for encoding in encodings for option in range(len(encoding.options))]
        shares = logits.new_tensor([1 / len(encoding.options) for encoding in encodings for _ in encoding.options])
        return functional.binary_cross_entropy_with_logits(logits, logits.new_tensor(right), shares, reduction="sum")


class Mlp(EmbeddingProcessor):
    def network(self, embeddings: nn.Embedding, runtime: Runtime) -> _BinaryNetwork:
        return _BinaryNetwork(self.config.hidden_size)
