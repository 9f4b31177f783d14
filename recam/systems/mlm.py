"""`mlm` chooses the option that a masked LM finds likeliest in the gap."""

from collections.abc import Sequence
from itertools import islice
from operator import itemgetter
from random import Random

from recam.core.records import Answer
from recam.models.examples import Choice, Example
from recam.models.inputs import Input, Output, Task
from recam.models.tokenize.filled import FilledQuestion
from recam.systems.probabilities import among_options, likeliest
from recam.systems.processor import EncodedQuestion, Processor

_TOP_WORDS = 5
_Masked = tuple[tuple[int, ...], int, tuple[int, ...]]  # a number of masks, and the tokens round them


class Mlm(Processor):
    task = Task.MASKED_LM
    question_first = True

    @property
    def top_classes(self) -> int:
        return _TOP_WORDS + len(self.tokenizer.special_ids)

    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        inputs = []
        for (before, masks, after), options in self._by_input(encoding).items():
            picks = [pick for option in options for pick in enumerate(encoding.options[option].gap)]
            masked = FilledQuestion(before, (self.tokenizer.mask_id,) * masks, after)
            inputs.append(self.cloze.encode(masked, encoding.context, picks))
        return inputs

    def answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        probabilities = among_options(self.option_scores(encoding, outputs))
        words = (token for token in outputs[0].top[0] if token not in self.tokenizer.special_ids)
        top_words = tuple(map(self.tokenizer.word, islice(words, _TOP_WORDS)))
        prediction = self.choose(encoding.question.options, probabilities, top_words)
        decided_by = None if prediction is None else self.spec.name
        return Answer(prediction, probabilities, decided_by, encoding.truncated, encoding.summary, top_words)

    def option_scores(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> list[float]:
        """Return each option's score from a masked LM's outputs: the mean log-probability of its tokens in the gap.

        The gap holds as many masks as the option has tokens.
        """
        means = [0.0] * len(encoding.options)
        for options, output in zip(self._by_input(encoding).values(), outputs, strict=True):
            scores, tokens = iter(output.scores), len(output.top)
            for option in options:
                means[option] = sum(islice(scores, tokens)) / tokens
        return means

    def choose(self, options: Sequence[str], probabilities: Sequence[float], top_words: Sequence[str]) -> int | None:
        """Return the index of the option to answer with, or None to leave the question undecided."""
        return likeliest(probabilities)

    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Example | Choice]:
        if not self.recipe or self.recipe.loss == "vocabulary":
            right = encoding.options[encoding.label]
            return [Example(self.cloze.encode(self._masked(right, len(right.gap)), encoding.context), right.gap)]
        masked = [self._masked(option, len(option.gap)) for option in encoding.options]
        inputs = {question: self.cloze.encode(question, encoding.context) for question in set(masked)}
        options = tuple(
            Example(inputs[question], option.gap) for question, option in zip(masked, encoding.options, strict=True)
        )
        return [Choice(options, encoding.label)]

    def _by_input(self, encoding: EncodedQuestion) -> dict[_Masked, list[int]]:
        """Group a question's options by the masked-LM input that scores them, and return their indexes by input.

        Options with equally many tokens and the same tokens around them share an input. The model's likeliest words for
        the gap are read from the first input.
        """
        masked = [(option.before, len(option.gap), option.after) for option in encoding.options]
        before, fewest, after = min(masked, key=itemgetter(1))
        masks = fewest if encoding.question.gaps else 1  # a pass for the top words alone would serve no other gap
        options: dict[_Masked, list[int]] = {(before, masks, after): []}
        for index, key in enumerate(masked):
            options.setdefault(key, []).append(index)
        return options

    def _masked(self, option: FilledQuestion, masks: int) -> FilledQuestion:
        return option.with_gap((self.tokenizer.mask_id,) * masks)
