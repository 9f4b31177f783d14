"""What each Ray Train worker runs: the stages of a system, one after another."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch

from recam.cluster.worker import start_worker
from recam.core import heartbeat
from recam.core.formats import StageSpec
from recam.core.records import Rejection
from recam.outputs import trained
from recam.storage import files, weights
from recam.systems.pipeline import Pipeline
from recam.training import checkpoints
from recam.training.config import TrainingConfig, TrainingResult
from recam.training.loop import StageTraining
from recam.training.optimizer import DistributedContext
from recam.training.readable import readable
from recam.training.splits import Splits


class TrainingWorker:
    """One worker's models and rows."""

    def __init__(self, job: TrainingConfig) -> None:
        self._job, self.dist = job, DistributedContext()
        self.scorer = start_worker(job.hardware, job.placement, job.caches, job.paths)
        self.splits: Splits = ray.get(job.splits)
        self.rejections: list[Rejection] = []

    def load_stage(self, spec: StageSpec) -> Pipeline:
        """And drop the rows that it cannot read."""
        torch.manual_seed(self._job.recipe.seed)  # a new head must start alike on every worker
        stage = self.scorer.load_stage(spec, self._job.system.summarizer, self._job.recipe)
        self.splits = readable(stage, self.splits, self.rejections, self.dist)
        return stage


def train_stages(job: TrainingConfig) -> TrainingResult:
    worker = TrainingWorker(job)
    dist, scorer = worker.dist, worker.scorer
    saved = _resume(job, dist)
    reports: list[dict[str, Any]] = saved.get("reports", [])
    for position, spec in enumerate(job.system.stages):
        stage, splits = worker.load_stage(spec), worker.splits
        if position < len(reports):
            continue
        _tell(job, dist, f"{spec.name}: reading {len(splits.train)} training rows with context {spec.context}")
        training = StageTraining(stage, splits, job.recipe, dist)
        scorer.save_summaries()
        scorer.unload_summarizers()
        if state := saved.pop("training", None):
            training.restore(state)
            _tell(job, dist, f"{spec.name}: resuming after step {training.step}")
        del state
        for progress in training.run(partial(_checkpoint, job, reports) if dist.rank == 0 else None):
            _tell(job, dist, str(progress), progress.step, progress.steps, not progress.evaluation)
        reports.append(training.report())
        if dist.rank == 0:
            _export(stage, training, trained.stage_folder(job.draft, job.system, spec.name))
        del stage, training  # the next stage needs their memory
    rows = {name: len(questions) for name, questions in vars(splits).items()}
    by_worker = dist.gather([list(scorer.runtime.fallbacks)])
    scorer.runtime.fallbacks[:] = [reason for reasons in by_worker for reason in reasons]
    hardware = {**scorer.runtime.describe(), "threads": job.placement.threads, "workers": dist.size}
    return TrainingResult(reports, rows, worker.rejections, hardware)


def _tell(job: TrainingConfig, dist: DistributedContext, *message: object) -> None:
    """`message` is the fields of a ProgressMessage."""
    if dist.rank == 0:
        job.progress.put(message)  # a class of ours would make the queue import its module, while we wait


def _checkpoint(job: TrainingConfig, reports: list[dict[str, Any]], state: dict[str, Any]) -> None:
    """All workers hold the same state, so one saves it."""
    job.token.confirm()
    checkpoints.save(job.run, partial(torch.save, {"reports": reports, "training": state}))


def _resume(job: TrainingConfig, dist: DistributedContext) -> dict[str, Any]:
    damaged: dict[str, str] = {}
    saved = checkpoints.load(job.run, partial(torch.load, map_location="cpu", weights_only=True), damaged)
    dist.gather([])  # all have read
    for uri, damage in damaged.items() if dist.rank == 0 else ():
        _tell(job, dist, f"{uri} is damaged ({damage}), so training goes on from before it.")
        files.delete(uri)  # or it would count among the two that are kept
    return saved or {}


def _export(stage: Pipeline, training: StageTraining, target: str) -> None:
    with heartbeat.waiting("the trained weights to be written"), tempfile.TemporaryDirectory() as folder:
        with weights.opened(stage.processor.spec.model):  # the frozen weights are read again
            stage.trainable.save(training.best_weights, Path(folder))
        for path in Path(folder).iterdir():
            files.copy(str(path), files.join(target, path.name))
