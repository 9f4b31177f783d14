"""This module answers rows that are in memory, without importing Ray."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from recam.core.formats import RowFormat, ScoreSettings, Thresholds
from recam.core.options import LoadOptions
from recam.core.records import Answer, Question, Rejection
from recam.inference.choose import choose_settings
from recam.inference.fast import answer_fast, thresholds_from, try_all_steps
from recam.inputs.columns import Columns
from recam.inputs.questions import all_usable, from_dicts
from recam.models.pretrained import set_transformers_verbosity
from recam.models.runtime import Runtime, wants_gpu
from recam.storage import weights
from recam.systems.chain import Scorer


class RowPredictor:
    """A `RowPredictor` holds loaded systems, and answers rows with them in this process."""

    def __init__(
        self, settings: ScoreSettings, scorer: Scorer, form: RowFormat, thresholds: Thresholds | None = None
    ) -> None:
        self._settings, self._scorer, self.columns = settings, scorer, Columns(form)
        self.thresholds = thresholds or {}

    def read(self, rows: Iterable[Mapping[str, Any]]) -> list[Question | Rejection]:
        return from_dicts(rows, self._settings.subtask, self.columns)

    def answer(self, rows: Sequence[Question | Rejection]) -> list[Answer | Rejection]:
        """Return an answer or a rejection for each row, in order. A row that is a rejection already stays one."""
        questions = [row for row in rows if isinstance(row, Question)]
        outcomes = iter(answer_fast(self._settings, questions, self._scorer, self.thresholds))
        return [row if isinstance(row, Rejection) else next(outcomes) for row in rows]

    def answer_all(self, rows: Sequence[Question | Rejection]) -> list[tuple[Question, Answer]]:
        """Return each question with its answer, or raise UsageError for the first row that cannot be used.

        A fault that shows in a row's fields is raised before any model runs.
        """
        questions = all_usable(rows)
        return list(zip(questions, all_usable(self.answer(questions)), strict=True))


def in_this_process(options: LoadOptions, sample: Sequence[Question] = ()) -> RowPredictor:
    """Load the chosen systems in this process, without Ray, and return an object that answers rows with them.

    With --fast, the confidence thresholds of the cheap passes are first learnt on `sample`.
    """
    settings = choose_settings(options)
    set_transformers_verbosity(options.verbose)
    runtime = Runtime.choose(wants_gpu(options.device), options.precision, options.tuned_gpu)
    scorer = Scorer(weights.opened, runtime.for_fast() if settings.agreement else runtime)
    for system in settings.systems.values():  # so that wrong weights show now, and the first answer is not slow
        first = system.chains[0]
        scorer.stage(first.stages[0], first.summarizer)
    thresholds = None
    if settings.agreement:
        thresholds = thresholds_from(sample, settings.agreement, partial(try_all_steps, settings, scorer=scorer))
    return RowPredictor(settings, scorer, options.row_format, thresholds)
