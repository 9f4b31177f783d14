"""What every stage of a system does, in scoring and in training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from recam.nn.batching import map_batched
from recam.nn.cloze import Cloze, Filled
from recam.nn.encoder import Encoder
from recam.nn.optimizer import Example
from recam.nn.runtime import Runtime
from recam.nn.tokens import Input
from recam.records import Answer, Question
from recam.settings import Context, Recipe, StageSpec
from recam.summarize.policies import Summarize, choose_contexts

Result = TypeVar("Result")

SKIM_TOKENS = 128


@dataclass(frozen=True)
class Reading:
    """A question as one stage sees it."""

    question: Question
    options: list[Filled]
    context: list[int]  # cut to fit
    truncated: bool
    summary: str | None


class Stage(ABC):
    """One model and the way it reads. A subclass gives `answer` and `examples`."""

    name: ClassVar[str]
    encoder_class: ClassVar[type[Encoder]]
    batch_size: ClassVar[int]
    question_first: ClassVar[bool] = False

    def __init__(
        self,
        spec: StageSpec,
        folder: Path,
        runtime: Runtime,
        summarize: Summarize,
        recipe: Recipe | None = None,
    ) -> None:
        self.encoder = self.encoder_class(folder, runtime, recipe)
        limit = self.encoder.position_limit
        self.cloze = Cloze(self.encoder.tokenizer, min(spec.max_tokens or limit, limit), self.question_first)
        self._policy, self._reread_below = spec.context, spec.reread_below
        self._summarize = summarize

    @abstractmethod
    def answer(self, readings: Sequence[Reading]) -> list[Answer]:
        """One answer for each reading, in order, and whatever else is in `readings`."""

    @abstractmethod
    def examples(self, reading: Reading, random: Random) -> list[Example]:
        """What one epoch learns from a labelled reading: the same number for each, and no chance but `random`."""

    def decide(self, readings: Sequence[Reading]) -> list[Answer]:
        """`answer`, from the start of each context alone where the settings allow that and the model is sure."""
        if self._reread_below is None:
            return self.answer(readings)
        skimmed = list(map(self._skimmed, readings))
        answers = self.answer(skimmed)
        unsure = [
            index
            for index, answer in enumerate(answers)
            if skimmed[index] is not readings[index] and not answer.confidence >= self._reread_below
        ]
        for index, answer in zip(unsure, self.answer([readings[index] for index in unsure]), strict=True):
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
        return [
            Reading(
                question,
                filled,
                self.cloze.cut(tokens[context.text], room),
                truncated=context.truncated or len(tokens[context.text]) > room,
                summary=context.text if context.is_summary else None,
            )
            for question, filled, room, context in zip(questions, options, rooms, contexts, strict=True)
        ]

    def infer(self, inputs: Sequence[Input], reduce: Callable[[list[Input], Tensor], list[Result]]) -> list[Result]:
        """Run the model. `reduce` turns a batch's log-probabilities into one small result for each input."""

        @torch.no_grad()
        def run(batch: list[Input]) -> list[Result]:
            return reduce(batch, self.encoder.logits(batch).log_softmax(-1))

        lengths = [len(one.ids) for one in inputs]
        # The padded pass hooks the model, so two cannot run at once.
        side_by_side = self.encoder.runtime.on_cpu and self.encoder.packed is not None
        with self.encoder.runtime.turn:
            return map_batched(run, inputs, lengths, self.encoder.token_budget, side_by_side)

    def fill(self, questions: Sequence[Question]) -> list[list[Filled]]:
        return self.cloze.fill(questions, with_context=self._policy is not Context.NONE)

    def _skimmed(self, reading: Reading) -> Reading:
        room = max(0, SKIM_TOKENS - self.cloze.length(reading.options))
        if len(reading.context) <= room:
            return reading
        return replace(reading, context=self.cloze.cut(reading.context, room), truncated=True)


def among_options(log_scores: Sequence[float]) -> tuple[float, ...]:
    """A softmax, which is all NaN if a score is NaN or none is finite."""
    highest = max(log_scores)
    weights = [math.exp(score - highest) for score in log_scores]
    total = sum(weights)
    return tuple(weight / total for weight in weights)


def likeliest(probabilities: Sequence[float]) -> int:
    return probabilities.index(max(probabilities))
