"""`t5` (Shukla et al.): a sequence-to-sequence model reads question, options and passage, and writes the answer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from random import Random

import numpy as np

from recam.core.records import Answer, Question
from recam.models.examples import Example
from recam.models.inputs import Input, Output, Task
from recam.models.tokenize.filled import FilledQuestion
from recam.systems.processor import EncodedQuestion, Processor


class T5(Processor):
    """The answer is the option that it is likeliest to write, so it cannot write one that is no option."""

    task = Task.SEQ2SEQ
    question_first = True

    def fill(self, questions: Sequence[Question]) -> list[list[FilledQuestion]]:
        prompts = (f"question: {one.text} options: {', '.join(one.options)}. context:" for one in questions)
        return super().fill([replace(one, text=text) for one, text in zip(questions, prompts, strict=True)])

    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        return [self.prompt(encoding, encoding.options)]

    def answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        [output], [asked] = outputs, self.inputs(encoding)
        scores = iter(output.scores)
        return self.likeliest(encoding, [sum(islice(scores, len(written))) for written in asked.continuations])

    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Example]:
        asked = self.prompt(encoding, [encoding.options[encoding.label]])
        return [Example(asked, asked.continuations[0])]

    def prompt(self, encoding: EncodedQuestion, options: Sequence[FilledQuestion]) -> Input:
        # T5 was pretrained to fill a gap that is marked so.
        gap, end = map(self.tokenizer.token_id, ("<extra_id_0>", "<extra_id_1>"))
        ids = self.cloze.encode(encoding.with_gap(gap), encoding.context).ids
        return with_continuations(ids, [(gap, *option.gap, end) for option in options])


def with_continuations(ids: np.ndarray, continuations: Sequence[tuple[int, ...]]) -> Input:
    """Return an input that asks how likely each token of each continuation is."""
    tokens = [token for written in continuations for token in written]
    return Input(ids, range(len(tokens)), tuple(enumerate(tokens)), tuple(continuations))
