"""This module implements --fast: a row is read by cheaper steps first, and a sample shows where it may stop."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING

from recam.core.agreement import (
    INT8,
    SHORT,
    SHORT_TOKENS,
    Reading,
    Trial,
    fewest_rows,
    learn_thresholds,
    most_learning_rows,
)
from recam.core.digests import key_of
from recam.core.formats import ScoreSettings, StageSpec, SystemSpec, Thresholds
from recam.core.ladder import Step, climb
from recam.core.records import Answer, Outcome, Question, by_row
from recam.inference.subtasks import answer_by_subtask
from recam.systems.probabilities import floored_log

if TYPE_CHECKING:
    from recam.systems.chain import Scorer

log = logging.getLogger(__name__)


def answer_fast(
    settings: ScoreSettings, questions: Sequence[Question], scorer: "Scorer", thresholds: Thresholds
) -> list[Outcome]:
    """Answer questions as --fast does: by cheaper model passes first, and by the full model where those are unsure.

    A cheap pass settles a question if its best option leads the next by at least that pass's threshold. The outcomes
    are in the questions' order. Without thresholds, all are the exact pass's.
    """

    def step(name: str) -> Step[Question, Outcome]:
        unsure_rows: set[tuple[str, int]] = set()

        def answer(asked: Sequence[Question]) -> list[Outcome]:
            outcomes = _answer_by(name, settings, scorer, asked)
            for question, outcome in zip(asked, outcomes, strict=True):
                if question.gaps and margin(outcome) < thresholds[name]:
                    unsure_rows.add((question.source, question.row))
            return outcomes

        def is_sure(question: Question, outcome: Outcome) -> bool:
            # The next step reads a row's other gaps anyway, since they share its passes.
            return margin(outcome) >= thresholds[name] and (question.source, question.row) not in unsure_rows

        return Step(answer, is_sure)

    steps = [step(name) for name in _step_names(settings, scorer) if name in thresholds] if thresholds else []
    return climb(questions, *steps, Step(partial(answer_by_subtask, settings, ask=scorer.answer)))


def try_all_steps(settings: ScoreSettings, questions: Sequence[Question], scorer: "Scorer") -> list[Trial]:
    """Answer each row by every cheap pass of --fast and by the full model, and return a comparison for each row.

    A row that the full model rejects gives no comparison. A row with many gaps gives one, with the agreement of a
    random gap, since a sample's comparisons must be independent.
    """
    by_step = {name: _answer_by(name, settings, scorer, questions) for name in _step_names(settings, scorer)}
    exact, trials = answer_by_subtask(settings, questions, scorer.answer), []
    for places in by_row(range(len(questions)), questions.__getitem__):
        answers = {place: answer for place in places if isinstance(answer := exact[place], Answer)}
        if answers:
            judged = list(answers)[key_of(questions[places[0]].text) % len(answers)]
            readings = {
                name: _reading([outcomes[place] for place in places], outcomes[judged], answers[judged])
                for name, outcomes in by_step.items()
            }
            trials.append(Trial(readings, sum(answer.work for answer in answers.values())))
    return trials


def thresholds_from(
    sample: Sequence[Question], agreement: float, try_steps: Callable[[Sequence[Question]], list[Trial]]
) -> Thresholds:
    """Learn from sample rows how sure each cheap pass of --fast must be to keep `agreement` with exact scoring.

    It returns a threshold for each pass that is worth using. If none is, or the sample is too small, it warns and
    returns no thresholds.
    """

    def texts(gaps: Sequence[Question]) -> tuple[str, str, tuple[str, ...]]:
        return gaps[0].passage, gaps[0].text, gaps[0].options

    rows, fewest, most = list(by_row(sample)), fewest_rows(agreement), most_learning_rows(agreement)
    chosen = Random(0).sample(sorted(rows, key=texts), min(len(rows), most))  # the same in any order
    # Repeats stay, since they weigh as much in the rows to come. But a few rows many times over are no sample.
    trials = try_steps([gap for gaps in chosen for gap in gaps]) if len(set(map(texts, rows))) >= fewest else []
    if len(trials) < fewest:
        needed = f"an agreement of {100 * agreement:g}% takes a sample of {fewest:,} different usable rows or more"
        log.warning("Every row is read exactly, since %s.", needed)
        return {}
    thresholds = learn_thresholds(trials, agreement)
    if not thresholds:
        log.warning("Every row is read exactly, since on the sample no cheaper step kept the agreement and saved work.")
    log.info("The thresholds from %d sample rows: %s", len(trials), thresholds)
    return thresholds


def margin(outcome: Outcome) -> float:
    """Return by how much an answer's log-probability leads the next option's, or minus infinity without an answer."""
    if not isinstance(outcome, Answer) or outcome.prediction is None:
        return -math.inf
    others = outcome.probabilities[: outcome.prediction] + outcome.probabilities[outcome.prediction + 1 :]
    return floored_log(outcome.confidence) - floored_log(max(others))


def shortened(system: SystemSpec) -> SystemSpec:
    """Return a cheaper copy of a system, which reads only the start of a passage. An ensemble keeps only one member."""

    def of_stage(stage: StageSpec) -> StageSpec:
        context = "none" if stage.context == "none" else "passage"
        limit = min(stage.max_tokens or SHORT_TOKENS, SHORT_TOKENS)
        return stage.model_copy(update={"context": context, "max_tokens": limit, "reread_below": None})

    first = system.chains[0]
    stages = tuple(map(of_stage, first.stages))
    return system.with_chains([first.model_copy(update={"stages": stages, "summarizer": None})])


def _step_names(settings: ScoreSettings, scorer: "Scorer") -> tuple[str, ...]:
    return (SHORT, INT8) if all(map(scorer.has_int8, settings.systems.values())) else (SHORT,)


def _answer_by(step: str, settings: ScoreSettings, scorer: "Scorer", questions: Sequence[Question]) -> list[Outcome]:
    """Answer the questions by one cheap pass of --fast, which computes in int8 where it can and may cut the passages.

    The name of the pass, `step`, is added to each answer's `decided_by`.
    """

    def ask_cheaply(system: SystemSpec, asked: Sequence[Question]) -> list[Outcome]:
        return scorer.answer(shortened(system) if step == SHORT else system, asked, int8=True)

    def named(outcome: Outcome) -> Outcome:
        if isinstance(outcome, Answer) and outcome.decided_by:
            return replace(outcome, decided_by=f"{outcome.decided_by}:{step}")
        return outcome

    return list(map(named, answer_by_subtask(settings, questions, ask_cheaply)))


def _reading(of_row: Sequence[Outcome], judged: Outcome, exact: Answer) -> Reading:
    """Return how one cheap pass of --fast did on a row: how sure it was, whether it agreed, and what it cost.

    Its sureness is the smallest lead of the best option over the next among the row's gaps. It agrees if its answer to
    the one `judged` gap equals the `exact` answer.
    """
    agrees = isinstance(judged, Answer) and judged.prediction == exact.prediction
    return Reading(
        min(map(margin, of_row)), agrees, sum(outcome.work for outcome in of_row if isinstance(outcome, Answer))
    )
