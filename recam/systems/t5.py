"""`t5` (Shukla et al.): a sequence-to-sequence model reads question, options and passage, and writes the answer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from random import Random
from typing import Any

from torch import Tensor

from recam.nn.cloze import Filled
from recam.nn.examples import Example
from recam.nn.writer import Prompt, Writer
from recam.records import Answer, Question
from recam.systems.stage import Reading, Stage


class T5(Stage):
    """The answer is the option that it is likeliest to write, so it cannot write one that is no option."""

    name = "t5"
    encoder_class = Writer
    batch_size = 8
    question_first = True

    def fill(self, questions: Sequence[Question]) -> list[list[Filled]]:
        prompts = (f"question: {one.text} options: {', '.join(one.options)}. context:" for one in questions)
        return super().fill([replace(one, text=text) for one, text in zip(questions, prompts, strict=True)])

    def answer(self, readings: Sequence[Reading]) -> list[Answer]:
        def reduce(batch: list[Any], log_probabilities: Tensor) -> list[list[float]]:
            tokens = [token for prompt in batch for written in prompt.continuations for token in written]
            values = iter(log_probabilities[range(len(tokens)), tokens].tolist())
            return [[sum(islice(values, len(written))) for written in prompt.continuations] for prompt in batch]

        scores = self.infer([self.prompt(reading, reading.options) for reading in readings], reduce)
        return [self.likeliest(reading, own) for reading, own in zip(readings, scores, strict=True)]

    def examples(self, reading: Reading, random: Random) -> list[Example]:
        prompt = self.prompt(reading, [reading.options[reading.label]])
        return [Example(prompt, prompt.continuations[0])]

    def prompt(self, reading: Reading, options: Sequence[Filled]) -> Prompt:
        # T5 was pretrained to fill a gap that is marked so.
        gap, end = map(self.encoder.tokenizer.token_id, ("<extra_id_0>", "<extra_id_1>"))
        ids = self.cloze.encode(reading.with_gap(gap), reading.context).ids
        return Prompt.of(ids, *((gap, *option.gap, end) for option in options))
