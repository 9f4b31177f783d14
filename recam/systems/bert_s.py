"""`bert-s` (Markchom and Liang): the option whose vector is most similar to the gap's, after a tanh layer each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from recam.core.formats import Similarity
from recam.models.runtime import Runtime
from recam.systems.embedded import EmbeddingProcessor, TanhNetwork
from recam.systems.processor import EncodedQuestion

SIMILARITIES: dict[Similarity, Callable[[Tensor, Tensor], Tensor]] = {
    "dot": torch.linalg.vecdot,
    "cosine": torch.cosine_similarity,
    "euclidean": lambda gaps, options: 1 / (1 + (gaps - options).norm(dim=1)),
}


class _Similar(TanhNetwork):
    def __init__(self, width: int, similarity: Similarity) -> None:
        super().__init__(width)
        self._similarity = SIMILARITIES[similarity]

    def forward(self, encodings: Sequence[EncodedQuestion]) -> Tensor:
        return self._similarity(*self.pairs(encodings))


class BertS(EmbeddingProcessor):
    def network(self, embeddings: nn.Embedding, runtime: Runtime) -> _Similar:
        assert self.spec.similarity
        return _Similar(self.config.hidden_size, self.spec.similarity)
