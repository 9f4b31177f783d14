"""Score options by how likely a model is to write them, as `t5` and `likelihood` do."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import islice
from random import Random

import numpy as np

from recam.core.records import Answer
from recam.models.examples import Example
from recam.models.inputs import Input, Output
from recam.models.tokenize.filled import FilledQuestion
from recam.systems.processor import EncodedQuestion, Processor


class ContinuationProcessor(Processor):
    """A `ContinuationProcessor` chooses the option whose continuation the model is likeliest to write after a prompt.

    Training teaches the model to write the right option's continuation.
    """

    @abstractmethod
    def prompt_ids(self, encoding: EncodedQuestion) -> np.ndarray:
        """Return the token ids of the prompt that a generative model reads for a question. All options share them."""

    @abstractmethod
    def continuation(self, option: FilledQuestion) -> tuple[int, ...]:
        """Return the tokens that the model should write if this option is right."""

    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        return [self._input_for(encoding, encoding.options)]

    def answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        [output] = outputs
        token_scores = iter(output.scores)
        lengths = [len(self.continuation(option)) for option in encoding.options]
        return self.likeliest(encoding, [sum(islice(token_scores, length)) for length in lengths])

    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Example]:
        right = encoding.options[encoding.label]
        return [Example(self._input_for(encoding, [right]), self.continuation(right))]

    def _input_for(self, encoding: EncodedQuestion, options: Sequence[FilledQuestion]) -> Input:
        """Return a model input that holds a question's prompt and, for each option, the tokens that should follow it.

        It asks for the log-probability of each of those tokens.
        """
        continuations = tuple(map(self.continuation, options))
        tokens = [token for continuation in continuations for token in continuation]
        return Input(self.prompt_ids(encoding), range(len(tokens)), tuple(enumerate(tokens)), continuations)
