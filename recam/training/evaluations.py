"""What a stage's evaluations show: which checkpoint to keep, when to stop, and whether training helped."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from recam.core.digests import digest
from recam.core.metrics import wilson_interval
from recam.core.records import Question
from recam.core.significance import ALPHA, mcnemar

# By part (held_out or dev) and row: its accuracy, and whether the stage abstained. Plain, since checkpoints hold it.
RowResults = dict[str, dict[str, tuple[float, bool]]]


@dataclass(frozen=True)
class Evaluation:
    """Accuracies after `step`, on held-out and dev rows; None where there are no such rows."""

    step: int
    loss: float | None  # the training loss since the last evaluation
    held_out: float | None
    held_out_loss: float | None
    dev: float | None


@dataclass
class Evaluations:
    chance: float | None  # the held-out accuracy of guessing, if the stage starts from a new head
    is_new_head: bool
    made: list[Evaluation] = field(default_factory=list)
    kept_step: int = 0
    at_start: RowResults = field(default_factory=dict)
    at_best: RowResults = field(default_factory=dict)

    @property
    def best(self) -> Evaluation:
        return next(evaluation for evaluation in self.made if evaluation.step == self.kept_step)

    def add(self, evaluation: Evaluation, rows: RowResults) -> bool:
        """Whether it is the best so far."""
        self.made.append(evaluation)
        self.at_start = self.at_start or rows
        if is_best := self._beats_best(evaluation, len(rows["held_out"])):
            self.kept_step, self.at_best = evaluation.step, rows
        return is_best

    def _beats_best(self, new: Evaluation, held_out_rows: int) -> bool:
        """Accuracies within a standard error of the highest may differ by luck, so there the loss decides.

        An untrained head is never worth keeping, and nothing is that does worse than other starting weights.
        """
        accuracies = [one.held_out or 0 for one in self.made[self.is_new_head :]]
        if not held_out_rows or len(accuracies) < 2:
            return True
        highest = max(accuracies)
        error = math.sqrt(highest * (1 - highest) / held_out_rows)
        lowest = max(highest - error, 0 if self.is_new_head else accuracies[0])

        def rank(one: Evaluation) -> tuple[bool, float]:
            return (one.held_out or 0) >= lowest, -(one.held_out_loss or 0)

        return rank(new) > rank(self.best)

    def since_progress(self, first_step: int) -> int:
        """The evaluations since one was kept, or more accurate than all before it."""
        most_accurate = max(self.made[self.is_new_head :] or self.made, key=lambda one: one.held_out or 0)
        return sum(evaluation.step > max(self.kept_step, most_accurate.step, first_step) for evaluation in self.made)

    def report(self) -> dict[str, Any]:
        report = {"evaluations": list(map(vars, self.made)), "kept_step": self.kept_step, "helped": None}
        if not (after := self.at_best["held_out"]):
            return report
        changes = [after[row][0] - before for row, (before, _) in self.at_start["held_out"].items()]
        better, worse = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
        # One-sided, and corrected for the checkpoints among which these same rows chose.
        p_value = min(1.0, mcnemar(better, worse) / 2 * (len(self.made) - 1)) if better > worse else 1.0
        lowest, _ = wilson_interval(round(sum(right for right, _ in after.values())), len(after))
        at_chance = self.chance is not None and lowest <= self.chance
        verdict = {"helped": p_value < ALPHA and not at_chance, "p_value": p_value}
        return report | verdict | ({"chance": self.chance} if at_chance else {})


def kept_by_0_1_0(made: Sequence[Evaluation], is_new_head: bool) -> int:
    """Its checkpoints hold the weights of the most accurate step, and do not say which that is."""
    candidates = made[is_new_head:] or made
    if candidates[0].held_out is None:
        return candidates[-1].step
    return max(candidates, key=lambda one: (one.held_out, -(one.held_out_loss or 0))).step


def row_keys(rows: Sequence[Question]) -> list[str]:
    """The same in every stage, and wherever the files lie when a run resumes."""
    copies: Counter[str] = Counter()
    keys = []
    for key in (digest([row.passage, row.text, row.options, row.label]) for row in rows):
        copies[key] += 1
        keys.append(f"{key} {copies[key]}")
    return keys


def system_accuracy(stages: Sequence[RowResults]) -> dict[str, float | None]:
    """By part, where each row is answered by the first stage that does not abstain."""

    def accuracy(part: str, row: str) -> float:
        return next((right for right, abstained in (stage[part][row] for stage in stages) if not abstained), 0)

    return {part: fmean(accuracy(part, row) for row in rows) if rows else None for part, rows in stages[-1].items()}
