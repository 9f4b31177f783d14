"""`summarizer` (Shukla et al.): fine-tuning a summarizer, with the passage in and the filled question out."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from torch import Tensor

from recam.nn.cloze import Filled
from recam.nn.writer import Prompt
from recam.records import Question
from recam.summarize.generator import task_prefix
from recam.systems.stage import Mark, Reading
from recam.systems.t5 import T5


class SummarizerTuning(T5):
    name = "summarizer"

    def fill(self, questions: Sequence[Question]) -> list[list[Filled]]:
        return self.cloze.fill(questions, with_context=False)

    def read(self, questions: Sequence[Question], options: Sequence[list[Filled]] | None = None) -> list[Reading]:
        """The passage as the summarizer will get it later, with no question beside it."""
        room, prefix = self.cloze.room([Filled((), (), ())]), task_prefix(self.encoder.model.config)
        passages = self.encoder.tokenizer.ids([prefix + question.passage for question in questions])
        return [
            Reading(question, filled, ids[:room], len(ids) > room, None)
            for question, filled, ids in zip(questions, options or self.fill(questions), passages, strict=True)
        ]

    def prompt(self, reading: Reading, options: Sequence[Filled]) -> Prompt:
        passage = self.cloze.encode(Filled((), (), ()), reading.context)
        return Prompt.of(passage.ids, *(self.cloze.encode(option, ()).ids for option in options))

    def marks(self, readings: Sequence[Reading]) -> list[Mark]:
        """By the summary's tokens: the share that it would write next, and their mean loss."""

        def reduce(batch: list[Any], log_probabilities: Tensor) -> list[Mark]:
            tokens = [token for prompt in batch for token in prompt.continuations[0]]
            wanted = log_probabilities[range(len(tokens)), tokens]
            right, losses = iter((wanted == log_probabilities.amax(-1)).tolist()), iter((-wanted).tolist())
            return [Mark(*(fmean(islice(each, len(one.wanted))) for each in (right, losses))) for one in batch]

        return self.infer([self.prompt(reading, [reading.options[reading.label]]) for reading in readings], reduce)
