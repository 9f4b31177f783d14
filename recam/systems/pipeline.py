"""Add to a stage what training needs of it: its weights, its examples, its losses and its metrics."""

from collections.abc import Sequence
from functools import cached_property
from random import Random
from typing import Any

from torch import Tensor

from recam.core.formats import Recipe
from recam.models.fine_tuning import FineTuning
from recam.models.trainable import TrainableModel
from recam.systems.processor import EncodedQuestion, RowMetrics
from recam.systems.scoring_pipeline import ScoringPipeline


class Pipeline(ScoringPipeline):
    """A `Pipeline` is a loaded stage that can learn from labelled questions, as well as answer questions."""

    @cached_property
    def trainable(self) -> TrainableModel:
        return FineTuning(self.model, self.processor.recipe or Recipe(), self.processor.tokenizer.plain_word)

    def prepare(self, encodings: Sequence[EncodedQuestion]) -> list[EncodedQuestion]:
        """Return the tokenized questions with anything attached that training would otherwise compute in every epoch.

        By default nothing is attached.
        """
        return list(encodings)

    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Any]:
        """Return the training examples that one epoch takes from a labelled question."""
        return self.processor.examples(encoding, random)

    def pretraining_examples(self, encoding: EncodedQuestion, random: Random) -> list[Any]:
        """Return a masked LM's pretraining example: the context and the rightly filled question, masked at random."""
        cloze = self.processor.cloze
        return [cloze.masked_at_random(cloze.encode(encoding.options[encoding.label], encoding.context).ids, random)]

    def metrics(self, encodings: Sequence[EncodedQuestion]) -> list[RowMetrics]:
        """Run the model on labelled questions, and return its accuracy and loss on each."""
        outputs = self._run(encodings, self._encode(encodings, self.processor.encode_labelled))
        return list(map(self.processor.row_metrics, encodings, outputs))

    def loss(self, encoding: EncodedQuestion) -> Tensor:
        """Return the loss of a labelled question's right option, with a gradient back to the input's embeddings."""
        return next(self.trainable.losses([self.processor.right_example(encoding)]))
