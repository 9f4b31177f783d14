"""A stage's evaluations decide which checkpoint to keep, when to stop, and whether training helped."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from recam.core.digests import digest
from recam.core.metrics import wilson_interval
from recam.core.records import Question
from recam.core.significance import ALPHA, mcnemar

# Maps a part (held_out or dev) and a row's key to the row's accuracy and whether the stage abstained. It is made of
# plain types, since checkpoints hold it.
RowResults = dict[str, dict[str, tuple[float, bool]]]
_GAP_KEY = " gap "


@dataclass(frozen=True)
class Evaluation:
    """An `Evaluation` holds the accuracies on held-out and dev rows after one step, or None where there are no rows."""

    step: int
    loss: float | None  # the training loss since the last evaluation
    held_out: float | None
    held_out_loss: float | None
    dev: float | None


@dataclass
class Evaluations:
    """`Evaluations` are a stage's evaluations so far, with each row's results at the first and at the best one."""

    chance: float | None  # the held-out accuracy of guessing, if the stage starts from a new head
    is_new_head: bool
    made: list[Evaluation] = field(default_factory=list)
    at_start: RowResults = field(default_factory=dict)
    at_best: RowResults = field(default_factory=dict)

    @property
    def best(self) -> Evaluation:
        """Return the evaluation with the highest held-out accuracy, or the last one if no rows are held out."""
        candidates = self.made
        if self.is_new_head and len(self.made) > 1:
            candidates = self.made[1:]  # an untrained head is never worth keeping
        if candidates[0].held_out is None:
            return candidates[-1]
        return max(candidates, key=lambda evaluation: (evaluation.held_out, -(evaluation.held_out_loss or 0)))

    def add(self, evaluation: Evaluation, rows: RowResults) -> bool:
        """Record an evaluation and its rows' results, and return whether it is the best so far."""
        self.made.append(evaluation)
        if not self.at_start:
            self.at_start = rows
        is_best = self.best is evaluation
        if is_best:
            self.at_best = rows
        return is_best

    def since_best(self, first_step: int) -> int:
        """Return how many evaluations came after both the best one and `first_step`."""
        return sum(evaluation.step > max(self.best.step, first_step) for evaluation in self.made)

    def report(self) -> dict[str, Any]:
        """Return the evaluations, the step that is kept, and whether it beats the start by more than chance would."""
        report: dict[str, Any] = {
            "evaluations": list(map(vars, self.made)),
            "kept_step": self.best.step,
            "helped": None,
        }
        held_out = self.at_best["held_out"]
        if not held_out:
            return report
        better, worse = self._changed_rows()
        # The test is one-sided, and corrected for the number of checkpoints among which these same rows chose.
        p_value = min(1.0, mcnemar(better, worse) / 2 * (len(self.made) - 1)) if better > worse else 1.0
        correct = round(sum(accuracy for accuracy, _ in held_out.values()))
        lower_bound, _ = wilson_interval(correct, len(held_out))
        at_chance = self.chance is not None and lower_bound <= self.chance
        report |= {"helped": p_value < ALPHA and not at_chance, "p_value": p_value}
        if at_chance:
            report["chance"] = self.chance
        return report

    def _changed_rows(self) -> tuple[int, int]:
        """Return how many held-out rows are better, and how many worse, at the best evaluation than at the start."""
        gains: Counter[str] = Counter()  # by row, so that gaps which share a passage count as one
        for key, (before, _) in self.at_start["held_out"].items():
            row = key.partition(_GAP_KEY)[0]
            after, _ = self.at_best["held_out"][key]
            if after > before:
                gains[row] += 1
            elif after < before:
                gains[row] -= 1
        return sum(gain > 0 for gain in gains.values()), sum(gain < 0 for gain in gains.values())


def row_keys(rows: Sequence[Question]) -> list[str]:
    """Return a unique key for each row, made from its content.

    So a row has the same key in every stage, and wherever its file lies when a run resumes.
    """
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
    """Return a multi-stage system's accuracy on the held-out rows and on the dev rows, from its stages' results.

    A row is answered by the first stage that does not abstain.
    """

    def accuracy(part: str, row: str) -> float:
        for stage in stages:
            row_accuracy, abstained = stage[part][row]
            if not abstained:
                return row_accuracy
        return 0

    return {part: fmean(accuracy(part, row) for row in rows) if rows else None for part, rows in stages[-1].items()}
