"""What every stage of a system does, in scoring and in training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from recam.nn.cloze import Cloze, Filled
from recam.nn.encoder import Encoder
from recam.nn.optimizer import Learner
from recam.nn.runtime import Runtime
from recam.nn.shelf import Shelf
from recam.nn.tokens import Input
from recam.records import Answer, Question
from recam.settings import Context, Recipe, StageSpec
from recam.summarize.policies import Summarize, choose_contexts
from recam.systems.probabilities import among_options, floored_log, likeliest

Result = TypeVar("Result")

SKIM_TOKENS = 128
MAX_WINDOWS = 64

VectorShelves = Callable[[str], Shelf[np.ndarray]]  # by the encoder's identity


@dataclass(frozen=True)
class Reading:
    """A question as one stage sees it."""

    question: Question
    options: list[Filled]
    context: list[int]  # cut to fit
    truncated: bool
    summary: str | None
    vectors: Tensor | None = None  # from `Stage.prepare`
    later_windows: Sequence[list[int]] = ()  # the rest of the context

    @property
    def label(self) -> int:
        assert self.question.label is not None
        return self.question.label

    def by_window(self) -> list["Reading"]:
        return [self, *(replace(self, context=window, vectors=None) for window in self.later_windows)]

    def with_gap(self, token: int) -> Filled:
        """The question with one token in its gap, whatever the options' order."""
        return min(self.options, key=lambda option: (option.before, option.after)).with_gap([token])


class Mark(NamedTuple):
    accuracy: float
    loss: float


class Stage(ABC):
    """One model and the way it reads. A subclass gives `answer` and `examples`."""

    name: ClassVar[str]
    encoder_class: ClassVar[type[Encoder]]
    batch_size: ClassVar[int]
    question_first: ClassVar[bool] = False
    trains_encoder: ClassVar[bool] = True

    def __init__(
        self,
        spec: StageSpec,
        folder: Path,
        runtime: Runtime,
        summarize: Summarize,
        recipe: Recipe | None = None,
        vector_shelf: VectorShelves | None = None,
    ) -> None:
        """With a `recipe`, it is to be trained."""
        self.spec, self.recipe, self.vector_shelf = spec, recipe, vector_shelf
        self.encoder = self.encoder_class(folder, runtime, recipe if self.trains_encoder else None)
        limit = self.encoder.position_limit
        self.cloze = Cloze(self.encoder.tokenizer, min(spec.max_tokens or limit, limit), self.question_first)
        self._policy, self._reread_below = spec.context, spec.reread_below
        self._summarize = summarize
        self.learner = self.load_learner(folder)

    @abstractmethod
    def answer(self, readings: Sequence[Reading]) -> list[Answer]:
        """One answer for each reading, in order, and whatever else is in `readings`."""

    @abstractmethod
    def examples(self, reading: Reading, random: Random) -> list[Any]:
        """What one epoch learns from a labelled reading: the same number for each, and no chance but `random`."""

    def load_learner(self, folder: Path) -> Learner:
        return self.encoder

    def prepare(self, readings: Sequence[Reading]) -> list[Reading]:
        """Add what training would otherwise compute again in every epoch."""
        return list(readings)

    def marks(self, readings: Sequence[Reading]) -> list[Mark]:
        """How well it does on each labelled reading. The loss is NaN where the scores are not finite."""
        return [
            Mark(answer.prediction == reading.label, -floored_log(answer.probabilities[reading.label]))
            for reading, answer in zip(readings, self._read_through(readings), strict=True)
        ]

    def loss(self, reading: Reading) -> Tensor:
        """Of a labelled reading's right option, as a function of the input's embeddings."""
        return next(self.learner.losses(self.examples(reading, Random(0))[:1]))

    def decide(self, readings: Sequence[Reading]) -> list[Answer]:
        """`answer`, from the start of each context alone where the settings allow that and the model is sure."""
        if self._reread_below is None:
            return self._read_through(readings)
        skimmed = list(map(self._skimmed, readings))
        answers = self.answer(skimmed)
        unsure = [
            index
            for index, answer in enumerate(answers)
            if skimmed[index] is not readings[index] and not answer.confidence >= self._reread_below
        ]
        for index, answer in zip(unsure, self._read_through([readings[index] for index in unsure]), strict=True):
            answers[index] = answer
        return answers

    def refusal(self, options: Sequence[Filled]) -> str | None:
        """Why this model cannot read a question with this `fill`, if it cannot."""
        length = self.cloze.length(options)
        if length > self.encoder.position_limit:
            return f"the question has {length} tokens, and the model takes {self.encoder.position_limit}"
        if not all(option.gap for option in options):
            return "an option holds nothing that the model can read"
        return None

    def read(self, questions: Sequence[Question], options: Sequence[list[Filled]] | None = None) -> list[Reading]:
        """Choose each question's context, and tokenize. `refusal` must have passed them all."""
        options = options or self.fill(questions)
        rooms = [self.cloze.room(filled) for filled in options]
        passages = [question.passage for question in questions]
        tokens = (
            dict(zip(passages, self.cloze.context_ids(passages), strict=True)) if self._policy is Context.FIT else {}
        )
        contexts = choose_contexts(
            self._policy, passages, lambda index: len(tokens[passages[index]]) <= rooms[index], self._summarize
        )
        others = list({context.text for context in contexts} - tokens.keys())
        tokens.update(zip(others, self.cloze.context_ids(others), strict=True))
        most_windows = MAX_WINDOWS if self._policy is Context.WINDOWS else 1
        readings = []
        for question, filled, room, context in zip(questions, options, rooms, contexts, strict=True):
            (first, *later), is_whole = self.cloze.windows(tokens[context.text], room, most_windows)
            truncated, summary = context.truncated or not is_whole, context.text if context.is_summary else None
            readings.append(Reading(question, filled, first, truncated, summary, later_windows=later))
        return readings

    def infer(self, inputs: Sequence[Input], reduce: Callable[[list[Input], Tensor], list[Result]]) -> list[Result]:
        """Run the model. `reduce` turns a batch's `log_scores` into one small result for each input."""
        return self.encoder.map(lambda batch: reduce(batch, self.encoder.log_scores(batch)), inputs)

    def likeliest(self, reading: Reading, log_scores: Sequence[float]) -> Answer:
        probabilities = among_options(log_scores)
        return Answer(likeliest(probabilities), probabilities, self.name, reading.truncated, reading.summary)

    def fill(self, questions: Sequence[Question]) -> list[list[Filled]]:
        return self.cloze.fill(questions, with_context=self._policy is not Context.NONE)

    def _skimmed(self, reading: Reading) -> Reading:
        room = max(0, SKIM_TOKENS - self.cloze.length(reading.options))
        if len(reading.context) <= room and not reading.later_windows:
            return reading
        [start], _ = self.cloze.windows(reading.context, room, 1)
        return replace(reading, context=start, truncated=True, later_windows=())

    def _read_through(self, readings: Sequence[Reading]) -> list[Answer]:
        answers = iter(self.answer([window for reading in readings for window in reading.by_window()]))
        return [_pooled(list(islice(answers, 1 + len(reading.later_windows)))) for reading in readings]


def _pooled(windows: Sequence[Answer]) -> Answer:
    if len(windows) == 1:
        return windows[0]
    by_option = zip(*(answer.probabilities for answer in windows), strict=True)
    probabilities = among_options([fmean(map(floored_log, own)) for own in by_option])
    return replace(windows[0], prediction=likeliest(probabilities), probabilities=probabilities)
