"""Do the CPU's part of a stage: turn questions into a model's inputs, and its outputs into answers."""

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
    """An `EncodedQuestion` is a question with its options and context, as one stage has tokenized them."""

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
        """Return a copy of this tokenized question for each window of its passage, starting with this one itself."""
        return [self, *(replace(self, context=window, vectors=None, later_windows=()) for window in self.later_windows)]

    def with_gap(self, token: int) -> FilledQuestion:
        """Return the question's tokens with a single `token` in the gap. The options' order makes no difference."""
        return min(self.options, key=lambda option: (option.before, option.after)).with_gap([token])


class RowMetrics(NamedTuple):
    """A `RowMetrics` says how well a stage did on one labelled question."""

    accuracy: float
    loss: float  # NaN where the scores are not finite
    abstained: bool = False


class Processor(ABC):
    """A `Processor` turns questions into one stage's model inputs, and the outputs into answers. It holds no model.

    A subclass gives `inputs`, `answer` and `examples`. Several threads may use one processor at once.
    """

    task: ClassVar[Task]
    question_first: ClassVar[bool] = False
    reads_continuations: ClassVar[bool] = False  # the question is what the model writes, and not in its input

    def __init__(
        self, spec: StageSpec, tokenizer: PlainTokenizer, position_limit: int, config: Any, recipe: Recipe | None
    ) -> None:
        """Set up the object that turns questions into a model's inputs and its outputs into answers.

        It takes the model's tokenizer and limits. A training `recipe` is given only if the stage is trained.
        """
        self.spec, self.tokenizer, self.config, self.recipe = spec, tokenizer, config, recipe
        self._position_limit = position_limit
        self.cloze = Cloze(tokenizer, position_limit, spec.max_tokens, self.question_first)
        self._most_windows = MAX_WINDOWS if spec.context == "windows" else 1

    @property
    def top_classes(self) -> int:
        """Return how many of the model's likeliest tokens are needed at each output position to make an answer.

        By default none are.
        """
        return 0

    @abstractmethod
    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        """Return the model's input sequences for a tokenized question with one window of its passage or summary.

        Their number must not depend on the context.
        """

    @abstractmethod
    def answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        """Turn the model's output for each of a question's `inputs` into an answer."""

    @abstractmethod
    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Any]:
        """Return the training examples that one epoch takes from a labelled question.

        Every question must give the same number, and any chance must come from `random`.
        """

    def right_example(self, encoding: EncodedQuestion) -> Any:
        """Return the training example whose loss is that of the question's right option."""
        return self.examples(encoding, Random(0))[0]

    @timed("tokenizing")
    def fill(self, questions: Sequence[Question]) -> list[list[FilledQuestion]]:
        """Tokenize each question once with each of its options in the gap."""
        return self.cloze.fill(questions, with_context=self.spec.context != "none")

    def refusal(self, options: Sequence[FilledQuestion]) -> str | None:
        """Return why the model cannot read a question, such as its length or an unknown token, or None if it can.

        `options` holds the question's tokens with each option in its gap, as `fill` returns them.
        """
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
        """Tokenize each question's passage, and return encoded questions that hold it and the tokenized options.

        The passage is left empty if --context does not let the model read it. `with_summaries` puts in any summaries
        afterwards.
        """
        passages = [question.passage if reads_passage(self.spec.context) else "" for question in questions]
        return list(map(self._encoding, questions, options, self.cloze.context_ids(passages, self._most_windows)))

    def texts_to_summarize(self, encoding: EncodedQuestion) -> list[str]:
        return texts_to_summarize(self.spec.context, encoding.question.passage, fits=not encoding.truncated)

    def with_summaries(
        self, encodings: Sequence[EncodedQuestion], summaries: Sequence[Sequence[Summary]]
    ) -> list[EncodedQuestion]:
        """Return the tokenized questions with their passages' summaries as the context that the model reads.

        A question that has no summary stays as it is. `summaries` holds those of each question's `texts_to_summarize`.
        """
        texts = [" ".join(part.text for part in parts).strip() for parts in summaries]
        summarized = []
        for encoding, parts, text, ids in zip(encodings, summaries, texts, self.cloze.context_ids(texts), strict=True):
            if parts:
                is_cut = any(part.truncated for part in parts)
                encoding = self._encoding(encoding.question, encoding.options, ids, text, is_cut)
            summarized.append(encoding)
        return summarized

    def skimmed(self, encoding: EncodedQuestion) -> EncodedQuestion:
        """Return a copy of a tokenized question with its context cut to fit SKIM_TOKENS, for a cheap first reading.

        If that cuts nothing, it returns `encoding` itself.
        """
        room = max(0, SKIM_TOKENS - self.cloze.length(encoding.options))
        if len(encoding.context) <= room and not encoding.later_windows:
            return encoding
        [start], _ = self.cloze.windows(encoding.context, room, 1)
        return replace(encoding, context=start, truncated=True, later_windows=())

    def encode(self, encoding: EncodedQuestion) -> list[Input]:
        """Return the model's inputs for every window of a question's context."""
        return [sequence for window in encoding.by_window() for sequence in self.inputs(window)]

    def decode(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        """Turn the model's outputs for all windows of a question's context into one answer.

        Any lower-case spellings that were added are folded back onto the options as the user wrote them.
        """
        answer = self._pooled_answer(encoding, outputs)
        return among_written(answer, encoding.question, STAGES[self.spec.name].takes_likeliest)

    def _pooled_answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        """Answer from each window of the context, and pool the windows' probabilities by their geometric mean."""
        if not encoding.later_windows:
            return self.answer(encoding, outputs)
        per_window = len(outputs) // (1 + len(encoding.later_windows))
        starts = range(0, len(outputs), per_window)
        windows = [self.answer(encoding, outputs[start : start + per_window]) for start in starts]
        by_option = zip(*(answer.probabilities for answer in windows), strict=True)
        probabilities = among_options([fmean(map(floored_log, by_window)) for by_window in by_option])
        return replace(windows[0], prediction=likeliest(probabilities), probabilities=probabilities)

    def encode_labelled(self, encoding: EncodedQuestion) -> list[Input]:
        """Return the model inputs that are needed to measure the accuracy and loss on a labelled question."""
        return self.encode(encoding)

    def row_metrics(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> RowMetrics:
        """Return whether a labelled question is answered rightly, its loss, and whether the stage abstained."""
        answer = self.decode(encoding, outputs)
        loss = -floored_log(answer.probabilities[encoding.label])
        return RowMetrics(answer.prediction == encoding.label, loss, answer.prediction is None)

    def likeliest(self, encoding: EncodedQuestion, log_scores: Sequence[float]) -> Answer:
        """Return an answer that chooses the option with the highest log-score.

        Its probabilities are the softmax of the scores.
        """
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
        """Split a context's tokens into the windows that fit beside the question, and return the encoded question."""
        (first, *later), is_whole = self.cloze.windows(ids, self.cloze.room(options), self._most_windows)
        return EncodedQuestion(question, options, first, cut or not is_whole, summary, later_windows=later)
