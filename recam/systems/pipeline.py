"""One stage of a system as passes that go one way: questions are encoded, the model runs, and answers are decoded."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any

from torch import Tensor

from recam.core.records import Answer, Question, Summary
from recam.models.fine_tuning import FineTuning
from recam.models.inputs import Input, Output
from recam.models.model import Model
from recam.models.runner import Runner
from recam.models.tokenize.cloze import Filled
from recam.models.trainable import Learner
from recam.systems.processor import Mark, Processor, Reading

Summarize = Callable[[Sequence[str]], list[Summary]]


class Pipeline:
    def __init__(self, processor: Processor, model: Model, summarize: Summarize) -> None:
        self.processor, self.model, self.runner, self._summarize = processor, model, Runner(model), summarize

    @cached_property
    def learner(self) -> Learner:
        return FineTuning(self.model)

    def read(self, questions: Sequence[Question], options: Sequence[list[Filled]] | None = None) -> list[Reading]:
        """Tokenize, and summarize where the context asks for it. `Processor.refusal` must have passed them all."""
        readings = self.processor.read(questions, options or self.processor.fill(questions))
        wanted = list(map(self.processor.texts_to_summarize, readings))
        if not any(wanted):
            return readings
        summaries = iter(self._summarize([text for texts in wanted for text in texts]))
        return self.processor.with_summaries(readings, [list(islice(summaries, len(texts))) for texts in wanted])

    def answer(self, readings: Sequence[Reading]) -> list[Answer]:
        """One answer for each reading, in order, and whatever else is in `readings`."""
        return list(map(self.processor.decode, readings, self._run(readings, self.processor.encode)))

    def decide(self, readings: Sequence[Reading]) -> list[Answer]:
        """`answer`, from the start of each context alone where the settings allow that and the model is sure."""
        if (sure := self.processor.spec.reread_below) is None:
            return self.answer(readings)
        skimmed = list(map(self.processor.skimmed, readings))
        answers = self.answer(skimmed)
        unsure = [
            index
            for index, answer in enumerate(answers)
            if skimmed[index] is not readings[index] and not answer.confidence >= sure
        ]
        for index, answer in zip(unsure, self.answer([readings[index] for index in unsure]), strict=True):
            answers[index] = answer
        return answers

    def prepare(self, readings: Sequence[Reading]) -> list[Reading]:
        """Add what training would otherwise compute again in every epoch."""
        return list(readings)

    def examples(self, reading: Reading, random: Random) -> list[Any]:
        return self.processor.examples(reading, random)

    def marks(self, readings: Sequence[Reading]) -> list[Mark]:
        """How well it does on each labelled reading."""
        return list(map(self.processor.mark, readings, self._run(readings, self.processor.encode_labelled)))

    def loss(self, reading: Reading) -> Tensor:
        """Of a labelled reading's right option, as a function of the input's embeddings."""
        return next(self.learner.losses([self.processor.right_example(reading)]))

    def _run(self, readings: Sequence[Reading], encode: Callable[[Reading], list[Input]]) -> list[list[Output]]:
        inputs = list(map(encode, readings))
        outputs = iter(self.runner.scores([one for own in inputs for one in own], self.processor.top_classes))
        return [list(islice(outputs, len(own))) for own in inputs]
