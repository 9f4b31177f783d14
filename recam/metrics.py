"""Counts that add up across slices, and the accuracies derived from them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from recam.settings import ScoreSettings

FORMAT_VERSION = 1
CROSSINGS = {("1", "2"): "3-1", ("2", "1"): "3-2"}  # (trained on, scored on)
_COUNTERS = ("scored", "labelled", "correct", "answered", "answered_labelled")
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

    def accuracy(self, subtask: str) -> float | None:
        return self.correct[subtask] / self.labelled[subtask] if self.labelled[subtask] else None

    def mean_confidence(self, subtask: str) -> float | None:
        return self.confidence.get(subtask, 0) / self.scored[subtask] if self.scored[subtask] else None

    def record(self, subtask: str, label: int | None, prediction: int | None, confidence: float = 0) -> None:
        self.scored[subtask] += 1
        self.confidence[subtask] = self.confidence.get(subtask, 0) + confidence
        self.answered[subtask] += prediction is not None
        if label is not None:
            self.answered_labelled[subtask] += prediction is not None
            self.labelled[subtask] += 1
            self.correct[subtask] += prediction == label

    def since(self, earlier: "Counts") -> "Counts":
        """The rows that these counts have gained."""
        confidence = {name: total - earlier.confidence.get(name, 0) for name, total in self.confidence.items()}
        gained = {name: getattr(self, name) - getattr(earlier, name) for name in _COUNTERS}
        return Counts(rejected=max(0, self.rejected - earlier.rejected), confidence=confidence, **gained)

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        total = cls()
        for part in parts:
            for name in _COUNTERS:
                getattr(total, name).update(getattr(part, name))
            total.rejected += part.rejected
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


def summarize_counts(counts: Counts, reused: int, settings: ScoreSettings) -> dict[str, Any]:
    """The content of metrics.json."""
    subtasks = {
        subtask: {"scored": scored, **accuracy_of(counts.correct[subtask], counts.labelled[subtask])}
        for subtask, scored in counts.scored.items()
    }
    if settings.min_confidence or counts.answered.total() < counts.scored.total():
        for name, subtask in subtasks.items():
            coverage = round(counts.answered[name] / counts.scored[name], 4)
            accuracy = accuracy_of(counts.correct[name], counts.answered_labelled[name])
            subtask["answered"] = {"rows": counts.answered[name], "coverage": coverage, **accuracy}
    for (trained_on, scored_on), crossing in CROSSINGS.items():
        system = settings.system_for(scored_on)
        if scored_on in subtasks and system and system.trained_on == (trained_on,):
            subtasks.setdefault(crossing, subtasks[scored_on])
    scored = counts.scored.total()
    return {
        "format_version": FORMAT_VERSION,
        "rows": {
            "read": scored + counts.rejected,
            "scored": scored,
            "rejected": counts.rejected,
            "reused": reused,
        },
        "subtasks": dict(sorted(subtasks.items())),
    }
