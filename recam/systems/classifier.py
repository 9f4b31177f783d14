"""`classifier` (Shukla et al.) judges whether the question, filled with an option, is right for the context."""

from collections.abc import Sequence
from random import Random

from recam.core.records import Answer
from recam.models.examples import Example
from recam.models.inputs import Input, Output, Task
from recam.systems.processor import EncodedQuestion, Processor

WRONG, RIGHT = 0, 1


class Classifier(Processor):
    task = Task.CLASSIFIER

    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        return [self._filled(encoding, option) for option in range(len(encoding.options))]

    def answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        return self.likeliest(encoding, [right - wrong for (right, wrong), _ in outputs])

    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Example]:
        """Return one training example for the right option and one for a random wrong one, so the classes are even."""
        right = encoding.label
        wrong = random.choice([index for index in range(len(encoding.options)) if index != right])
        return [
            Example(self._filled(encoding, right), (RIGHT,)),
            Example(self._filled(encoding, wrong), (WRONG,)),
        ]

    def _filled(self, encoding: EncodedQuestion, option: int) -> Input:
        ids = self.cloze.encode(encoding.options[option], encoding.context).ids
        return Input(ids, wanted=range(1), picks=((0, RIGHT), (0, WRONG)))
