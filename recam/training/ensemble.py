"""Train an ensemble: each member answers the rows in an ordinary scoring job, and the driver fits the weights."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from recam.cluster import connection
from recam.cluster.job_context import open_job
from recam.core.digests import digest
from recam.core.errors import UsageError
from recam.core.flags import build
from recam.core.formats import Ensemble, ModelRef, SystemSpec
from recam.core.metrics import Calibration, GapPairs, accuracy_of
from recam.core.options import ModelChoices, ScoreOptions, StorageOptions
from recam.core.records import Answer, Outcome, Question, Rejection, by_row
from recam.core.text_keys import keys_of
from recam.core.wording import counted
from recam.inference.choose import choose_system, for_member
from recam.inputs.question_files import other_columns, write_questions
from recam.outputs import trained
from recam.outputs.predictions import answer_of
from recam.outputs.runs import FinishedRun
from recam.scoring.job import score_as_step
from recam.storage import files
from recam.systems import ENSEMBLE, SYSTEMS
from recam.systems.ensemble import answer_together, learn_blend
from recam.training.config import EnsembleConfig, FineTuneOptions
from recam.training.publish import judged, provenance, publish
from recam.training.rows import TrainingRows, content_digest, read_training_rows
from recam.training.splits import reported_rows, without

_FEW_ROWS = 100

Outcomes = dict[SystemSpec, dict[Question, Outcome]]  # each member's answer to each row, or its rejection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Member:
    """A `_Member` is one system of an ensemble, with the arguments that a scoring job needs to run it."""

    argument: str  # as `recam score --system` takes it
    choices: ModelChoices
    system: SystemSpec


@dataclass(frozen=True)
class TunedMember:
    """A `TunedMember` is a member of an ensemble that an earlier step of the same job has trained."""

    folder: str
    record: dict[str, Any]  # that step's part of system.json
    answers: str  # the folder for the members' answers


def train_ensemble(
    options: EnsembleConfig, read: TrainingRows | None = None, tuned: TunedMember | None = None
) -> dict[str, Any]:
    """Fit an ensemble's weights on rows that no member was trained on, publish it, and return its system.json.

    A caller that has read the training rows already passes them as `read`.
    """
    training, started = options.training, time.monotonic()
    with open_job(training.output, training) as context:
        output = context.output
        known_models = trained.starting_models(output, training.overwrite)
        members = [_member(argument, training.choices, known_models) for argument in options.member]
        models = [model for member in members for model in member.system.models]
        trained.require_free(output, models)
        read = read or read_training_rows(training)
        seen = trained.rows_seen(models)
        rows, unseen_dev = without(read.labelled, seen), without(read.dev, seen)
        _check_rows(rows, len(read.dev) - len(unseen_dev))
        dev = reported_rows(unseen_dev, training.recipe)
        settings = {
            "members": [member.system.fingerprint for member in members],
            **options.settings,
            "precision": training.precision,
            "subtasks": sorted({row.subtask for row in rows}),
            "data": content_digest(rows, dev),
        }
        lease = context.lock()
        if not training.overwrite and (finished := trained.read_if_same_settings(output, settings)):
            return judged(finished, training.min_accuracy, output)
        workspace = files.join(trained.checkpoints(output), digest(settings))
        outcomes = _ask_members(training, members, rows + dev, tuned.answers if tuned else workspace)
        rejections = read.rejections + _first_rejections(rows + dev, outcomes)
        learnt, reported = _answered_by_all(rows, outcomes), _answered_by_all(dev, outcomes)
        ensemble = _learn(options, [member.system for member in members], learnt, outcomes)
        subtasks = {row.subtask for row in learnt}.union(*(member.system.trained_on for member in members))
        system = SystemSpec(
            name=ENSEMBLE, stages=(), summarizer=None, trained_on=tuple(sorted(subtasks)), ensemble=ensemble
        )
        tuned_record = tuned.record if tuned else {}
        seconds = time.monotonic() - started + tuned_record.get("tuning", {}).get("seconds", 0)
        # The weights that `best` has tuned follow from its other settings.
        shaping_settings = tuned_record or settings
        record = {
            "system": system.model_dump(mode="json"),
            **tuned_record,
            **settings,
            **provenance(training, read, shaping_settings, seconds),
            "rows": {
                "train": len(learnt),
                "seen_by_members": len(read.labelled) - len(rows),
                "dev": len(reported),
                "also_in_dev": read.also_in_dev,
                "rejected": len(rejections),
            },
            "results": {"train": _results(ensemble, learnt, outcomes), "dev": _results(ensemble, reported, outcomes)},
        }
        draft = files.join(workspace, "draft")
        trained.copy_members(system, draft)
        trained.write_row_keys(draft, keys_of(learnt))
        if tuned:
            for file in files.walk(files.join(tuned.folder, trained.LOGS)):
                files.copy(file.uri, files.join(draft, trained.LOGS, files.basename(file.uri)))
        context.supervisor.let_finish()
        return publish(training, draft, output, record, rejections, lease.require)


def _member(argument: str, choices: ModelChoices, known: Sequence[ModelRef]) -> _Member:
    """Turn one `--member` argument into the description of an ensemble's member, with its system and model choices.

    The argument is NAME, NAME=MODEL or a trained folder. A folder that holds an ensemble is a `UsageError`.
    """
    name, _, model = argument.partition("=")
    if name in SYSTEMS:
        choices = replace(for_member(name, choices), model=model or None)
        return _Member(name, choices, choose_system(name, choices, known))
    system = choose_system(argument, ModelChoices(), known)
    if system.ensemble:
        raise UsageError(f"{argument} is an ensemble itself. Give the systems that it was made from as --member.")
    return _Member(files.normalize(argument), ModelChoices(), system)


def _check_rows(rows: Sequence[Question], seen_dev_rows: int) -> None:
    """Raise a `UsageError` if an ensemble's members were trained on every row that it could fit its weights on.

    It warns if only a few such rows are left, or if dev rows were left out because a member was trained on them.
    """
    if not rows:
        raise UsageError(
            "The members were trained on every row of --train, so those cannot tell how far to trust them. "
            "Give other rows, or train the members with a --holdout."
        )
    if len(rows) < _FEW_ROWS:
        log.warning(
            "Only %s new to every member, so the weights will be rough.", counted(len(rows), "row is", "rows are")
        )
    if seen_dev_rows:
        log.warning("A member was trained on %s of --dev, which the figures leave out.", counted(seen_dev_rows, "row"))


def _ask_members(
    options: FineTuneOptions, members: Sequence[_Member], rows: list[Question], workspace: str
) -> Outcomes:
    """Run a scoring job over the rows with each member of an ensemble, and return each one's answers and rejections."""
    shard = files.join(workspace, "rows.parquet")
    gaps_by_row = list(by_row(rows))
    if not files.stat(shard):  # written again, it would count as changed
        first_gaps = [replace(gaps[0], kept=None) for gaps in gaps_by_row]
        write_questions(shard, iter(first_gaps), len(first_gaps), other_columns(first_gaps).schema)
    outcomes: Outcomes = {}
    caches = StorageOptions(summary_cache=options.caches.summaries, embedding_cache=options.embedding_cache)
    with connection.connected(options.verbose):
        for number, member in enumerate(members, start=1):
            log.info("Member %d of %d: %s", number, len(members), member.argument)
            results = files.join(workspace, f"member-{number}")
            shared_options = options.execution, caches, member.choices
            score_as_step(
                build(ScoreOptions, *shared_options, inputs=[shard], output=results, system=[member.argument])
            )
            outcomes[member.system] = _stored_outcomes(FinishedRun.open(results), gaps_by_row)
    return outcomes


