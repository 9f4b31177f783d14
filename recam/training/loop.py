"""Fine-tuning one stage. Every worker runs the same calls in the same order, and each gets the same results."""

import math
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from random import Random
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from recam.core import heartbeat
from recam.core.errors import RecamError, UsageError
from recam.core.formats import Recipe
from recam.core.records import Question, by_row, chunks
from recam.models.examples import Together
from recam.systems import STAGES
from recam.systems.capitals import with_small_letters
from recam.systems.pipeline import Pipeline
from recam.systems.processor import EncodedQuestion
from recam.training.evaluations import Evaluation, Evaluations, RowResults, row_keys
from recam.training.optimizer import DistributedContext, SharedOptimizer, rate_at
from recam.training.readable import in_chunks
from recam.training.spilled import SpilledList
from recam.training.splits import Splits

CHECKPOINT_SECONDS = 600.0
_CPU_ROWS, _GPU_ROWS = 64, 1024  # that a worker reads or evaluates between two counts

OnProgress = Callable[[str, int, int], None]  # what is counted, how many are done, and of how many


@dataclass(frozen=True)
class Step:
    """Step 0 has only an evaluation."""

    stage: str
    step: int
    loss: float | None = None
    learning_rate: float | None = None
    examples_per_second: float | None = None
    evaluation: Evaluation | None = None


