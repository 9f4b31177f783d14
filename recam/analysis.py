"""Where a run's mistakes come from. It holds counts and a few rows, whatever the number of predictions."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from recam.metrics import Calibration, accuracy_of

FORMAT_VERSION = 1
ABSTAINED = "abstained"
_SHOWN = ("source", "row", "id", "subtask", "question", "options", "label", "prediction", "decided_by", "top_words")


@dataclass
class _Tally:
    rows: int = 0
    labelled: int = 0
    correct: int = 0
    with_top_words: int = 0
    covered: int = 0
    calibration: Calibration = field(default_factory=Calibration)

    def add(self, row: dict[str, Any]) -> None:
        self.rows += 1
        self.labelled += row["label"] is not None
        self.correct += row["label"] is not None and row["label"] == row["prediction"]
        if row["label"] is not None and row["prediction"] is not None:
            self.calibration.add(row["probabilities"][row["prediction"]], row["label"] == row["prediction"])
        self.with_top_words += bool(row["top_words"])
        self.covered += not set(map(str.casefold, row["top_words"])).isdisjoint(map(str.casefold, row["options"]))

    def describe(self) -> dict[str, Any]:
        coverage = self.covered / self.with_top_words if self.with_top_words else None
        accuracy = accuracy_of(self.correct, self.labelled)
        return {"rows": self.rows, **accuracy, "top5_coverage": coverage, "calibration_error": self.calibration.error}


def analyze(predictions: Iterable[dict[str, Any]], shown: int) -> dict[str, Any]:
    """With the `shown` mistakes that the system was surest of."""
    subtasks: dict[str, _Tally] = defaultdict(_Tally)
    branches: dict[str, dict[str, _Tally]] = defaultdict(lambda: defaultdict(_Tally))

    def mistakes() -> Iterator[dict[str, Any]]:
        for row in predictions:
            subtasks[row["subtask"]].add(row)
            branches[row["subtask"]][row["decided_by"] or ABSTAINED].add(row)
            if row["label"] not in (None, row["prediction"]):
                confidence = None if row["prediction"] is None else row["probabilities"][row["prediction"]]
                yield {**{name: row[name] for name in _SHOWN}, "confidence": confidence}

    # With 0, nlargest would not read the rows at all.
    surest = heapq.nlargest(max(1, shown), mistakes(), key=lambda row: row["confidence"] or 0)[:shown]
    return {
        "format_version": FORMAT_VERSION,
        "subtasks": {
            name: {
                **tally.describe(),
                "branches": {branch: own.describe() for branch, own in sorted(branches[name].items())},
            }
            for name, tally in sorted(subtasks.items())
        },
        "mistakes": surest,
    }
