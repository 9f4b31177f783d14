"""`mlm`: the masked LM's probabilities, compared among the options alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from random import Random
from statistics import fmean

from torch import Tensor

from recam.nn.cloze import Filled
from recam.nn.encoder import MaskedEncoder
from recam.nn.examples import Choice, Example
from recam.nn.tokens import Input
from recam.records import Answer
from recam.settings import Loss
from recam.systems.probabilities import among_options, likeliest
from recam.systems.stage import Reading, Stage

TOP_WORDS = 5

Gap = tuple[int, ...]


@dataclass(frozen=True)
class GapScores:
    options: list[float]  # each option's mean log-probability, over as many masks as it has tokens
    top_words: tuple[str, ...]  # for a gap of one token, likeliest first


class Mlm(Stage):
    name = "mlm"
    encoder_class = MaskedEncoder
    batch_size = 2
    question_first = True

    def answer(self, readings: Sequence[Reading]) -> list[Answer]:
        answers = []
        for reading, scores in zip(readings, self.score(readings), strict=True):
            probabilities = among_options(scores.options)
            prediction = self.choose(reading.question.options, probabilities, scores.top_words)
            decided_by = None if prediction is None else self.name
            answers.append(
                Answer(
                    prediction,
                    probabilities,
                    decided_by,
                    reading.truncated,
                    reading.summary,
                    scores.top_words,
                )
            )
        return answers

    def choose(self, options: Sequence[str], probabilities: Sequence[float], top_words: Sequence[str]) -> int | None:
        return likeliest(probabilities)

    def examples(self, reading: Reading, random: Random) -> list[Example | Choice]:
        masked = [self._masked(option, len(option.gap)) for option in reading.options]
        inputs = {one: self.cloze.encode(one, reading.context) for one in masked}
        options = tuple(Example(inputs[one], option.gap) for one, option in zip(masked, reading.options, strict=True))
        competing = self.recipe and self.recipe.loss is Loss.OPTIONS
        return [Choice(options, reading.label) if competing else options[reading.label]]

    def score(self, readings: Sequence[Reading]) -> list[GapScores]:
        """Options with equally many tokens give the same masked input, and so share a pass through the model."""
        inputs: list[Input] = []
        asked: dict[Input, set[Gap]] = defaultdict(set)
        plans = []
        for reading in readings:
            shortest = min(reading.options, key=lambda option: len(option.gap))
            masked = [self._masked(option, len(option.gap)) for option in reading.options] + [self._masked(shortest, 1)]
            places = {one: len(inputs) + number for number, one in enumerate(dict.fromkeys(masked))}
            inputs += [self.cloze.encode(one, reading.context) for one in places]
            plans.append([places[one] for one in masked])
            for number, option in zip(plans[-1], reading.options, strict=False):
                asked[inputs[number]].add(option.gap)

        def reduce(batch: list[Input], log_probabilities: Tensor) -> list[tuple[dict[Gap, float], list[int]]]:
            starts = list(accumulate((len(masked.wanted) for masked in batch), initial=0))[:-1]
            gaps = [(start, gap) for start, masked in zip(starts, batch, strict=True) for gap in asked[masked]]
            rows = [start + offset for start, gap in gaps for offset in range(len(gap))]
            # One lookup for the whole batch, since each would wait for the GPU.
            values = iter(log_probabilities[rows, [token for _, gap in gaps for token in gap]].tolist())
            means = [{gap: fmean(islice(values, len(gap))) for gap in asked[masked]} for masked in batch]
            return list(zip(means, log_probabilities[starts].topk(TOP_WORDS).indices.tolist(), strict=True))

        results = self.infer(inputs, reduce)
        return [
            GapScores(
                [results[number][0][option.gap] for number, option in zip(numbers, reading.options, strict=True)],
                tuple(map(self.encoder.tokenizer.word, results[one_mask][1])),
            )
            for reading, (*numbers, one_mask) in zip(readings, plans, strict=True)
        ]

    def _masked(self, option: Filled, masks: int) -> Filled:
        return option.with_gap([self.encoder.mask_id] * masks)
