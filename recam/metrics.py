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


@dataclass
class Counts:
    """Rows per subtask, and the rejected ones, which may have no subtask."""

    scored: Counter[str] = field(default_factory=Counter)
    labelled: Counter[str] = field(default_factory=Counter)
    correct: Counter[str] = field(default_factory=Counter)
    rejected: int = 0
    confidence: dict[str, float] = field(default_factory=dict)  # the sum of the chosen options' probabilities

    def accuracy(self, subtask: str) -> float | None:
        return self.correct[subtask] / self.labelled[subtask] if self.labelled[subtask] else None

    def mean_confidence(self, subtask: str) -> float | None:
        return self.confidence.get(subtask, 0) / self.scored[subtask] if self.scored[subtask] else None

    def record(self, subtask: str, label: int | None, prediction: int | None, confidence: float = 0) -> None:
        self.scored[subtask] += 1
        self.confidence[subtask] = self.confidence.get(subtask, 0) + confidence
        if label is not None:
            self.labelled[subtask] += 1
            self.correct[subtask] += prediction == label

    def since(self, earlier: "Counts") -> "Counts":
        """The rows that these counts have gained."""
        confidence = {name: total - earlier.confidence.get(name, 0) for name, total in self.confidence.items()}
        gained = (self.scored - earlier.scored, self.labelled - earlier.labelled, self.correct - earlier.correct)
        return Counts(*gained, max(0, self.rejected - earlier.rejected), confidence)

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        total = cls()
        for part in parts:
            total.scored.update(part.scored)
            total.labelled.update(part.labelled)
            total.correct.update(part.correct)
            total.rejected += part.rejected
            for subtask, confidence in part.confidence.items():
                total.confidence[subtask] = total.confidence.get(subtask, 0) + confidence
        return total


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """The 95% Wilson score interval, which stays honest for few rows and near 0 or 1."""
    z = NormalDist().inv_cdf(0.975)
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
