"""The CPU's part of a stage: from questions to a model's inputs, and from its outputs to answers. It holds no model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import numpy as np

from recam.core.formats import Recipe, StageSpec
from recam.core.records import Answer, Question, Summary
from recam.core.timings import timed
from recam.models.inputs import Input, Output, Task
from recam.models.summarize.contexts import reads_passage, texts_to_summarize
from recam.models.tokenize.cloze import Cloze
from recam.models.tokenize.filled import FilledQuestion
from recam.models.tokenize.tokens import PlainTokenizer
from recam.systems import STAGES
from recam.systems.capitals import among_written
from recam.systems.probabilities import among_options, floored_log, likeliest

SKIM_TOKENS = 128
MAX_WINDOWS = 64


@dataclass(frozen=True, eq=False)
class EncodedQuestion:
    """A question as one stage sees it."""

    question: Question
    options: list[FilledQuestion]
    context: np.ndarray  # cut to fit
    truncated: bool
    summary: str | None = None
    vectors: Any = None  # a tensor, from `Pipeline.prepare`
    later_windows: Sequence[np.ndarray] = ()  # the rest of the context

    @property
    def label(self) -> int:
        assert self.question.label is not None
        return self.question.label

    def by_window(self) -> list["EncodedQuestion"]:
        return [self, *(replace(self, context=one, vectors=None, later_windows=()) for one in self.later_windows)]

    def with_gap(self, token: int) -> FilledQuestion:
        """The question with one token in its gap, whatever the options' order."""
        return min(self.options, key=lambda option: (option.before, option.after)).with_gap([token])


class RowMetrics(NamedTuple):
    accuracy: float
    loss: float  # NaN where the scores are not finite
    abstained: bool = False


class Processor(ABC):
    """A subclass gives `inputs`, `answer` and `examples`. Several threads may use one at once."""

    task: ClassVar[Task]
    question_first: ClassVar[bool] = False
    reads_continuations: ClassVar[bool] = False  # the question is what the model writes, and not in its input

    def __init__(
        self, spec: StageSpec, tokenizer: PlainTokenizer, position_limit: int, config: Any, recipe: Recipe | None
    ) -> None:
        """With a `recipe`, the stage is being trained."""
        self.spec, self.tokenizer, self.config, self.recipe = spec, tokenizer, config, recipe
        self._position_limit = position_limit
        self.cloze = Cloze(tokenizer, position_limit, spec.max_tokens, self.question_first)
        self._most_windows = MAX_WINDOWS if spec.context == "windows" else 1

    @property
    def top_classes(self) -> int:
        """How many of the likeliest it needs at each wanted position."""
        return 0

    @abstractmethod
    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        """For one window of the context. Their number does not depend on the context."""

    @abstractmethod
    def answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        """From the model's output for each of `inputs`."""

    @abstractmethod
    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Any]:
        """What one epoch learns from a labelled question: the same number for each, and no chance but `random`."""

    def right_example(self, encoding: EncodedQuestion) -> Any:
        """The one whose loss is that of the right option."""
        return self.examples(encoding, Random(0))[0]

    @timed("tokenizing")
    def fill(self, questions: Sequence[Question]) -> list[list[FilledQuestion]]:
        return self.cloze.fill(questions, with_context=self.spec.context != "none")

    def refusal(self, options: Sequence[FilledQuestion]) -> str | None:
        """Why this model cannot read a question with this `fill`, if it cannot."""
        if not options:
            return f"the question is far longer than the {self._position_limit} tokens that the model takes"
        length = self.cloze.length(options)
        if length > self._position_limit:
            return f"the question has {length} tokens, and the model takes {self._position_limit}"
        if not all(option.gap for option in options):
            return "an option holds nothing that the model can read"
        for index, option in enumerate(options):
            if self.tokenizer.unknown_id in option.gap:
                return f"option {index} holds something that is not in the model's vocabulary"
        return None

    def read(self, questions: Sequence[Question], options: Sequence[list[FilledQuestion]]) -> list[EncodedQuestion]:
        """With the passage or nothing as context, until `with_summaries`."""
        passages = [question.passage if reads_passage(self.spec.context) else "" for question in questions]
        return list(map(self._encoding, questions, options, self.cloze.context_ids(passages, self._most_windows)))

    def texts_to_summarize(self, encoding: EncodedQuestion) -> list[str]:
        return texts_to_summarize(self.spec.context, encoding.question.passage, fits=not encoding.truncated)

    def with_summaries(
        self, encodings: Sequence[EncodedQuestion], summaries: Sequence[Sequence[Summary]]
    ) -> list[EncodedQuestion]:
        """`summaries` has those of each question's `texts_to_summarize`."""
        texts = [" ".join(summary.text for summary in own).strip() for own in summaries]
        return [
            self._encoding(one.question, one.options, ids, text, any(part.truncated for part in own)) if own else one
            for one, own, text, ids in zip(encodings, summaries, texts, self.cloze.context_ids(texts), strict=True)
        ]

    def skimmed(self, encoding: EncodedQuestion) -> EncodedQuestion:
        """With the start of its context alone. It is `encoding` itself if that has no more."""
        room = max(0, SKIM_TOKENS - self.cloze.length(encoding.options))
        if len(encoding.context) <= room and not encoding.later_windows:
            return encoding
        [start], _ = self.cloze.windows(encoding.context, room, 1)
        return replace(encoding, context=start, truncated=True, later_windows=())

    def encode(self, encoding: EncodedQuestion) -> list[Input]:
        return [one for window in encoding.by_window() for one in self.inputs(window)]

    def decode(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        answer = self._of_all_windows(encoding, outputs)
        return among_written(answer, encoding.question, STAGES[self.spec.name].takes_likeliest)

    def _of_all_windows(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        """Several windows' probabilities are pooled by their geometric mean."""
        if not encoding.later_windows:
            return self.answer(encoding, outputs)
        each = len(outputs) // (1 + len(encoding.later_windows))
        windows = [self.answer(encoding, outputs[start : start + each]) for start in range(0, len(outputs), each)]
        by_option = zip(*(answer.probabilities for answer in windows), strict=True)
        probabilities = among_options([fmean(map(floored_log, own)) for own in by_option])
        return replace(windows[0], prediction=likeliest(probabilities), probabilities=probabilities)

    def encode_labelled(self, encoding: EncodedQuestion) -> list[Input]:
        """For `row_metrics`."""
        return self.encode(encoding)

    def row_metrics(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> RowMetrics:
        answer = self.decode(encoding, outputs)
        loss = -floored_log(answer.probabilities[encoding.label])
        return RowMetrics(answer.prediction == encoding.label, loss, answer.prediction is None)

    def likeliest(self, encoding: EncodedQuestion, log_scores: Sequence[float]) -> Answer:
        probabilities = among_options(log_scores)
        return Answer(likeliest(probabilities), probabilities, self.spec.name, encoding.truncated, encoding.summary)

    def _encoding(
        self,
        question: Question,
        options: list[FilledQuestion],
        ids: np.ndarray,
        summary: str | None = None,
        cut: bool = False,
    ) -> EncodedQuestion:
        (first, *later), is_whole = self.cloze.windows(ids, self.cloze.room(options), self._most_windows)
        return EncodedQuestion(question, options, first, cut or not is_whole, summary, later_windows=later)
