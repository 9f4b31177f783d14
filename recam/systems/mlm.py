"""`mlm`: the masked LM's probabilities, compared among the options alone."""

from collections.abc import Sequence
from itertools import islice
from operator import itemgetter
from random import Random

from recam.core.records import Answer
from recam.core.settings import Loss
from recam.models.examples import Choice, Example
from recam.models.inputs import Input, Output, Task
from recam.models.tokenize.cloze import Filled
from recam.systems.probabilities import among_options, likeliest
from recam.systems.processor import Processor, Reading

_TOP_WORDS = 5
_Masked = tuple[tuple[int, ...], int, tuple[int, ...]]  # a number of masks, and the tokens round them


class Mlm(Processor):
    name = "mlm"
    task = Task.MASKED_LM
    batch_size = 2
    question_first = True

    @property
    def top_classes(self) -> int:
        return _TOP_WORDS + len(self.tokenizer.special_ids)

    def inputs(self, reading: Reading) -> list[Input]:
        inputs = []
        for (before, masks, after), options in self._by_input(reading).items():
            picks = [pick for option in options for pick in enumerate(reading.options[option].gap)]
            inputs.append(
                self.cloze.encode(Filled(before, (self.tokenizer.mask_id,) * masks, after), reading.context, picks)
            )
        return inputs

    def answer(self, reading: Reading, outputs: Sequence[Output]) -> Answer:
        probabilities = among_options(self.option_scores(reading, outputs))
        words = (token for token in outputs[0].top[0] if token not in self.tokenizer.special_ids)
        top_words = tuple(map(self.tokenizer.word, islice(words, _TOP_WORDS)))
        prediction = self.choose(reading.question.options, probabilities, top_words)
        decided_by = None if prediction is None else self.name
        return Answer(prediction, probabilities, decided_by, reading.truncated, reading.summary, top_words)

    def option_scores(self, reading: Reading, outputs: Sequence[Output]) -> list[float]:
        """Each option's mean log-probability, over as many masks as it has tokens."""
        means = [0.0] * len(reading.options)
        for options, output in zip(self._by_input(reading).values(), outputs, strict=True):
            scores, tokens = iter(output.scores), len(output.top)
            for option in options:
                means[option] = sum(islice(scores, tokens)) / tokens
        return means

    def choose(self, options: Sequence[str], probabilities: Sequence[float], top_words: Sequence[str]) -> int | None:
        return likeliest(probabilities)

    def examples(self, reading: Reading, random: Random) -> list[Example | Choice]:
        if not self.recipe or self.recipe.loss is Loss.VOCABULARY:
            right = reading.options[reading.label]
            return [Example(self.cloze.encode(self._masked(right, len(right.gap)), reading.context), right.gap)]
        masked = [self._masked(option, len(option.gap)) for option in reading.options]
        inputs = {one: self.cloze.encode(one, reading.context) for one in set(masked)}
        options = tuple(Example(inputs[one], option.gap) for one, option in zip(masked, reading.options, strict=True))
        return [Choice(options, reading.label)]

    def _by_input(self, reading: Reading) -> dict[_Masked, list[int]]:
        """Options with equally many tokens share a masked input. The first has one mask, and gives the top words."""
        masked = [(option.before, len(option.gap), option.after) for option in reading.options]
        before, _, after = min(masked, key=itemgetter(1))
        options: dict[_Masked, list[int]] = {(before, 1, after): []}
        for index, own in enumerate(masked):
            options.setdefault(own, []).append(index)
        return options

    def _masked(self, option: Filled, masks: int) -> Filled:
        return option.with_gap((self.tokenizer.mask_id,) * masks)
