"""`classifier` (Shukla et al.): whether the question, filled with an option, is right for the context."""

from collections.abc import Sequence
from random import Random

from recam.core.records import Answer
from recam.models.examples import Example
from recam.models.inputs import Input, Output, Task
from recam.systems.processor import Processor, Reading

WRONG, RIGHT = 0, 1


class Classifier(Processor):
    name = "classifier"
    task = Task.CLASSIFIER
    batch_size = 8

    def inputs(self, reading: Reading) -> list[Input]:
        return [self._filled(reading, option) for option in range(len(reading.options))]

    def answer(self, reading: Reading, outputs: Sequence[Output]) -> Answer:
        return self.likeliest(reading, [right - wrong for (right, wrong), _ in outputs])

    def examples(self, reading: Reading, random: Random) -> list[Example]:
        """The right option and one wrong one, which keeps the classes even."""
        right = reading.label
        wrong = random.choice([index for index in range(len(reading.options)) if index != right])
        return [
            Example(self._filled(reading, right), (RIGHT,)),
            Example(self._filled(reading, wrong), (WRONG,)),
        ]

    def _filled(self, reading: Reading, option: int) -> Input:
        ids = self.cloze.encode(reading.options[option], reading.context).ids
        return Input(ids, wanted=range(1), picks=((0, RIGHT), (0, WRONG)))
