"""Each Ray Train worker runs this module's loop, which trains the stages of a system one after another."""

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
    """A `TrainingWorker` holds one worker's models and rows."""

    def __init__(self, config: TrainingConfig) -> None:
        self._config, self.dist = config, DistributedContext()
        self.scorer = start_worker(config.execution, config.placement, config.caches, config.paths)
        self.splits: Splits = ray.get(config.splits)
        self.rejections: list[Rejection] = []

    def load_stage(self, spec: StageSpec) -> Pipeline:
        """Load one stage's model for training, and return its pipeline.

        The rows that the stage cannot read are dropped from this worker's training, held-out and dev rows.
        """
        torch.manual_seed(self._config.recipe.seed)  # a new head must start alike on every worker
        stage = self.scorer.load_stage(spec, self._config.system.summarizer, self._config.recipe.of_stage(spec.name))
        self.splits = readable(stage, self.splits, self.rejections, self.dist)
        return stage


def train_stages(config: TrainingConfig) -> TrainingResult:
    """Train and export each stage that the last checkpoint has not finished, and return the whole system's figures."""
    started = time.monotonic()
    worker = TrainingWorker(config)
    dist, scorer = worker.dist, worker.scorer
    progress = WorkerProgress(config.progress, dist.rank)
    saved = _resume(config, dist, progress)
    started -= saved.get("seconds", 0)
    # Each finished stage has a report, its rows' results, and the digests of its files.
    reports, answered, digests = saved.get("reports", []), saved.get("answered", []), saved.get("digests", {})
    for position, spec in enumerate(config.system.stages):
        stage = worker.load_stage(spec)  # even a finished one, so that the same rows are dropped
        splits = worker.splits
        if position < len(reports):
            continue
        progress.say(f"{spec.name}: reading {counted(len(splits.train), 'training row')} with context {spec.context}")
        training = StageTraining(stage, splits, config.recipe, dist, progress.count)
        training.prepare()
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
            finished = {"reports": reports, "answered": answered, "digests": digests}
            _train_and_record(config, position, training, progress, finished, started)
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


def _train_and_record(
    config: TrainingConfig,
    position: int,
    training: StageTraining,
    progress: WorkerProgress,
    finished: dict[str, Any],
    started: float,
) -> None:
    """Train the stage at `position`, log each step, and save checkpoints that also hold the `finished` stages' records.

    Only the first worker runs this, since all workers hold the same state.
    """

    def save(state: dict[str, Any]) -> None:
        config.token.confirm()
        log.flush()
        writer.save(partial(torch.save, {**finished, "training": state, "seconds": time.monotonic() - started}))

    lines = _lines_to_keep(config, position, training)
    folder = files.join(config.draft, trained.LOGS)
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(StepLog(folder, Path(scratch), lines)) as log,
        closing(checkpoints.Writer(config.workspace)) as writer,
    ):
        for step in progress.follow(training.run(save, lambda: writer.is_ready), training.steps):
            log.add(_log_line(step))
        log.flush()


def _lines_to_keep(config: TrainingConfig, position: int, training: StageTraining) -> list[dict[str, Any]]:
    """Return the step log's lines so far, except those of steps that a resumed run will take again."""
    names = [spec.name for spec in config.system.stages]
    last_step: dict[str, float] = {}
    if config.earlier:
        last_step |= {stage["name"]: stage["evaluations"][-1]["step"] for stage in config.earlier.stages}
    last_step |= dict.fromkeys(names[:position], math.inf)
    if training.evaluations.made:
        last_step[names[position]] = training.step
    lines = trained.logged_steps(config.draft)
    if not lines and config.earlier:
        lines = trained.logged_steps(config.earlier.folder)
    return [line for line in lines if line["step"] <= last_step.get(line["stage"], -1)]


def _log_line(step: Step) -> dict[str, Any]:
    """Return a training step's figures and the present time as a dict for steps.jsonl, without those that are None."""
    line = {**vars(step), "time": round(time.time(), 3)}
    if evaluation := line.pop("evaluation"):
        line["held_out_loss"] = evaluation.held_out_loss
        line["held_out_accuracy"] = evaluation.held_out
        line["dev_accuracy"] = evaluation.dev
    return {name: value for name, value in line.items() if value is not None}


def _resume(config: TrainingConfig, dist: DistributedContext, progress: WorkerProgress) -> dict[str, Any]:
    """Return the content of the newest undamaged checkpoint, or {} if there is none, and delete damaged ones."""
    damaged: dict[str, str] = {}
    saved = checkpoints.load(config.workspace, partial(torch.load, map_location="cpu", weights_only=True), damaged)
    dist.gather([])  # a barrier: no file is deleted until every worker has read
    if dist.rank == 0:
        for uri, damage in damaged.items():
            progress.say(f"{uri} is damaged ({damage}), so training goes on from before it.")
            files.delete(uri)  # or it would count among the two that are kept
    return _without_damaged_stages(saved or {}, config, dist, progress)


def _without_damaged_stages(
    saved: dict[str, Any], config: TrainingConfig, dist: DistributedContext, progress: WorkerProgress
) -> dict[str, Any]:
    """Return a checkpoint's content, cut back so that a stage whose exported files are damaged is trained again.

    Only the records of the finished stages before the first damaged one are kept. Without damage, the content is
    returned as it is.
    """
    for position, (name, digests) in enumerate(saved.get("digests", {}).items()):
        folder = trained.stage_folder(config.draft, config.system, name)
        # The first worker checks the files, and tells the others.
        if not all(dist.gather([dist.rank > 0 or is_whole(folder, digests)])):
            progress.say(f"{name}: its trained files in {folder} are damaged, so it is trained again.")
            earlier = {key: saved[key][:position] for key in ("reports", "answered")}
            return earlier | {"digests": dict(list(saved["digests"].items())[:position])}
    return saved
