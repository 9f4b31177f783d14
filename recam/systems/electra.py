"""`electra`: the option that looks least replaced to ELECTRA's discriminator, as in the task's winning system."""

from collections.abc import Sequence
from random import Random
from statistics import fmean

from recam.core.records import Answer
from recam.models.examples import Choice, Example
from recam.models.inputs import Input, Output, Task
from recam.systems.processor import Processor, Reading


class Electra(Processor):
    name = "electra"
    task = Task.DISCRIMINATOR
    batch_size = 4
    question_first = True

    def inputs(self, reading: Reading) -> list[Input]:
        return [
            self.cloze.encode(option, reading.context, [(nth, 0) for nth in range(len(option.gap))])
            for option in reading.options
        ]

    def answer(self, reading: Reading, outputs: Sequence[Output]) -> Answer:
        return self.likeliest(reading, [fmean(output.scores) for output in outputs])

    def examples(self, reading: Reading, random: Random) -> list[Choice]:
        return [Choice(tuple(Example(one, (0,) * len(one.wanted)) for one in self.inputs(reading)), reading.label)]

    def right_example(self, reading: Reading) -> Example:
        return super().right_example(reading).options[reading.label]