class StageTraining:
    def __init__(
        self,
        stage: Pipeline,
        splits: Splits,
        recipe: Recipe,
        dist: DistributedContext,
        count: OnProgress = lambda *_: None,
    ) -> None:
        self._stage, self._name, self._dist, self._count = stage, stage.processor.spec.name, dist, count
        self._recipe = recipe = recipe.of_stage(self._name)
        self._train = SpilledList[list[EncodedQuestion]]()  # the gaps of each row
        rows, self._counted = sum(map(len, vars(splits).values())), 0
        read = (dist.gather(self._read_share(chunk, rows)) for chunk in in_chunks(splits.train, dist))
        self._train.extend(by_row(chain.from_iterable(read), lambda encoding: encoding.question))
        parts = {"held_out": splits.held_out, "dev": splits.dev}
        self._keys = {part: row_keys(own) for part, own in parts.items()}
        self._shares = {part: self._read_share(list(map(with_small_letters, own)), rows) for part, own in parts.items()}
        self._batch_size = recipe.batch_size or STAGES[self._name].batch_size
        self._epoch_steps = math.ceil(
            len(self._train) * len(stage.examples(self._train[0][0], Random(0))) / self._batch_size
        )
        self._epochs = recipe.pretraining_epochs + recipe.epochs
        self.steps = min(self._epoch_steps * self._epochs, recipe.max_steps or sys.maxsize)
        self._pretraining_steps = self._epoch_steps * recipe.pretraining_epochs
        if self.steps <= self._pretraining_steps:
            raise UsageError(
                f"Pretraining takes {self._pretraining_steps} steps, which leaves none for the questions. "
                "Raise --max-steps, or lower --pretraining-epochs."
            )
        self._optimizer = SharedOptimizer(stage.trainable, recipe, dist)
        is_new_head = STAGES[self._name].needs_training
        chance = fmean(1 / len(row.options) for row in splits.held_out) if is_new_head and splits.held_out else None
        self.evaluations = Evaluations(chance, is_new_head)
        self._first_step = 0  # of an extended run, the last that was taken before
        self._losses: list[float] = []  # since the last evaluation
        self.best_weights: dict[str, Tensor] = {}

    @property
    def step(self) -> int:
        """The last that was taken."""
        return self.evaluations.made[-1].step + len(self._losses)

    def run(
        self, save: Callable[[dict[str, Any]], None] | None = None, may_save: Callable[[], bool] = lambda: True
    ) -> Iterator[Step]:
        """Train to the end. `save` gets the state after each evaluation, and when CHECKPOINT_SECONDS have passed.

        Except at the end, that waits until `may_save` says so.
        """
        first, span = self._first_step, self.steps - self._first_step
        epochs = min(self._epochs, max(1, span / self._epoch_steps))
        parts = min(span, max(1, round(epochs * self._recipe.evaluations_per_epoch)))
        evaluate_after = {first + math.ceil(span * part / parts) for part in range(1, parts + 1)}
        if not self.evaluations.made:
            yield Step(self._name, 0, evaluation=self._evaluate(0, None))
        due = time.monotonic() + CHECKPOINT_SECONDS
        for step, batch in zip(range(self.step + 1, self.steps + 1), self._batches(self.step), strict=False):
            if self._is_out_of_patience():
                return
            started, rate = time.perf_counter(), rate_at(self._recipe, step - first, span)
            self._optimizer.set_rate(rate)
            self._losses.append(loss := self._step(step, batch))
            pace = len(batch) / (time.perf_counter() - started)
            self._count("steps", step, self.steps)
            evaluation = self._evaluate(step, fmean(self._losses)) if step in evaluate_after else None
            yield Step(self._name, step, loss, rate, pace, evaluation)
            if evaluation:
                due = time.monotonic()
            is_last = step == self.steps or self._is_out_of_patience()
            if save and time.monotonic() >= due and (is_last or may_save()):
                save(self.state())
                due = time.monotonic() + CHECKPOINT_SECONDS

    def report(self) -> dict[str, Any]:
        rare = {"stopped_early": self.step < self.steps, "pretraining_steps": self._pretraining_steps}
        given = {name: value for name, value in rare.items() if value}
        return {"name": self._name, "batch_size": self._batch_size, **self.evaluations.report(), **given}

    def state(self) -> dict[str, Any]:
        """All that `restore` needs. The data order, the rate and dropout follow from the seed and the step."""
        return {
            "weights": self._weights(),
            "best_weights": self.best_weights,
            "optimizer": self._optimizer.optimizer.state_dict(),
            "evaluations": list(map(vars, self.evaluations.made)),
            "rows": (self.evaluations.at_start, self.evaluations.at_best),
            "losses": list(self._losses),
            "first_step": self._first_step,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """A checkpoint of 0.1.0 has only the first four."""
        self._take_over(state["evaluations"], state["best_weights"], state.get("rows"))
        self._set_weights(state["weights"])
        self._optimizer.optimizer.load_state_dict(state["optimizer"])
        self._losses, self._first_step = list(state.get("losses", [])), state.get("first_step", 0)

    def extend(self, report: dict[str, Any], kept_weights: dict[str, Tensor]) -> None:
        """Go on after a finished run's last step, from the weights that it kept. The optimizer starts afresh."""
        self._take_over(report["evaluations"], kept_weights, None)
        self._first_step = self.step

    def _take_over(
        self, made: list[dict[str, Any]], best: dict[str, Tensor], rows: Sequence[RowResults] | None
    ) -> None:
        self.evaluations.made, self.best_weights = [Evaluation(**evaluation) for evaluation in made], best
        self.evaluations.at_start = rows[0] if rows else self._measure()[0]
        self._set_weights(best)
        self.evaluations.at_best = rows[1] if rows else self._measure()[0]

    def _read_share(self, questions: Sequence[Question], total: int) -> list[EncodedQuestion]:
        pieces = self._counting(self._dist.share(questions), "rows read", total)
        return [encoding for piece in pieces for encoding in self._stage.prepare(self._stage.read(piece))]

    def _counting(self, share: Collection[Any], unit: str, total: int) -> Iterator[list[Any]]:
        """The other workers are taken to keep pace."""
        self._count(unit, self._counted, total)
        for piece in chunks(share, _CPU_ROWS if self._stage.trainable.runtime.on_cpu else _GPU_ROWS):
            yield piece
            self._counted = min(total, self._counted + len(piece) * self._dist.size)
            self._count(unit, self._counted, total)

    def _examples(self, epoch: int) -> Iterator[Any]:
        random = Random(f"{self._recipe.seed} {epoch}")
        is_pretraining = epoch < self._recipe.pretraining_epochs
        # A row's examples stay side by side, so that each batch has its classes in even parts.
        for index in random.sample(range(len(self._train)), len(self._train)):
            heartbeat.tick()  # a resumed run passes over many
            gaps = self._train[index]
            if is_pretraining:
                yield from self._stage.pretraining_examples(gaps[0], random)
            elif len(gaps) == 1:
                yield from self._stage.examples(gaps[0], random)
            else:
                yield Together.of([example for gap in gaps for example in self._stage.examples(gap, random)])

    def _batches(self, done: int) -> Iterator[list[Any]]:
        first_epoch, skipped = divmod(done, self._epoch_steps)
        for epoch in range(first_epoch, self._epochs):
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

    def _is_out_of_patience(self) -> bool:
        return self.evaluations.since_best(max(self._first_step, self._pretraining_steps)) == self._recipe.patience

    def _evaluate(self, step: int, loss: float | None) -> Evaluation:
        rows, losses = self._measure()
        accuracy = {part: fmean(right for right, _ in own.values()) if own else None for part, own in rows.items()}
        evaluation = Evaluation(step, loss, accuracy["held_out"], losses["held_out"], accuracy["dev"])
        self._losses = []
        if self.evaluations.add(evaluation, rows):
            self.best_weights = {name: weight.to("cpu", copy=True) for name, weight in self._weights().items()}
        return evaluation

    def _measure(self) -> tuple[RowResults, dict[str, float | None]]:
        """Every worker's rows, and the mean loss of each part."""
        self._stage.trainable.set_dropout(False)
        results: RowResults = {}
        losses, self._counted = {}, 0
        for part, keys in self._keys.items():
            pieces = self._counting(self._shares[part], "rows evaluated", sum(map(len, self._keys.values())))
            metrics = self._dist.gather([one for piece in pieces for one in self._stage.metrics(piece)])
            if not all(math.isfinite(one.loss) for one in metrics):
                raise RecamError(f"The {self._name} model gave scores that are not finite. Check its weights.")
            results[part] = {key: (float(one.accuracy), one.abstained) for key, one in zip(keys, metrics, strict=True)}
            losses[part] = fmean(one.loss for one in metrics) if metrics else None
        return results, losses

    def _weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._stage.trainable.trained_weights().items()}

    def _set_weights(self, values: dict[str, Tensor]) -> None:
        for name, weight in self._weights().items():
            weight.copy_(values[name])
