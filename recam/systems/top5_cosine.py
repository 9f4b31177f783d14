"""`top5-cosine` (Shukla et al.) answers as `top5` does, or else with the option nearest to one of the five words."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np

from recam.core.records import Answer
from recam.core.text import as_seen
from recam.models.inputs import Output
from recam.systems.processor import EncodedQuestion
from recam.systems.top5 import Top5
from recam.systems.word_vectors import load_vectors

_SPACY_LOCK = Lock()


class Top5Cosine(Top5):
    def answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        answer = super().answer(encoding, outputs)
        if self.recipe:  # the vectors are not trained, so training needs no spaCy
            return answer
        if answer.prediction is not None:
            return replace(answer, decided_by="top5")
        with _SPACY_LOCK:
            return replace(answer, prediction=self._nearest(encoding.question.options, answer), decided_by="cosine")

    def _nearest(self, options: Sequence[str], answer: Answer) -> int:
        """Return the index of the option whose word vector is nearest by cosine to any of a masked LM's top words."""
        nearness = (self._unit_vectors(options) @ self._unit_vectors(answer.top_words).T).max(1).round(6)
        # spaCy's words share vectors, and some have none, so there are ties. The masked LM breaks them.
        return max(range(len(options)), key=lambda option: (nearness[option], answer.probabilities[option]))

    def _unit_vectors(self, texts: Sequence[str]) -> np.ndarray:
        vectors = np.array([self._spacy.make_doc(as_seen(text)).vector for text in texts], np.float64)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)

    @cached_property
    def _spacy(self) -> Any:
        assert self.spec.vectors
        return load_vectors(self.spec.vectors, self.spec.vectors_revision)
