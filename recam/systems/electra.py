"""`electra`: the option that looks least replaced to ELECTRA's discriminator, as in the task's winning system."""

from collections.abc import Sequence
from itertools import islice
from random import Random

from torch import Tensor

from recam.nn.encoder import Discriminator
from recam.nn.examples import Choice, Example
from recam.nn.tokens import Input
from recam.records import Answer
from recam.systems.stage import Reading, Stage


class Electra(Stage):
    name = "electra"
    encoder_class = Discriminator
    batch_size = 4
    question_first = True

    def answer(self, readings: Sequence[Reading]) -> list[Answer]:
        def means(batch: list[Input], scores: Tensor) -> list[float]:
            return [own.mean().item() for own in scores.cpu().split([len(one.wanted) for one in batch])]

        scores = iter(self.infer([option.input for reading in readings for option in self._options(reading)], means))
        return [self.likeliest(reading, list(islice(scores, len(reading.options)))) for reading in readings]

    def examples(self, reading: Reading, random: Random) -> list[Choice]:
        return [Choice(self._options(reading), reading.label)]

    def loss(self, reading: Reading) -> Tensor:
        return next(self.learner.losses([self._options(reading)[reading.label]]))

    def _options(self, reading: Reading) -> tuple[Example, ...]:
        return tuple(
            Example(self.cloze.encode(option, reading.context), (0,) * len(option.gap)) for option in reading.options
        )
