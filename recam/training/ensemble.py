"""Training an ensemble: each member answers the rows in an ordinary scoring job, and the weights follow from that."""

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

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Member:
    argument: str  # as `recam score --system` takes it
    choices: ModelChoices
    system: SystemSpec


@dataclass(frozen=True)
class TunedMember:
    """One that an earlier step of the same job has trained."""

    folder: str
    record: dict[str, Any]  # that step's part of system.json
    answers: str  # the folder for the members' answers


def train_ensemble(
    options: EnsembleConfig, read: TrainingRows | None = None, tuned: TunedMember | None = None
) -> dict[str, Any]:
    """Returns the content of system.json. A job that this is a step of has `read` the rows already."""
    training, started = options.training, time.monotonic()
    with open_job(training.output, training) as context:
        output = context.output
        known = trained.starting_models(output, training.overwrite)
        members = [_member(argument, training.choices, known) for argument in options.member]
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
        if not training.overwrite and (finished := trained.if_trained_so(output, settings)):
            return judged(finished, training.min_accuracy, output)
        workspace = files.join(trained.checkpoints(output), digest(settings))
        outcomes = _ask_members(training, members, rows + dev, tuned.answers if tuned else workspace)
        rejections = read.rejections + _first_rejections(rows + dev, outcomes)
        learnt, reported = (
            [row for row in part if all(isinstance(own[row], Answer) for own in outcomes.values())]
            for part in (rows, dev)
        )
        ensemble = _learn(options, [member.system for member in members], learnt, outcomes)
        subtasks = {row.subtask for row in learnt}.union(*(member.system.trained_on for member in members))
        system = SystemSpec(
            name=ENSEMBLE, stages=(), summarizer=None, trained_on=tuple(sorted(subtasks)), ensemble=ensemble
        )
        earlier = tuned.record if tuned else {}
        seconds = time.monotonic() - started + earlier.get("tuning", {}).get("seconds", 0)
        # The weights that `best` has tuned follow from its other settings.
        shaping = earlier or settings
        record = {
            "system": system.model_dump(mode="json"),
            **earlier,
            **settings,
            **provenance(training, read, shaping, seconds),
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
        for file in files.walk(files.join(tuned.folder, trained.LOGS)) if tuned else ():
            files.copy(file.uri, files.join(draft, trained.LOGS, files.basename(file.uri)))
        context.supervisor.let_finish()
        return publish(training, draft, output, record, rejections, lease.require)


Outcomes = dict[SystemSpec, dict[Question, Outcome]]


def _member(argument: str, choices: ModelChoices, known: Sequence[ModelRef]) -> _Member:
    name, _, model = argument.partition("=")
    if name in SYSTEMS:
        choices = replace(for_member(name, choices), model=model or None)
        return _Member(name, choices, choose_system(name, choices, known))
    system = choose_system(argument, ModelChoices(), known)
    if system.ensemble:
        raise UsageError(f"{argument} is an ensemble itself. Give the systems that it was made from as --member.")
    return _Member(files.normalize(argument), ModelChoices(), system)


def _check_rows(rows: Sequence[Question], seen_dev_rows: int) -> None:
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
    shard = files.join(workspace, "rows.parquet")
    written = list(by_row(rows))
    if not files.stat(shard):  # written again, it would count as changed
        firsts = [replace(gaps[0], kept=None) for gaps in written]
        write_questions(shard, iter(firsts), len(firsts), other_columns(firsts).schema)
    outcomes: Outcomes = {}
    caches = StorageOptions(summary_cache=options.caches.summaries, embedding_cache=options.embedding_cache)
    with connection.connected(options.verbose):
        for number, member in enumerate(members, start=1):
            log.info("Member %d of %d: %s", number, len(members), member.argument)
            results = files.join(workspace, f"member-{number}")
            given = options.execution, caches, member.choices
            score_as_step(build(ScoreOptions, *given, inputs=[shard], output=results, system=[member.argument]))
            scored = FinishedRun.open(results)
            found: dict[tuple[int, int | None], Outcome] = {
                (one.row, one.gap_number): one for one in scored.rejections()
            }
            found |= {(one["row"], one["gap_number"]): answer_of(one) for one in scored.predictions()}
            outcomes[member.system] = {
                gap: found.get((row, gap.gap_number)) or found[row, None]
                for row, gaps in enumerate(written)
                for gap in gaps
            }
    return outcomes


def _first_rejections(rows: Sequence[Question], outcomes: Outcomes) -> list[Rejection]:
    by_row = ([own[row] for own in outcomes.values()] for row in rows)
    reasons = ([outcome.reason for outcome in own if isinstance(outcome, Rejection)] for own in by_row)
    return [row.rejected(own[0]) for row, own in zip(rows, reasons, strict=True) if own]


def _learn(options: EnsembleConfig, members: list[SystemSpec], rows: list[Question], outcomes: Outcomes) -> Ensemble:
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
    def recall(member: SystemSpec, questions: Sequence[Question]) -> list[Outcome]:
        return [outcomes[member][question] for question in questions]

    def measure(answers: Sequence[Any]) -> dict[str, Any]:
        calibration, correct = Calibration(), 0
        for row, answer in zip(rows, answers, strict=True):
            correct += answer.prediction == row.label
            if answer.prediction is not None:
                calibration.add(answer.confidence, answer.prediction == row.label)
        by_gap = by_row(zip(rows, answers, strict=True), itemgetter(0))
        pairs = GapPairs.total(
            GapPairs.of_row(len(gaps), sum(answer.prediction == gap.label for gap, answer in gaps)) for gaps in by_gap
        )
        return {
            **accuracy_of(correct, len(rows), pairs.design_effect(correct, len(rows))),
            "calibration_error": calibration.error,
        }

    together: list[Any] = answer_together(ensemble, rows, recall)
    return {
        "members": [measure(recall(member, rows)) for member in ensemble.members],
        "ensemble": measure(together),
        "all_asked": sum(answer.decided_by == ENSEMBLE for answer in together),
    }
