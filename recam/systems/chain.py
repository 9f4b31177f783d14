"""Running a system: each stage loads, summarizes and scores only for the rows that reach it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from recam.nn.runtime import Runtime
from recam.records import Answer, Question, Rejection
from recam.settings import ModelRef, Recipe, StageSpec, SystemSpec
from recam.summarize.summarizer import Summarizer
from recam.systems import STAGES
from recam.systems.stage import Stage


class Scorer:
    """One worker's models. Each is loaded when first needed, and shared between the systems that use it."""

    def __init__(self, fetch: Callable[[ModelRef], Path], runtime: Runtime) -> None:
        self.runtime = runtime
        self._fetch = fetch
        self._stage = cache(self.load_stage)
        self._summarizer = cache(lambda model: Summarizer(partial(fetch, model), runtime))

    def load_stage(self, spec: StageSpec, summarizer: ModelRef | None, recipe: Recipe | None = None) -> Stage:
        return STAGES[spec.name](spec, self._fetch(spec.model), self.runtime, self._summarizer(summarizer), recipe)

    def answer(self, system: SystemSpec, questions: Sequence[Question]) -> list[Answer | Rejection]:
        """One outcome for each question, in order."""
        outcomes: dict[int, Answer | Rejection] = {}
        undecided = dict(enumerate(questions))
        for spec in system.stages:
            if not undecided:
                break
            stage = self._stage(spec, system.summarizer)
            for index, question in list(undecided.items()):
                if reason := stage.refusal(question):
                    outcomes[index] = undecided.pop(index).rejected(reason)
            answers = stage.answer(stage.read(list(undecided.values())))
            for index, answer in zip(list(undecided), answers, strict=True):
                earlier = outcomes.get(index)
                outcomes[index] = _after(earlier, answer) if isinstance(earlier, Answer) else answer
                if answer.prediction is not None:
                    del undecided[index]
        return [outcomes[index] for index in range(len(questions))]


def _after(earlier: Answer, answer: Answer) -> Answer:
    """The later stage's answer, with what the earlier one found out."""
    return replace(
        answer,
        truncated=answer.truncated or earlier.truncated,
        summary=earlier.summary if answer.summary is None else answer.summary,
        top_words=answer.top_words or earlier.top_words,
    )
