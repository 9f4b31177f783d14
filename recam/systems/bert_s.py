"""`bert-s` (Markchom and Liang) chooses the option whose vector is most like the gap's, after a tanh layer each."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from recam.core.formats import Similarity
from recam.models.runtime import Runtime
from recam.systems.embedded import EmbeddingProcessor, TanhNetwork

SIMILARITIES: dict[Similarity, Callable[[Tensor, Tensor], Tensor]] = {
    "dot": torch.linalg.vecdot,
    "cosine": torch.cosine_similarity,
    "euclidean": lambda gaps, options: 1 / (1 + (gaps - options).norm(dim=1)),
}


class _SimilarityNetwork(TanhNetwork):
    def __init__(self, width: int, similarity: Similarity) -> None:
        super().__init__(width)
        self._similarity = SIMILARITIES[similarity]

    def compare(self, gaps: Tensor, options: Tensor) -> Tensor:
        return self._similarity(gaps, options)


class BertS(EmbeddingProcessor):
    def network(self, embeddings: nn.Embedding, runtime: Runtime) -> _SimilarityNetwork:
        assert self.spec.similarity
        return _SimilarityNetwork(self.config.hidden_size, self.spec.similarity)
