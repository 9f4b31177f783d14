"""Fine-tuning one stage. Every worker runs the same calls in the same order, and each gets the same results."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from recam.core import heartbeat
from recam.core.errors import RecamError
from recam.core.formats import Recipe
from recam.core.records import Question
from recam.systems import STAGES
from recam.systems.pipeline import Pipeline
from recam.systems.processor import EncodedQuestion
from recam.training.optimizer import DistributedContext, SharedOptimizer
from recam.training.readable import in_chunks
from recam.training.spilled import SpilledList
from recam.training.splits import Splits

CHECKPOINT_SECONDS = 600.0
_PROGRESS_LINES = 20


@dataclass(frozen=True)
class Evaluation:
    """Accuracies after `step`, on held-out and dev rows; None where there are no such rows."""

    step: int
    loss: float | None  # the training loss since the last evaluation
    held_out: float | None
    held_out_loss: float | None
    dev: float | None


@dataclass(frozen=True)
class StepProgress:
    stage: str
    step: int
    steps: int
    loss: float | None  # since the last progress report
    evaluation: Evaluation | None

    def __str__(self) -> str:
        parts = [f"{self.stage}: step {self.step} of {self.steps}"]
        if self.loss is not None:
            parts.append(f"loss {self.loss:.3f}")
        if self.evaluation:
            accuracies = {"held-out": self.evaluation.held_out, "dev": self.evaluation.dev}
            parts += [f"{rows} accuracy {value:.1%}" for rows, value in accuracies.items() if value is not None]
        return ", ".join(parts)


class StageTraining:
    def __init__(self, stage: Pipeline, splits: Splits, recipe: Recipe, dist: DistributedContext) -> None:
        self._stage, self._name, self._recipe, self._dist = stage, stage.processor.spec.name, recipe, dist
        self._train = SpilledList[EncodedQuestion]()
        for chunk in in_chunks(splits.train, dist):
            self._train.extend(dist.gather(self._read_share(chunk)))
        self._held_out = self._read_share(splits.held_out)
        self._dev = self._read_share(splits.dev)
        self._batch_size = recipe.batch_size or STAGES[self._name].batch_size
        self._epoch_steps = math.ceil(
            len(self._train) * len(stage.examples(self._train[0], Random(0))) / self._batch_size
        )
        self._optimizer = SharedOptimizer(stage.trainable, recipe.learning_rate, dist)
        self._evaluations: list[Evaluation] = []
        self._losses: list[float] = []  # since the last evaluation
        self.best_weights: dict[str, Tensor] = {}

    @property
    def step(self) -> int:
        """The last that was taken."""
        return self._evaluations[-1].step + len(self._losses)

    def run(self, save: Callable[[dict[str, Any]], None] | None = None) -> Iterator[StepProgress]:
        """Train to the end. `save` gets the state after each evaluation, and when CHECKPOINT_SECONDS have passed."""
        steps = self._epoch_steps * self._recipe.epochs
        parts = min(steps, max(1, round(self._recipe.epochs * self._recipe.evaluations_per_epoch)))
        evaluate_after = {math.ceil(steps * part / parts) for part in range(1, parts + 1)}
        if not self._evaluations:
            yield StepProgress(self._name, 0, steps, None, self._evaluate(0, None))
        unreported, saved = [], time.monotonic()
        for step, batch in enumerate(self._batches(self.step), start=self.step + 1):
            unreported.append(self._step(step, batch))
            self._losses.append(unreported[-1])
            evaluation = self._evaluate(step, fmean(self._losses)) if step in evaluate_after else None
            if evaluation or step % math.ceil(steps / _PROGRESS_LINES) == 0:
                yield StepProgress(self._name, step, steps, fmean(unreported), evaluation)
                unreported = []
            if save and (evaluation or time.monotonic() - saved >= CHECKPOINT_SECONDS):
                save(self.state())
                saved = time.monotonic()

    def report(self) -> dict[str, Any]:
        start, kept = self._evaluations[0], self._best()
        return {
            "name": self._name,
            "batch_size": self._batch_size,
            "evaluations": [vars(evaluation) for evaluation in self._evaluations],
            "kept_step": kept.step,
            "helped": None if kept.held_out is None else kept.held_out > (start.held_out or 0),
        }

    def state(self) -> dict[str, Any]:
        """All that `restore` needs. The data order and dropout follow from the seed and the step."""
        return {
            "weights": self._weights(),
            "best_weights": self.best_weights,
            "optimizer": self._optimizer.optimizer.state_dict(),
            "evaluations": [vars(evaluation) for evaluation in self._evaluations],
            "losses": list(self._losses),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name, weight in self._weights().items():
            weight.copy_(state["weights"][name])
        self.best_weights = state["best_weights"]
        self._optimizer.optimizer.load_state_dict(state["optimizer"])
        self._evaluations = [Evaluation(**evaluation) for evaluation in state["evaluations"]]
        self._losses = list(state.get("losses", []))  # 0.1.0 saved only at evaluations

    def _read_share(self, questions: Sequence[Question]) -> list[EncodedQuestion]:
        return self._stage.prepare(self._stage.read(self._dist.share(questions)))

    def _examples(self, epoch: int) -> Iterator[Any]:
        random = Random(f"{self._recipe.seed} {epoch}")
        # A row's examples stay side by side, so that each batch has its classes in even parts.
        for index in random.sample(range(len(self._train)), len(self._train)):
            heartbeat.tick()  # a resumed run passes over many
            yield from self._stage.examples(self._train[index], random)

    def _batches(self, done: int) -> Iterator[list[Any]]:
        first_epoch, skipped = divmod(done, self._epoch_steps)
        for epoch in range(first_epoch, self._recipe.epochs):
            examples = islice(self._examples(epoch), skipped * self._batch_size * (epoch == first_epoch), None)
            while batch := list(islice(examples, self._batch_size)):
                yield batch

    def _step(self, step: int, batch: list[Any]) -> float:
        torch.manual_seed(Random(f"{self._recipe.seed} {step} {self._dist.rank}").getrandbits(32))
        self._stage.trainable.set_dropout(self._recipe.dropout)
        loss = self._optimizer.step(batch)
        if not math.isfinite(loss):
            raise RecamError(f"The loss of {self._name} is {loss} at step {step}. Lower --learning-rate.")
        return loss

    def _evaluate(self, step: int, loss: float | None) -> Evaluation:
        self._stage.trainable.set_dropout(False)
        held_out, held_out_loss = self._measure(self._held_out)
        dev, _ = self._measure(self._dev)
        evaluation = Evaluation(step, loss, held_out, held_out_loss, dev)
        self._evaluations.append(evaluation)
        self._losses = []
        if self._best() is evaluation:
            self.best_weights = {name: weight.to("cpu", copy=True) for name, weight in self._weights().items()}
        return evaluation

    def _measure(self, share: list[EncodedQuestion]) -> tuple[float | None, float | None]:
        """Accuracy and loss, over every worker's rows."""
        metrics = self._dist.gather(self._stage.metrics(share))
        if not all(math.isfinite(row_metrics.loss) for row_metrics in metrics):
            raise RecamError(f"The {self._name} model gave scores that are not finite. Check its weights.")
        return (fmean(right for right, _ in metrics), fmean(loss for _, loss in metrics)) if metrics else (None, None)

    def _best(self) -> Evaluation:
        """By held-out rows alone, and the last if there are none. An untrained head is never worth keeping."""
        candidates = self._evaluations[STAGES[self._name].needs_training :] or self._evaluations
        if candidates[0].held_out is None:
            return candidates[-1]
        return max(candidates, key=lambda evaluation: (evaluation.held_out, -(evaluation.held_out_loss or 0)))

    def _weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._stage.trainable.trained_weights().items()}
