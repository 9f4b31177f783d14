"""Run one epoch of training as one run of a scaling experiment. Evaluation and checkpoints are left out."""

import time
import uuid
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import ray
import ray.train

from recam.cluster.failures import find_own, last_line
from recam.cluster.placement import Placement
from recam.core.errors import RecamError, UsageError
from recam.core.flags import build
from recam.experiments.options import ScaleOptions
from recam.experiments.scale_figures import ScalingRun
from recam.inference.choose import named_system
from recam.inputs.shards import list_shards
from recam.inputs.slices import usable_rows
from recam.storage import files
from recam.storage.lease import leased
from recam.systems import DEFAULT_SYSTEM, STAGES, recipe_for
from recam.training.config import FineTuneOptions, TrainingConfig
from recam.training.job import fit
from recam.training.loop import StageTraining
from recam.training.splits import Splits
from recam.training.worker import TrainingWorker

_COMPARED_ROWS = 32


@dataclass(frozen=True)
class _TimedEpoch:
    rows: int
    seconds: float
    answers: list[int | None]
    hardware: dict[str, Any]


class TrainingRuns:
    """`TrainingRuns` times one epoch of training repeatedly, and compares each model's answers with the first's."""

    def __init__(self, options: ScaleOptions, scratch: str) -> None:
        if len(options.system) > 1:
            raise UsageError("--train takes one --system.")
        self._system = named_system((options.system or [DEFAULT_SYSTEM])[0], options.choices, preset_reading=True)
        max_workers = max(options.counts)
        batch = options.batch_size or max_workers * max(STAGES[stage.name].batch_size for stage in self._system.stages)
        if batch < max_workers:
            raise UsageError(
                f"{max_workers} workers cannot share a batch of {batch}. Pass --batch-size {max_workers} or more."
            )
        # Dropout is off, so that every count reaches the same weights.
        plain: dict[str, Any] = {"epochs": 1, "dropout": False, "holdout": 0, "evaluations_per_epoch": 1}
        name = self._system.name
        recipe = recipe_for(name, options.preset, batch_size=batch, **plain)
        self._training = build(FineTuneOptions, options.execution, system=name, train=[], output=scratch, recipe=recipe)
        self._options, self._scratch = options, scratch
        self._first: _TimedEpoch | None = None

    def run(self, placement: Placement, shards: list[str]) -> ScalingRun:
        """Time one epoch of training on the input files' labelled rows with the given workers, and return its timing.

        The result also says how many of the trained model's answers agree with those of the first run's model.
        """
        rows = [row for row in usable_rows(list_shards(shards)) if row.label is not None]
        if not rows:
            raise UsageError("The input has no labelled row to train on.")
        folder, started = files.join(self._scratch, uuid.uuid4().hex), time.perf_counter()
        training = replace(self._training, output=folder)
        with leased(folder) as lease:
            try:
                outcome = fit(_train, training, self._system, Splits(rows, [], []), folder, lease.token, placement)
            except ray.train.TrainingFailedError as error:
                raise find_own(error) or RecamError(f"Training failed: {last_line(error)}") from None
        startup = time.perf_counter() - started - outcome.seconds
        same = []
        if self._first and not self._options.grow:  # other rows train other weights
            same = [first == answer for first, answer in zip(self._first.answers, outcome.answers, strict=True)]
        if not self._first:
            self._first = outcome
        return ScalingRun(placement.workers, outcome.rows, startup, outcome.seconds, len(same), sum(same))

    def describe(self) -> dict[str, Any]:
        """Return the settings and the hardware of the runs, as scale.json stores them."""
        described = {"system": self._system, "recipe": self._training.recipe}
        settings = {name: value.model_dump(mode="json") for name, value in described.items()}
        return {"settings": settings, "hardware": self._first.hardware if self._first else None}


def _train(config: TrainingConfig) -> _TimedEpoch:
    """Train each stage for one epoch on this worker, and return the time and the answers to the first few rows."""
    worker, seconds, answers = TrainingWorker(config), 0.0, []
    for spec in config.system.stages:
        stage = worker.load_stage(spec)
        seconds += _epoch_seconds(StageTraining(stage, worker.splits, config.recipe, worker.dist))
        share = stage.read(worker.dist.share(list(islice(worker.splits.train, _COMPARED_ROWS))))
        answers += worker.dist.gather([answer.prediction for answer in stage.answer(share)])
    hardware = {**worker.scorer.runtime.describe(), "threads": config.placement.threads}
    return _TimedEpoch(len(worker.splits.train), seconds, answers, hardware)


def _epoch_seconds(training: StageTraining) -> float:
    """Run the training, and return how long all its steps would take at the pace of the middle ones.

    The first step also allocates the optimizer's state, and the last copies the weights.
    """
    # Each step ends in a collective call, so all workers keep time.
    moments = [(time.perf_counter(), step.step) for step in training.run() if not step.evaluation]
    if len(moments) < 2:
        raise UsageError("Timing needs three steps or more. Give more rows, or a smaller --batch-size.")
    (started, first), (ended, last) = moments[0], moments[-1]
    return (ended - started) / (last - first) * training.steps
