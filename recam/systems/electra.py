"""`electra`: the option that looks least replaced to ELECTRA's discriminator, as in the task's winning system."""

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
        return [Choice(tuple(Example(one, (0,) * len(one.wanted)) for one in self.inputs(encoding)), encoding.label)]

    def right_example(self, encoding: EncodedQuestion) -> Example:
        return super().right_example(encoding).options[encoding.label]
