"""`summarizer` (Shukla et al.): fine-tuning a summarizer, with the passage in and the filled question out."""

from collections.abc import Sequence
from statistics import fmean

from recam.core.records import Question
from recam.models.inputs import Input, Output
from recam.models.summarize.contexts import task_prefix
from recam.models.tokenize.cloze import Filled
from recam.systems.processor import Mark, Reading
from recam.systems.t5 import T5, prompt

_NO_QUESTION = Filled((), (), ())


class SummarizerTuning(T5):
    name = "summarizer"

    @property
    def top_classes(self) -> int:
        return 1

    def fill(self, questions: Sequence[Question]) -> list[list[Filled]]:
        return self.cloze.fill(questions, with_context=False)

    def read(self, questions: Sequence[Question], options: Sequence[list[Filled]]) -> list[Reading]:
        """The passage as the summarizer will get it later, with no question beside it."""
        room, prefix = self.cloze.room([_NO_QUESTION]), task_prefix(self.config)
        passages = self.tokenizer.ids([prefix + question.passage for question in questions], room + 1)
        return [
            Reading(question, filled, ids[:room], len(ids) > room)
            for question, filled, ids in zip(questions, options, passages, strict=True)
        ]

    def prompt(self, reading: Reading, options: Sequence[Filled]) -> Input:
        passage = self.cloze.encode(_NO_QUESTION, reading.context)
        return prompt(passage.ids, [tuple(self.cloze.encode(option).ids.tolist()) for option in options])

    def encode_labelled(self, reading: Reading) -> list[Input]:
        return [self.right_example(reading).input]

    def mark(self, reading: Reading, outputs: Sequence[Output]) -> Mark:
        """By the summary's tokens: the share that it would write next, and their mean loss."""
        [output], tokens = outputs, self.right_example(reading).targets
        return Mark(fmean([token] == top for token, top in zip(tokens, output.top, strict=True)), -fmean(output.scores))
