"""--fast: reading a row by the cheaper steps first, and trying every step on sample rows to learn where to stop."""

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
    """Return one outcome for each question, in order. Without thresholds, all are the exact pass's."""

    def step(name: str) -> Step[Question, Outcome]:
        unsure_rows: set[tuple[str, int]] = set()

        def answer(asked: Sequence[Question]) -> list[Outcome]:
            outcomes = _answer_by(name, settings, scorer, asked)
            pairs = zip(asked, outcomes, strict=True)
            unsure_rows.update(
                (one.source, one.row) for one, its in pairs if one.gaps and margin(its) < thresholds[name]
            )
            return outcomes

        def is_sure(question: Question, outcome: Outcome) -> bool:
            # The next step reads a row's other gaps anyway, since they share its passes.
            return margin(outcome) >= thresholds[name] and (question.source, question.row) not in unsure_rows

        return Step(answer, is_sure)

    steps = [step(name) for name in _step_names(settings, scorer) if name in thresholds] if thresholds else []
    return climb(questions, *steps, Step(partial(answer_by_subtask, settings, ask=scorer.answer)))


def try_all_steps(settings: ScoreSettings, questions: Sequence[Question], scorer: "Scorer") -> list[Trial]:
    """Read each row by every step and exactly. One that the exact pass rejects gives no trial.

    A row with many gaps gives one trial, of a random gap's agreement, since a sample's trials must be independent.
    """
    by_step = {name: _answer_by(name, settings, scorer, questions) for name in _step_names(settings, scorer)}
    exact, trials = answer_by_subtask(settings, questions, scorer.answer), []
    for places in by_row(range(len(questions)), questions.__getitem__):
        if answers := {place: answer for place in places if isinstance(answer := exact[place], Answer)}:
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
    """Learn thresholds from a caller's sample, and say so if rows will be read exactly."""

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
    if not (thresholds := learn_thresholds(trials, agreement)):
        log.warning("Every row is read exactly, since on the sample no cheaper step kept the agreement and saved work.")
    log.info("The thresholds from %d sample rows: %s", len(trials), thresholds)
    return thresholds


def margin(outcome: Outcome) -> float:
    """Return the chosen option's log-probability less the likeliest other's. Without a choice it is minus infinity."""
    if not isinstance(outcome, Answer) or outcome.prediction is None:
        return -math.inf
    others = outcome.probabilities[: outcome.prediction] + outcome.probabilities[outcome.prediction + 1 :]
    return floored_log(outcome.confidence) - floored_log(max(others))


def shortened(system: SystemSpec) -> SystemSpec:
    """Return the system as it reads only the start of a passage. Of an ensemble, only the first member reads."""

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
    def ask_cheaply(system: SystemSpec, share: Sequence[Question]) -> list[Outcome]:
        return scorer.answer(shortened(system) if step == SHORT else system, share, int8=True)

    def named(outcome: Outcome) -> Outcome:
        if isinstance(outcome, Answer) and outcome.decided_by:
            return replace(outcome, decided_by=f"{outcome.decided_by}:{step}")
        return outcome

    return list(map(named, answer_by_subtask(settings, questions, ask_cheaply)))


def _reading(of_row: Sequence[Outcome], judged: Outcome, exact: Answer) -> Reading:
    agrees = isinstance(judged, Answer) and judged.prediction == exact.prediction
    return Reading(min(map(margin, of_row)), agrees, sum(one.work for one in of_row if isinstance(one, Answer)))
