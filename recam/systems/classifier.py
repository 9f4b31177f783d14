"""`classifier` (Shukla et al.): whether the question, filled with an option, is right for the context."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from random import Random

from recam.nn.encoder import BinaryEncoder
from recam.nn.examples import Example
from recam.nn.tokens import Input
from recam.records import Answer
from recam.systems.stage import Reading, Stage

WRONG, RIGHT = 0, 1


class Classifier(Stage):
    name = "classifier"
    encoder_class = BinaryEncoder
    batch_size = 8

    def answer(self, readings: Sequence[Reading]) -> list[Answer]:
        inputs = [self._filled(reading, index) for reading in readings for index in range(len(reading.options))]
        log_odds = iter(self.infer(inputs, lambda _, scores: (scores[:, RIGHT] - scores[:, WRONG]).tolist()))
        return [self.likeliest(reading, list(islice(log_odds, len(reading.options)))) for reading in readings]

    def examples(self, reading: Reading, random: Random) -> list[Example]:
        """The right option and one wrong one, which keeps the classes even."""
        right = reading.label
        wrong = random.choice([index for index in range(len(reading.options)) if index != right])
        return [
            Example(self._filled(reading, right), (RIGHT,)),
            Example(self._filled(reading, wrong), (WRONG,)),
        ]

    def _filled(self, reading: Reading, option: int) -> Input:
        return replace(self.cloze.encode(reading.options[option], reading.context), wanted=range(1))
