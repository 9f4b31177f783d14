"""What a stage's evaluations show: which checkpoint to keep, when to stop, and whether training helped."""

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
_GAP_KEY = " gap "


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
    at_start: RowResults = field(default_factory=dict)
    at_best: RowResults = field(default_factory=dict)

    @property
    def best(self) -> Evaluation:
        """By held-out rows alone, and the last if there are none. An untrained head is never worth keeping."""
        candidates = self.made[self.is_new_head :] or self.made
        if candidates[0].held_out is None:
            return candidates[-1]
        return max(candidates, key=lambda evaluation: (evaluation.held_out, -(evaluation.held_out_loss or 0)))

    def add(self, evaluation: Evaluation, rows: RowResults) -> bool:
        """Whether it is the best so far."""
        self.made.append(evaluation)
        self.at_start = self.at_start or rows
        if self.best is evaluation:
            self.at_best = rows
        return self.best is evaluation

    def since_best(self, first_step: int) -> int:
        return sum(evaluation.step > max(self.best.step, first_step) for evaluation in self.made)

    def report(self) -> dict[str, Any]:
        report = {"evaluations": list(map(vars, self.made)), "kept_step": self.best.step, "helped": None}
        if not (after := self.at_best["held_out"]):
            return report
        gains: Counter[str] = Counter()  # by row, so that gaps which share a passage count as one
        for key, (before, _) in self.at_start["held_out"].items():
            gains[key.partition(_GAP_KEY)[0]] += (after[key][0] > before) - (after[key][0] < before)
        better, worse = sum(gain > 0 for gain in gains.values()), sum(gain < 0 for gain in gains.values())
        # One-sided, and corrected for the checkpoints among which these same rows chose.
        p_value = min(1.0, mcnemar(better, worse) / 2 * (len(self.made) - 1)) if better > worse else 1.0
        lowest, _ = wilson_interval(round(sum(right for right, _ in after.values())), len(after))
        at_chance = self.chance is not None and lowest <= self.chance
        verdict = {"helped": p_value < ALPHA and not at_chance, "p_value": p_value}
        return report | verdict | ({"chance": self.chance} if at_chance else {})


def row_keys(rows: Sequence[Question]) -> list[str]:
    """The same in every stage, and wherever the files lie when a run resumes."""
    copies: Counter[str] = Counter()
    keys = []
    for row in rows:
        if row.gaps:
            key = f"{digest([row.passage, row.text])}{_GAP_KEY}{row.gap_number}"
        else:
            key = digest([row.passage, row.text, row.options, row.label])
        copies[key] += 1
        keys.append(f"{key} {copies[key]}")
    return keys


def system_accuracy(stages: Sequence[RowResults]) -> dict[str, float | None]:
    """By part, where each row is answered by the first stage that does not abstain."""

    def accuracy(part: str, row: str) -> float:
        return next((right for right, abstained in (stage[part][row] for stage in stages) if not abstained), 0)

    return {part: fmean(accuracy(part, row) for row in rows) if rows else None for part, rows in stages[-1].items()}
