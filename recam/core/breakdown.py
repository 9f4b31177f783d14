"""Where a run's answers are right and wrong, as tallies that add up across slices. So no report reads every row."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from recam.core.metrics import Calibration, accuracy_of, confidence_bin

ABSTAINED = "abstained"
LENGTH_BOUNDS = (100, 200, 400, 800)  # in words. The tallies are stored, so a change needs a new format.

Key = TypeVar("Key")


class Tally(NamedTuple):
    rows: int = 0
    labelled: int = 0
    correct: int = 0
    confidence: float = 0  # summed over the labelled rows
    with_top_words: int = 0
    covered: int = 0  # an option is among the top words

    @classmethod
    def total(cls, parts: Iterable["Tally"]) -> "Tally":
        return cls(*map(sum, zip(*parts, strict=True)))

    def describe(self) -> dict[str, Any]:
        return {"rows": self.rows, **accuracy_of(self.correct, self.labelled)}


class ByConfidence(NamedTuple):
    subtask: str
    branch: str
    bin: int


class ByLength(NamedTuple):
    subtask: str
    bin: int


@dataclass(frozen=True)
class Breakdown:
    by_confidence: list[tuple[ByConfidence, Tally]] = field(default_factory=list)
    by_length: list[tuple[ByLength, Tally]] = field(default_factory=list)
    surest_mistake: float | None = None  # its confidence, which tells whether a slice is worth opening

    @classmethod
    def of(cls, predictions: Iterable[Mapping[str, Any]]) -> "Breakdown":
        by_confidence, by_length, mistakes = [], [], []
        for row in predictions:
            tally, sureness = _tally(row), confidence_of(row)
            branch = row["decided_by"] or ABSTAINED
            by_confidence.append((ByConfidence(row["subtask"], branch, confidence_bin(sureness)), tally))
            by_length.append((ByLength(row["subtask"], bisect_right(LENGTH_BOUNDS, row["passage_words"])), tally))
            mistakes += [sureness] * is_mistake(row)
        return cls([*totals(by_confidence).items()], [*totals(by_length).items()], max(mistakes, default=None))

    @classmethod
    def total(cls, parts: Iterable["Breakdown"]) -> "Breakdown":
        parts = list(parts)
        return cls(
            [*totals(cell for part in parts for cell in part.by_confidence).items()],
            [*totals(cell for part in parts for cell in part.by_length).items()],
            max((part.surest_mistake for part in parts if part.surest_mistake is not None), default=None),
        )


def grouped(cells: Iterable[tuple[Key, Any]]) -> dict[Key, list[Any]]:
    """In the keys' order."""
    groups: dict[Any, list[Any]] = {}
    for key, value in cells:
        groups.setdefault(key, []).append(value)
    return {key: groups[key] for key in sorted(groups)}


def totals(cells: Iterable[tuple[Key, Tally]]) -> dict[Key, Tally]:
    return {key: Tally.total(tallies) for key, tallies in grouped(cells).items()}


def answered_by_confidence(cells: Iterable[tuple[ByConfidence, Tally]]) -> dict[int, Tally]:
    return totals((key.bin, tally) for key, tally in cells if key.branch != ABSTAINED and tally.labelled)


def calibration_error(cells: Iterable[tuple[ByConfidence, Tally]]) -> float | None:
    calibration = Calibration()
    for tally in answered_by_confidence(cells).values():
        calibration.add(tally.confidence / tally.labelled, tally.correct / tally.labelled, tally.labelled)
    return calibration.error


def confidence_of(row: Mapping[str, Any]) -> float:
    return 0 if row["prediction"] is None else row["probabilities"][row["prediction"]]


def is_mistake(row: Mapping[str, Any]) -> bool:
    return row["label"] not in (None, row["prediction"]) and not row["seen"]


def _tally(row: Mapping[str, Any]) -> Tally:
    labelled = row["label"] is not None and not row["seen"]
    covered = not set(map(str.casefold, row["top_words"])).isdisjoint(map(str.casefold, row["options"]))
    return Tally(
        1, labelled, labelled and not is_mistake(row), confidence_of(row) * labelled, bool(row["top_words"]), covered
    )
