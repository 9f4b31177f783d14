"""What each Ray Train worker runs: the stages of a system, one after another."""

import math
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch

from recam.cluster.worker import start_worker
from recam.core.formats import StageSpec
from recam.core.records import Rejection
from recam.core.wording import counted
from recam.outputs import trained
from recam.storage import files, weights
from recam.systems.pipeline import Pipeline
from recam.training import checkpoints
from recam.training.config import TrainingConfig, TrainingResult
from recam.training.evaluations import system_accuracy
from recam.training.export import export, is_whole
from recam.training.loop import StageTraining, Step
from recam.training.optimizer import DistributedContext
from recam.training.progress import WorkerProgress
from recam.training.readable import readable
from recam.training.splits import Splits
from recam.training.step_log import StepLog


class TrainingWorker:
    """One worker's models and rows."""

    def __init__(self, config: TrainingConfig) -> None:
        self._config, self.dist = config, DistributedContext()
        self.scorer = start_worker(config.execution, config.placement, config.caches, config.paths)
        self.splits: Splits = ray.get(config.splits)
        self.rejections: list[Rejection] = []

    def load_stage(self, spec: StageSpec) -> Pipeline:
        """And drop the rows that it cannot read."""
        torch.manual_seed(self._config.recipe.seed)  # a new head must start alike on every worker
        stage = self.scorer.load_stage(spec, self._config.system.summarizer, self._config.recipe.of_stage(spec.name))
        self.splits = readable(stage, self.splits, self.rejections, self.dist)
        return stage


def train_stages(config: TrainingConfig) -> TrainingResult:
    started, worker = time.monotonic(), TrainingWorker(config)
    dist, scorer, progress = worker.dist, worker.scorer, WorkerProgress(config.progress, worker.dist.rank)
    saved = _resume(config, dist, progress)
    started -= saved.get("seconds", 0)
    reports, answered = saved.get("reports", []), saved.get("answered", [])
    digests = saved.get("digests", {})  # of the finished stages, by name
    for position, spec in enumerate(config.system.stages):
        stage, splits = worker.load_stage(spec), worker.splits
        if position < len(reports):
            continue
        progress.say(f"{spec.name}: reading {counted(len(splits.train), 'training row')} with context {spec.context}")
        training = StageTraining(stage, splits, config.recipe, dist, progress.count)
        scorer.save_summaries()
        scorer.unload_summarizers()
        if state := saved.pop("training", None):
            training.restore(state)
            progress.say(f"{spec.name}: resuming after step {training.step}")
        elif config.earlier:
            with weights.opened(config.earlier.system.stages[position].model) as folder:
                training.extend(config.earlier.stages[position], stage.trainable.load(folder))
            progress.say(f"{spec.name}: going on after step {training.step}, from the weights that were kept")
        del state
        if dist.rank == 0:
            _lead(
                config,
                position,
                training,
                progress,
                {"reports": reports, "answered": answered, "digests": digests},
                started,
            )
            target = trained.stage_folder(config.draft, config.system, spec.name)
            digests[spec.name] = export(stage, training, next(iter(splits.train)), target)
        else:
            for _ in training.run():
                pass
        reports.append(training.report())
        answered.append(training.evaluations.at_best)
        del stage, training  # the next stage needs their memory
    rows = {name: len(questions) for name, questions in vars(splits).items()}
    by_worker = dist.gather([list(scorer.runtime.fallbacks)])
    scorer.runtime.fallbacks[:] = [reason for reasons in by_worker for reason in reasons]
    hardware = {**scorer.runtime.describe(), "threads": config.placement.threads, "workers": dist.size}
    seconds = round(time.monotonic() - started, 1)
    accuracy = system_accuracy(answered) if len(answered) == len(reports) else {}  # 0.1.0 may have trained a stage
    return TrainingResult(reports, accuracy, rows, worker.rejections, hardware, seconds)


def _lead(
    config: TrainingConfig, position: int, training: StageTraining, progress: WorkerProgress, done: dict, started: float
) -> None:
    """All workers hold the same state, so the first logs and saves it."""

    def save(state: dict[str, Any]) -> None:
        config.token.confirm()
        log.flush()
        writer.save(partial(torch.save, {**done, "training": state, "seconds": time.monotonic() - started}))

    # The lines that still hold: those of the finished stages, and this one's as far as it has come.
    names = [spec.name for spec in config.system.stages]
    extended = earlier.stages if (earlier := config.earlier) else []
    last = {stage["name"]: stage["evaluations"][-1]["step"] for stage in extended}
    last |= dict.fromkeys(names[:position], math.inf)
    last |= {names[position]: training.step} if training.evaluations.made else {}
    lines = trained.logged_steps(config.draft) or (trained.logged_steps(earlier.folder) if earlier else [])
    kept = [line for line in lines if line["step"] <= last.get(line["stage"], -1)]
    folder = files.join(config.draft, trained.LOGS)
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(StepLog(folder, Path(scratch), kept)) as log,
        closing(checkpoints.Writer(config.workspace)) as writer,
    ):
        for step in progress.follow(training.run(save, lambda: writer.is_ready), training.steps):
            log.add(_line(step))
        log.flush()


def _line(step: Step) -> dict[str, Any]:
    line = {**vars(step), "time": round(time.time(), 3)}
    if own := line.pop("evaluation"):
        line |= {"held_out_loss": own.held_out_loss, "held_out_accuracy": own.held_out, "dev_accuracy": own.dev}
    return {name: value for name, value in line.items() if value is not None}


def _resume(config: TrainingConfig, dist: DistributedContext, progress: WorkerProgress) -> dict[str, Any]:
    damaged: dict[str, str] = {}
    saved = checkpoints.load(config.workspace, partial(torch.load, map_location="cpu", weights_only=True), damaged)
    dist.gather([])  # all have read
    for uri, damage in damaged.items() if dist.rank == 0 else ():
        progress.say(f"{uri} is damaged ({damage}), so training goes on from before it.")
        files.delete(uri)  # or it would count among the two that are kept
    return _without_damaged_stages(saved or {}, config, dist, progress)


def _without_damaged_stages(
    saved: dict[str, Any], config: TrainingConfig, dist: DistributedContext, progress: WorkerProgress
) -> dict[str, Any]:
    """Return the checkpoint's content up to the first finished stage whose files are no longer as they were written."""
    for position, (name, digests) in enumerate(saved.get("digests", {}).items()):
        folder = trained.stage_folder(config.draft, config.system, name)
        if not all(dist.gather([dist.rank > 0 or is_whole(folder, digests)])):
            progress.say(f"{name}: its trained files in {folder} are damaged, so it is trained again.")
            earlier = {key: saved[key][:position] for key in ("reports", "answered")}
            return earlier | {"digests": dict(list(saved["digests"].items())[:position])}
    return saved
