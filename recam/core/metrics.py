"""Counts that add up across slices, and the accuracies derived from them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from recam.core.formats import RESULTS_FORMAT_VERSION, ScoreSettings

CROSSINGS = {("1", "2"): "3-1", ("2", "1"): "3-2"}  # (trained on, scored on)
_COUNTERS = ("scored", "labelled", "correct", "answered", "answered_labelled", "seen")
CONFIDENCE_BINS = 10
Z95 = NormalDist().inv_cdf(0.975)


@dataclass
class Counts:
    """Rows per subtask, and the rejected ones, which may have no subtask."""

    scored: Counter[str] = field(default_factory=Counter)
    labelled: Counter[str] = field(default_factory=Counter)
    correct: Counter[str] = field(default_factory=Counter)
    rejected: int = 0
    confidence: dict[str, float] = field(default_factory=dict)  # the sum of the chosen options' probabilities
    answered: Counter[str] = field(default_factory=Counter)  # all but the abstentions
    answered_labelled: Counter[str] = field(default_factory=Counter)
    seen: Counter[str] = field(default_factory=Counter)  # in training, so they add to no accuracy and no confidence
    truncated: int = 0
    without_passage: int = 0

    @property
    def rows(self) -> int:
        return self.scored.total() + self.rejected

    def accuracy(self, subtask: str) -> float | None:
        return self.correct[subtask] / self.labelled[subtask] if self.labelled[subtask] else None

    def mean_confidence(self, subtask: str) -> float | None:
        unseen = self.scored[subtask] - self.seen[subtask]
        return self.confidence.get(subtask, 0) / unseen if unseen else None

    def record(
        self, subtask: str, label: int | None, prediction: int | None, confidence: float = 0, seen: bool = False
    ) -> None:
        self.scored[subtask] += 1
        self.answered[subtask] += prediction is not None
        if seen:
            self.seen[subtask] += 1
            return
        self.confidence[subtask] = self.confidence.get(subtask, 0) + confidence
        if label is not None:
            self.answered_labelled[subtask] += prediction is not None
            self.labelled[subtask] += 1
            self.correct[subtask] += prediction == label

    def pooled(self, subtask: str) -> "Counts":
        """As if all rows were of `subtask`."""
        totals: dict[str, Any] = {name: Counter({subtask: getattr(self, name).total()}) for name in _COUNTERS}
        return Counts(rejected=self.rejected, confidence={subtask: sum(self.confidence.values())}, **totals)

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        total = cls()
        for part in parts:
            for name in _COUNTERS:
                getattr(total, name).update(getattr(part, name))  # which adds
            total.rejected += part.rejected
            total.truncated += part.truncated
            total.without_passage += part.without_passage
            for subtask, confidence in part.confidence.items():
                total.confidence[subtask] = total.confidence.get(subtask, 0) + confidence
        return total


class Calibration:
    """How far confidence is from accuracy, among answers of like confidence."""

    def __init__(self) -> None:
        self._answers, self._excess = 0, [0.0] * CONFIDENCE_BINS

    def add(self, confidence: float, accuracy: float, answers: int = 1) -> None:
        """One answer, or the means of several from one bin."""
        self._answers += answers
        self._excess[confidence_bin(confidence)] += (confidence - accuracy) * answers

    @property
    def error(self) -> float | None:
        """The expected calibration error, over bins of equal width."""
        return round(sum(map(abs, self._excess)) / self._answers, 4) if self._answers else None


def confidence_bin(confidence: float) -> int:
    return min(int(confidence * CONFIDENCE_BINS), CONFIDENCE_BINS - 1)


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """The 95% Wilson score interval, which stays honest for few rows and near 0 or 1."""
    z = Z95
    centre = (correct + z * z / 2) / (total + z * z)
    margin = z * math.sqrt(correct * (total - correct) / total + z * z / 4) / (total + z * z)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def accuracy_of(correct: int, labelled: int) -> dict[str, Any]:
    return {
        "labelled": labelled,
        "correct": correct,
        "accuracy": round(correct / labelled, 4) if labelled else None,
        "ci95": [round(bound, 4) for bound in wilson_interval(correct, labelled)] if labelled else None,
    }


def crossing_of(settings: ScoreSettings, subtask: str) -> str | None:
    """3-1 or 3-2, if the subtask's system was trained on the other one alone."""
    system = settings.system_for(subtask)
    return CROSSINGS.get((system.trained_on[0], subtask)) if system and len(system.trained_on) == 1 else None


def with_crossings(subtasks: dict[str, Any], *settings: ScoreSettings) -> dict[str, Any]:
    """Sorted, and with a subtask's figures also under the name of the crossing that it is for all of `settings`."""
    names = {name: {crossing_of(own, name) for own in settings} for name in subtasks}
    crossings = {
        crossing: subtasks[name] for name, own in names.items() for crossing in own if crossing and len(own) == 1
    }
    return dict(sorted((crossings | subtasks).items()))


def summarize_counts(counts: Counts, reused: int, settings: ScoreSettings) -> dict[str, Any]:
    """The content of metrics.json."""
    subtasks = {
        subtask: {"scored": scored, **accuracy_of(counts.correct[subtask], counts.labelled[subtask])}
        for subtask, scored in counts.scored.items()
    }
    for name, rows in counts.seen.items():
        subtasks[name]["seen"] = rows
    if settings.min_confidence or (counts.answered.total() < counts.scored.total() and not settings.summaries):
        for name, subtask in subtasks.items():
            coverage = round(counts.answered[name] / counts.scored[name], 4)
            accuracy = accuracy_of(counts.correct[name], counts.answered_labelled[name])
            subtask["answered"] = {"rows": counts.answered[name], "coverage": coverage, **accuracy}
    subtasks = with_crossings(subtasks, settings)
    scored = counts.scored.total()
    return {
        "format_version": RESULTS_FORMAT_VERSION,
        **({"sample": settings.limit} if settings.limit else {}),
        "rows": {
            "read": scored + counts.rejected,
            "scored": scored,
            "rejected": counts.rejected,
            "reused": reused,
            **({"seen": counts.seen.total()} if counts.seen else {}),
        },
        "subtasks": subtasks,
    }
