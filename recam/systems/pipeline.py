"""One stage of a system as passes that go one way: questions are encoded, the model runs, and answers are decoded."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any

from torch import Tensor

from recam.core.formats import Recipe
from recam.core.records import Answer, Question, Summary
from recam.core.timings import timed
from recam.models.fine_tuning import FineTuning
from recam.models.inputs import Input, Output
from recam.models.model import Model
from recam.models.runner import Runner
from recam.models.tokenize.cloze import FilledQuestion
from recam.models.trainable import TrainableModel
from recam.systems.processor import EncodedQuestion, Processor, RowMetrics

Summarize = Callable[[Sequence[str]], list[Summary]]


class Pipeline:
    def __init__(self, processor: Processor, model: Model, summarize: Summarize) -> None:
        self.processor, self.model, self.runner, self._summarize = processor, model, Runner(model), summarize

    @cached_property
    def trainable(self) -> TrainableModel:
        return FineTuning(self.model, self.processor.recipe or Recipe(), self.processor.tokenizer.plain_word)

    @timed("tokenizing")
    def read(
        self, questions: Sequence[Question], options: Sequence[list[FilledQuestion]] | None = None
    ) -> list[EncodedQuestion]:
        """Tokenize, and summarize where the context asks for it. `Processor.refusal` must have passed them all."""
        encodings = self.processor.read(questions, options or self.processor.fill(questions))
        wanted = list(map(self.processor.texts_to_summarize, encodings))
        if not any(wanted):
            return encodings
        summaries = iter(self._summarize([text for texts in wanted for text in texts]))
        return self.processor.with_summaries(encodings, [list(islice(summaries, len(texts))) for texts in wanted])

    def answer(self, encodings: Sequence[EncodedQuestion]) -> list[Answer]:
        """One answer for each question, in order, and whatever else is in `encodings`."""
        return list(map(self.processor.decode, encodings, self._run(encodings, self.processor.encode)))

    def decide(self, encodings: Sequence[EncodedQuestion]) -> list[Answer]:
        """`answer`, from the start of each context alone where the settings allow that and the model is sure."""
        if (sure := self.processor.spec.reread_below) is None:
            return self.answer(encodings)
        skimmed = list(map(self.processor.skimmed, encodings))
        answers = self.answer(skimmed)
        unsure = [
            index
            for index, answer in enumerate(answers)
            if skimmed[index] is not encodings[index] and not answer.confidence >= sure
        ]
        for index, answer in zip(unsure, self.answer([encodings[index] for index in unsure]), strict=True):
            answers[index] = answer
        return answers

    def prepare(self, encodings: Sequence[EncodedQuestion]) -> list[EncodedQuestion]:
        """Add what training would otherwise compute again in every epoch."""
        return list(encodings)

    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Any]:
        return self.processor.examples(encoding, random)

    def pretraining_examples(self, encoding: EncodedQuestion, random: Random) -> list[Any]:
        """For a masked LM: the context and the rightly filled question, with random tokens to restore."""
        cloze = self.processor.cloze
        return [cloze.masked_at_random(cloze.encode(encoding.options[encoding.label], encoding.context).ids, random)]

    def metrics(self, encodings: Sequence[EncodedQuestion]) -> list[RowMetrics]:
        """How well it does on each labelled question."""
        return list(map(self.processor.row_metrics, encodings, self._run(encodings, self.processor.encode_labelled)))

    def loss(self, encoding: EncodedQuestion) -> Tensor:
        """Of a labelled question's right option, as a function of the input's embeddings."""
        return next(self.trainable.losses([self.processor.right_example(encoding)]))

    def _run(
        self, encodings: Sequence[EncodedQuestion], encode: Callable[[EncodedQuestion], list[Input]]
    ) -> list[list[Output]]:
        with timed("tokenizing"):
            inputs = list(map(encode, encodings))
        outputs = iter(self.runner.scores([one for own in inputs for one in own], self.processor.top_classes))
        return [list(islice(outputs, len(own))) for own in inputs]
