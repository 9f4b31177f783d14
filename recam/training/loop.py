"""Fine-tune one stage. Every worker runs the same calls in the same order, and each gets the same results."""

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
from recam.models.examples import MultiGapExample
from recam.systems import STAGES
from recam.systems.capitals import with_lower_case_options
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
    """A `Step` holds the figures of one optimizer step, and any evaluation after it. Step 0 has only an evaluation."""

    stage: str
    step: int
    loss: float | None = None
    learning_rate: float | None = None
    examples_per_second: float | None = None
    evaluation: Evaluation | None = None


class StageTraining:
    """A `StageTraining` is one worker's part in fine-tuning one stage: its rows, its optimizer and its evaluations."""

    _optimizer: SharedOptimizer  # made by `prepare`

    def __init__(
        self,
        stage: Pipeline,
        splits: Splits,
        recipe: Recipe,
        dist: DistributedContext,
        on_progress: OnProgress = lambda *_: None,
    ) -> None:
        self._stage, self._splits, self._dist, self._on_progress = stage, splits, dist, on_progress
        self._name = stage.processor.spec.name
        self._recipe = recipe.of_stage(self._name)
        self._batch_size = self._recipe.batch_size or STAGES[self._name].batch_size
        self._epochs = self._recipe.pretraining_epochs + self._recipe.epochs

        # `prepare` fills these in.
        self._is_prepared = False
        self._train = SpilledList[list[EncodedQuestion]]()  # the gaps of each training row
        self._keys: dict[str, list[str]] = {}  # of all the held_out rows, and of all the dev rows
        self._shares: dict[str, list[EncodedQuestion]] = {}  # this worker's share of those rows
        self.steps = self._epoch_steps = self._pretraining_steps = 0

        self.evaluations = Evaluations(self._chance_accuracy(), is_new_head=STAGES[self._name].needs_training)
        self.best_weights: dict[str, Tensor] = {}
        self._first_step = 0  # in an extended run, the last step that was taken before it
        self._losses: list[float] = []  # since the last evaluation
        self._rows_done = 0  # of the present reading or evaluation, by all workers

    def prepare(self) -> None:
        """Encode the rows, plan the steps and make the optimizer, unless that is done already.

        `run`, `restore` and `extend` begin with this. Every worker must call it, since they exchange their encodings.
        """
        if self._is_prepared:
            return
        self._encode_rows()
        self._plan_steps()
        self._optimizer = SharedOptimizer(self._stage.trainable, self._recipe, self._dist)
        self._is_prepared = True

    @property
    def step(self) -> int:
        """Return the number of the last optimizer step that was taken."""
        return self.evaluations.made[-1].step + len(self._losses)

    def run(
        self, save: Callable[[dict[str, Any]], None] | None = None, may_save: Callable[[], bool] = lambda: True
    ) -> Iterator[Step]:
        """Train to the last step, or until patience runs out, and yield the figures of each step.

        `save` gets the state after each evaluation, and when CHECKPOINT_SECONDS have passed. Except after the last
        step, saving is put off until `may_save` allows it.
        """
        self.prepare()
        evaluate_after = self._evaluation_steps()
        if not self.evaluations.made:
            yield Step(self._name, 0, evaluation=self._evaluate(0, None))
        save_at = time.monotonic() + CHECKPOINT_SECONDS
        for step, batch in zip(range(self.step + 1, self.steps + 1), self._batches(self.step), strict=False):
            if self._is_out_of_patience():
                return
            started = time.perf_counter()
            rate = rate_at(self._recipe, step - self._first_step, self.steps - self._first_step)
            self._optimizer.set_rate(rate)
            loss = self._step(step, batch)
            self._losses.append(loss)
            examples_per_second = len(batch) / (time.perf_counter() - started)
            self._on_progress("steps", step, self.steps)
            evaluation = self._evaluate(step, fmean(self._losses)) if step in evaluate_after else None
            yield Step(self._name, step, loss, rate, examples_per_second, evaluation)
            if evaluation:
                save_at = time.monotonic()
            is_last = step == self.steps or self._is_out_of_patience()
            if save and time.monotonic() >= save_at and (is_last or may_save()):
                save(self.state())
                save_at = time.monotonic() + CHECKPOINT_SECONDS

    def report(self) -> dict[str, Any]:
        """Return this stage's entry in system.json: its batch size, its evaluations, and whether training helped."""
        report = {"name": self._name, "batch_size": self._batch_size, **self.evaluations.report()}
        if self.step < self.steps:
            report["stopped_early"] = True
        if self._pretraining_steps:
            report["pretraining_steps"] = self._pretraining_steps
        return report

    def state(self) -> dict[str, Any]:
        """Return all that a checkpoint must hold for `restore` to go on from here.

        The order of the rows, the learning rate and dropout follow from the seed and the step.
        """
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
        """Go back to the weights, optimizer and evaluations that a checkpoint's `state` holds."""
        self.prepare()
        # A checkpoint of 0.1.0 lacks `rows`, `losses` and `first_step`.
        self._take_over(state["evaluations"], state["best_weights"], state.get("rows"))
        self._set_weights(state["weights"])
        self._optimizer.optimizer.load_state_dict(state["optimizer"])
        self._losses, self._first_step = list(state.get("losses", [])), state.get("first_step", 0)

    def extend(self, report: dict[str, Any], kept_weights: dict[str, Tensor]) -> None:
        """Set training to continue after a finished run's last step, from its best weights with a new optimizer."""
        self.prepare()
        self._take_over(report["evaluations"], kept_weights, None)
        self._first_step = self.step

    def _chance_accuracy(self) -> float | None:
        """Return the accuracy that random guessing would have on the held-out rows.

        The result is None if no rows are held out, or unless the stage trains a newly initialized head.
        """
        if not (STAGES[self._name].needs_training and self._splits.held_out):
            return None
        return fmean(1 / len(row.options) for row in self._splits.held_out)

    def _encode_rows(self) -> None:
        """Tokenize this worker's share of the training, held-out and dev rows, and keep the results.

        The training rows are exchanged, so that every worker has them all.
        """
        splits, dist = self._splits, self._dist
        total = len(splits.train) + len(splits.held_out) + len(splits.dev)
        gathered = (dist.gather(self._encode_share(chunk, total)) for chunk in in_chunks(splits.train, dist))
        self._train.extend(by_row(chain.from_iterable(gathered), lambda encoding: encoding.question))
        for part, rows in (("held_out", splits.held_out), ("dev", splits.dev)):
            self._keys[part] = row_keys(rows)
            self._shares[part] = self._encode_share(list(map(with_lower_case_options, rows)), total)

    def _plan_steps(self) -> None:
        """Work out and store how many optimizer steps an epoch, the pretraining and the whole run take.

        It raises a `UsageError` if pretraining would take all the steps.
        """
        examples_per_row = len(self._stage.examples(self._train[0][0], Random(0)))
        self._epoch_steps = math.ceil(len(self._train) * examples_per_row / self._batch_size)
        self.steps = min(self._epoch_steps * self._epochs, self._recipe.max_steps or sys.maxsize)
        self._pretraining_steps = self._epoch_steps * self._recipe.pretraining_epochs
        if self.steps <= self._pretraining_steps:
            raise UsageError(
                f"Pretraining takes {self._pretraining_steps} steps, which leaves none for the questions. "
                "Raise --max-steps, or lower --pretraining-epochs."
            )

    def _evaluation_steps(self) -> set[int]:
        """Return the steps after which to evaluate. They are evenly spaced, and include the last step."""
        span = self.steps - self._first_step
        epochs = min(self._epochs, max(1, span / self._epoch_steps))
        count = min(span, max(1, round(epochs * self._recipe.evaluations_per_epoch)))
        return {self._first_step + math.ceil(span * number / count) for number in range(1, count + 1)}

    def _take_over(
        self, evaluations: list[dict[str, Any]], best_weights: dict[str, Tensor], rows: Sequence[RowResults] | None
    ) -> None:
        """Adopt an earlier run's evaluations and best weights, and load those weights into the model.

        `rows` holds the rows' results at the start and at the best step. Without it, both are measured again.
        """
        self.evaluations.made = [Evaluation(**evaluation) for evaluation in evaluations]
        self.best_weights = best_weights
        self.evaluations.at_start = rows[0] if rows else self._measure()[0]
        self._set_weights(best_weights)
        self.evaluations.at_best = rows[1] if rows else self._measure()[0]

    def _encode_share(self, questions: Sequence[Question], total: int) -> list[EncodedQuestion]:
        """Tokenize and return this worker's share of the questions, and report the progress towards `total` rows."""
        pieces = self._with_progress(self._dist.share(questions), "rows read", total)
        return [encoding for piece in pieces for encoding in self._stage.prepare(self._stage.read(piece))]

    def _with_progress(self, share: Collection[Any], unit: str, total: int) -> Iterator[list[Any]]:
        """Yield this worker's rows in pieces, and report the progress after each piece.

        The count covers all workers, on the assumption that the others keep pace with this one.
        """
        self._on_progress(unit, self._rows_done, total)
        for piece in chunks(share, _CPU_ROWS if self._stage.trainable.runtime.on_cpu else _GPU_ROWS):
            yield piece
            self._rows_done = min(total, self._rows_done + len(piece) * self._dist.size)
            self._on_progress(unit, self._rows_done, total)

    def _examples(self, epoch: int) -> Iterator[Any]:
        """Yield one epoch's training examples, in an order that follows from the seed and the epoch."""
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
                yield MultiGapExample.of([example for gap in gaps for example in self._stage.examples(gap, random)])

    def _batches(self, steps_done: int) -> Iterator[list[Any]]:
        """Yield the batches of all epochs, leaving out those of the steps that are done."""
        first_epoch, batches_done = divmod(steps_done, self._epoch_steps)
        for epoch in range(first_epoch, self._epochs):
            examples = self._examples(epoch)
            if epoch == first_epoch:
                examples = islice(examples, batches_done * self._batch_size, None)
            while batch := list(islice(examples, self._batch_size)):
                yield batch

    def _step(self, step: int, batch: list[Any]) -> float:
        """Take one optimizer step on the batch and return its loss, with dropout seeded by the step and the worker."""
        torch.manual_seed(Random(f"{self._recipe.seed} {step} {self._dist.rank}").getrandbits(32))
        self._stage.trainable.set_dropout(self._recipe.dropout)
        loss = self._optimizer.step(batch)
        if not math.isfinite(loss):
            raise RecamError(f"The loss of {self._name} is {loss} at step {step}. Lower --learning-rate.")
        return loss

    def _is_out_of_patience(self) -> bool:
        return self.evaluations.since_best(max(self._first_step, self._pretraining_steps)) == self._recipe.patience

    def _evaluate(self, step: int, loss: float | None) -> Evaluation:
        """Evaluate the present weights on the held-out and dev rows, and record and return the result.

        If the weights are the best so far, a copy of them is kept on the CPU.
        """
        rows, losses = self._measure()
        evaluation = Evaluation(step, loss, _accuracy(rows["held_out"]), losses["held_out"], _accuracy(rows["dev"]))
        self._losses = []
        if self.evaluations.add(evaluation, rows):
            self.best_weights = {name: weight.to("cpu", copy=True) for name, weight in self._weights().items()}
        return evaluation

    def _measure(self) -> tuple[RowResults, dict[str, float | None]]:
        """Score the held-out and dev rows on all workers, and return each row's result and each set's mean loss."""
        self._stage.trainable.set_dropout(False)
        results: RowResults = {}
        losses: dict[str, float | None] = {}
        self._rows_done = 0
        total = sum(map(len, self._keys.values()))
        for part, keys in self._keys.items():
            pieces = self._with_progress(self._shares[part], "rows evaluated", total)
            metrics = self._dist.gather([row for piece in pieces for row in self._stage.metrics(piece)])
            if not all(math.isfinite(row.loss) for row in metrics):
                raise RecamError(f"The {self._name} model gave scores that are not finite. Check its weights.")
            results[part] = {key: (float(row.accuracy), row.abstained) for key, row in zip(keys, metrics, strict=True)}
            losses[part] = fmean(row.loss for row in metrics) if metrics else None
        return results, losses

    def _weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._stage.trainable.trained_weights().items()}

    def _set_weights(self, values: dict[str, Tensor]) -> None:
        for name, weight in self._weights().items():
            weight.copy_(values[name])


def _accuracy(results: dict[str, tuple[float, bool]]) -> float | None:
    """Return the mean accuracy of the rows' results, or None if there are no rows."""
    return fmean(accuracy for accuracy, _ in results.values()) if results else None
