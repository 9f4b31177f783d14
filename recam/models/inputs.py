"""Define what goes into a model and what comes back, as plain numbers on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

_TOKENS_PER_WANTED = 16  # what a position's scores over the vocabulary weigh


class Task(Enum):
    """A `Task` says what a model computes at each wanted position."""

    MASKED_LM = auto()  # log-probabilities over the vocabulary
    VECTORS = auto()  # a masked LM's last hidden state
    DISCRIMINATOR = auto()  # ELECTRA's one logit, turned round: that the token is the original
    CLASSIFIER = auto()  # two log-probabilities for the whole sequence, whose wanted position is its first
    SEQ2SEQ = auto()  # log-probabilities over the vocabulary, at each token of the continuations
    CAUSAL_LM = auto()  # the same from a decoder. An encoder-decoder that is loaded for this task does SEQ2SEQ.


@dataclass(frozen=True, eq=False, slots=True)  # hashing its tokens would be slow
class Input:
    """An `Input` is one sequence of tokens for a model, with the positions whose output is wanted."""

    ids: np.ndarray
    wanted: Sequence[int]
    picks: tuple[tuple[int, int], ...] = ()  # the scores to bring back: the nth wanted position's, for a class
    continuations: tuple[tuple[int, ...], ...] = ()  # for a decoder, whose tokens are then the wanted positions

    @property
    def size(self) -> int:
        """Return how many tokens this model input counts for when batches are filled.

        That is its length, or more if outputs are wanted at many of its positions.
        """
        return max(len(self.ids), _TOKENS_PER_WANTED * len(self.wanted))


class Output(NamedTuple):
    """An `Output` holds the few numbers that come back from the device for one `Input`."""

    scores: list[float]  # one for each pick
    top: list[list[int]]  # for each wanted position, its likeliest classes in order
