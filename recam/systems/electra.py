"""`electra` chooses the option that looks least replaced to ELECTRA's discriminator, as the task's winner did."""

from collections.abc import Sequence
from random import Random
from statistics import fmean

from recam.core.records import Answer
from recam.models.examples import Choice, Example
from recam.models.inputs import Input, Output, Task
from recam.systems.processor import EncodedQuestion, Processor


class Electra(Processor):
    task = Task.DISCRIMINATOR
    question_first = True

    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        return [
            self.cloze.encode(option, encoding.context, [(nth, 0) for nth in range(len(option.gap))])
            for option in encoding.options
        ]

    def answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        return self.likeliest(encoding, [fmean(output.scores) for output in outputs])

    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Choice]:
        options = tuple(Example(filled, (0,) * len(filled.wanted)) for filled in self.inputs(encoding))
        return [Choice(options, encoding.label)]

    def right_example(self, encoding: EncodedQuestion) -> Example:
        return super().right_example(encoding).options[encoding.label]
