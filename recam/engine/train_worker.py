"""What each Ray Train worker runs: the stages of a system, one after another."""

import tempfile
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch

from recam.engine.assignment import Assignment, Outcome
from recam.engine.paths import require_visible
from recam.engine.worker import start_worker
from recam.errors import UsageError
from recam.nn.optimizer import Team
from recam.records import Question, Rejection
from recam.store import files, models, trained
from recam.systems.pipeline import Pipeline
from recam.systems.splits import Splits
from recam.systems.training import StageTraining

_STATE_FILE = "state.pt"


def train_stages(job: Assignment) -> Outcome:
    team = Team()
    require_visible(job.paths)
    scorer = start_worker(job.hardware, job.placement, job.caches)
    saved = _last_checkpoint()
    reports: list[dict[str, Any]] = saved.get("reports", [])
    splits: Splits = ray.get(job.splits)
    rejections: list[Rejection] = []
    for position, spec in enumerate(job.system.stages):
        torch.manual_seed(job.recipe.seed)  # a new head must start alike on every worker
        stage = scorer.load_stage(spec, job.system.summarizer, job.recipe)
        splits = readable(stage, splits, rejections)
        if position < len(reports):
            continue
        _tell(job, team, f"{spec.name}: reading {len(splits.train)} training rows with context {spec.context}")
        training = StageTraining(stage, splits, job.recipe, team)
        scorer.save_summaries()
        scorer.unload_summarizers()
        if state := saved.pop("training", None):
            training.restore(state)
            _tell(job, team, f"{spec.name}: resuming after step {state['evaluations'][-1]['step']}")
        for progress in training.run():
            _tell(job, team, str(progress), progress.step, progress.steps, not progress.evaluation)
            if progress.evaluation and progress.step:
                job.claim.confirm()
                _checkpoint(team, {"reports": reports, "training": training.state()}, vars(progress.evaluation))
        reports.append(training.report())
        if team.rank == 0:
            _export(stage, training, trained.stage_folder(job.draft, job.system, spec.name))
        del stage, training  # the next stage needs their memory
    rows = {name: len(questions) for name, questions in vars(splits).items()}
    by_worker = team.gather([list(scorer.runtime.fallbacks)])
    scorer.runtime.fallbacks[:] = [reason for reasons in by_worker for reason in reasons]
    hardware = {**scorer.runtime.describe(), "threads": job.placement.threads, "workers": team.size}
    return Outcome(reports, rows, rejections, hardware)


def readable(stage: Pipeline, splits: Splits, rejections: list[Rejection]) -> Splits:
    """Move the rows that the stage's model cannot read to `rejections`."""

    def keep(questions: list[Question]) -> list[Question]:
        reasons = list(zip(questions, map(stage.processor.refusal, stage.processor.fill(questions)), strict=True))
        rejections.extend(question.rejected(reason) for question, reason in reasons if reason)
        return [question for question, reason in reasons if not reason]

    train = keep(splits.train)
    if not train:
        raise UsageError(f"The model can read no training row. In one, {rejections[-1].reason}.")
    return Splits(train, keep(splits.held_out), keep(splits.dev))


def _tell(job: Assignment, team: Team, *news: object) -> None:
    """`news` are the fields of a News."""
    if team.rank == 0:
        job.progress.put(news)  # a class of ours would make the queue import its module, while we wait


def _checkpoint(team: Team, state: dict[str, Any], metrics: dict[str, Any]) -> None:
    """Every worker must report, or the others wait for it. All hold the same state, so one saves it."""
    with tempfile.TemporaryDirectory() as folder:
        if team.rank == 0:
            with files.explained(folder), (Path(folder) / _STATE_FILE).open("wb") as file:
                torch.save(state, file)
        ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder) if team.rank == 0 else None)


def _last_checkpoint() -> dict[str, Any]:
    checkpoint = ray.train.get_checkpoint()
    if checkpoint is None:
        return {}
    with checkpoint.as_directory() as folder:
        return torch.load(Path(folder) / _STATE_FILE, map_location="cpu", weights_only=True)


def _export(stage: Pipeline, training: StageTraining, target: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with models.opened(stage.processor.spec.model):  # the frozen weights are read again
            stage.learner.save(training.best_weights, Path(folder))
        for path in Path(folder).iterdir():
            files.copy(str(path), files.join(target, path.name))