def _stored_outcomes(run: FinishedRun, gaps_by_row: Sequence[Sequence[Question]]) -> dict[Question, Outcome]:
    """Return the answer or rejection that a scoring run stored for each gap of the rows that it was given."""
    stored: dict[tuple[int, int | None], Outcome] = {}
    for rejection in run.rejections():
        stored[rejection.row, rejection.gap_number] = rejection
    for prediction in run.predictions():
        stored[prediction["row"], prediction["gap_number"]] = answer_of(prediction)
    # The rejection of a whole row has no gap number, and stands for each of the row's gaps.
    return {
        gap: stored.get((row, gap.gap_number)) or stored[row, None]
        for row, gaps in enumerate(gaps_by_row)
        for gap in gaps
    }


def _answered_by_all(rows: Sequence[Question], outcomes: Outcomes) -> list[Question]:
    """Return the rows that every member of an ensemble answered, leaving out those that any rejected."""
    return [row for row in rows if all(isinstance(by_question[row], Answer) for by_question in outcomes.values())]


def _first_rejections(rows: Sequence[Question], outcomes: Outcomes) -> list[Rejection]:
    """Return one rejection for each row that any ensemble member rejected, with the first such member's reason."""
    rejections = []
    for row in rows:
        for by_question in outcomes.values():
            outcome = by_question[row]
            if isinstance(outcome, Rejection):
                rejections.append(row.rejected(outcome.reason))
                break
    return rejections


def _learn(options: EnsembleConfig, members: list[SystemSpec], rows: list[Question], outcomes: Outcomes) -> Ensemble:
    """Fit the weights that combine the members' answers on labelled rows, and return the resulting ensemble.

    It gets two sets of weights: one for the first member alone, and one for all members together.
    """
    if not rows:
        raise UsageError("No training row can be read by every member. Check the rows with `recam score`.")
    answers: list[Any] = [[outcomes[member][row] for row in rows] for member in members]
    return Ensemble(
        members=tuple(members),
        first_alone=learn_blend(rows, answers[:1], options.in_passage, options.rarity, options.temperature),
        together=learn_blend(rows, answers, options.in_passage, options.rarity, options.temperature),
        ask_below=options.ask_below,
    )


def _results(ensemble: Ensemble, rows: list[Question], outcomes: Outcomes) -> dict[str, Any]:
    """Return the accuracy and calibration of each member and of the ensemble, and how many rows needed all members."""

    def stored_answers(member: SystemSpec, questions: Sequence[Question]) -> list[Outcome]:
        return [outcomes[member][question] for question in questions]

    def measure(answers: Sequence[Any]) -> dict[str, Any]:
        calibration, correct = Calibration(), 0
        for row, answer in zip(rows, answers, strict=True):
            is_correct = answer.prediction == row.label
            if is_correct:
                correct += 1
            if answer.prediction is not None:
                calibration.add(answer.confidence, is_correct)
        gaps_by_row = by_row(zip(rows, answers, strict=True), itemgetter(0))
        pairs = GapPairs.total(
            GapPairs.of_row(len(gaps), sum(answer.prediction == gap.label for gap, answer in gaps))
            for gaps in gaps_by_row
        )
        return {
            **accuracy_of(correct, len(rows), pairs.design_effect(correct, len(rows))),
            "calibration_error": calibration.error,
        }

    together: list[Any] = answer_together(ensemble, rows, stored_answers)
    return {
        "members": [measure(stored_answers(member, rows)) for member in ensemble.members],
        "ensemble": measure(together),
        "all_asked": sum(answer.decided_by == ENSEMBLE for answer in together),
    }
