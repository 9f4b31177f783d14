"""Tally where a run's answers are right and wrong. The tallies add up across slices, so no report reads every row."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from recam.core.metrics import Calibration, accuracy_of, confidence_bin
from recam.core.records import group_by

ABSTAINED = "abstained"
LENGTH_BOUNDS = (100, 200, 400, 800)  # in words. The tallies are stored, so a change needs a new format.
MOST_VALUES = 50  # of a kept column in one shard. With more, it is not tallied.
_LONGEST_VALUE = 200  # characters

Key = TypeVar("Key")


class Tally(NamedTuple):
    """A `Tally` counts the predictions in one bin of confidence or of passage length."""

    rows: int = 0
    labelled: int = 0
    correct: int = 0
    confidence: float = 0  # summed over the labelled rows
    with_top_words: int = 0
    covered: int = 0  # an option is among the top words

    @classmethod
    def total(cls, parts: Iterable["Tally"]) -> "Tally":
        return cls(*map(sum, zip(*parts, strict=True)))

    def describe(self, design_effect: float) -> dict[str, Any]:
        return {"rows": self.rows, **accuracy_of(self.correct, self.labelled, design_effect)}


class Group(NamedTuple):
    """A `Group` counts the predictions that share one value of a column."""

    rows: int = 0
    labelled: int = 0
    correct: int = 0
    confidence: float = 0  # summed over all rows

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Group":
        """Return the counts for a group of one prediction: whether it is labelled and correct, and its confidence."""
        if not _counts_for_accuracy(row):
            return cls(rows=1, confidence=confidence_of(row))
        return cls(rows=1, labelled=1, correct=int(not is_mistake(row)), confidence=confidence_of(row))

    def plus(self, other: "Group") -> "Group":
        return Group(*map(sum, zip(self, other, strict=True)))  # type: ignore[arg-type]

    def describe(self, design_effect: float) -> dict[str, Any]:
        confidence = round(self.confidence / self.rows, 4)
        return {"rows": self.rows, **accuracy_of(self.correct, self.labelled, design_effect), "confidence": confidence}


Groups = dict[str, Group]  # by the value as text, which is empty for a null


def add_groups(groups: Iterable[tuple[str, Group]], most: float) -> Groups | None:
    """Add up the prediction counts that belong to the same value of a column, and return the sums by value.

    Return None if there are over `most` values, or a value is too long for a name.
    """
    sums: Groups = {}
    for value, group in groups:
        sums[value] = sums.get(value, Group()).plus(group)
        if len(sums) > most or len(value) > _LONGEST_VALUE:
            return None
    return sums


def describe_groups(groups: Groups, design_effect: float) -> dict[str, dict[str, Any]]:
    """Return the rows, accuracy and mean confidence for each value of a column, in natural order (9 before 10)."""
    order = sorted(groups, key=lambda value: re.sub(r"\d+", lambda digits: digits[0].zfill(20), value))
    return {value: groups[value].describe(design_effect) for value in order}


class ByConfidence(NamedTuple):
    subtask: str
    branch: str
    bin: int


class ByLength(NamedTuple):
    subtask: str
    bin: int


@dataclass(frozen=True)
class Breakdown:
    """A `Breakdown` holds the tallies of some predictions by confidence, by passage length and by kept column."""

    by_confidence: list[tuple[ByConfidence, Tally]] = field(default_factory=list)
    by_length: list[tuple[ByLength, Tally]] = field(default_factory=list)
    surest_mistake: float | None = None  # its confidence, which tells whether a slice is worth opening
    by_column: dict[str, Groups | None] = field(default_factory=dict)

    @classmethod
    def of(cls, predictions: Sequence[Mapping[str, Any]], kept: Mapping[str, Iterable[str]]) -> "Breakdown":
        """Count predictions and right answers by confidence, by passage length and by each copied input column.

        The result also has the highest confidence of a mistake. `kept` maps each such column to its values, in the
        order of the predictions.
        """
        groups = list(map(Group.of, predictions)) if kept else []
        by_column = {name: add_groups(zip(values, groups, strict=True), MOST_VALUES) for name, values in kept.items()}
        by_confidence, by_length, mistakes = [], [], []
        for row in predictions:
            tally, confidence = _tally(row), confidence_of(row)
            branch = row["decided_by"] or ABSTAINED
            by_confidence.append((ByConfidence(row["subtask"], branch, confidence_bin(confidence)), tally))
            by_length.append((ByLength(row["subtask"], bisect_right(LENGTH_BOUNDS, row["passage_words"])), tally))
            if is_mistake(row):
                mistakes.append(confidence)
        return cls(
            [*totals(by_confidence).items()], [*totals(by_length).items()], max(mistakes, default=None), by_column
        )

    @classmethod
    def total(cls, parts: Iterable["Breakdown"], most_values: int = MOST_VALUES) -> "Breakdown":
        parts = list(parts)
        by_column: dict[str, Groups | None] = {}
        for name, of_parts in grouped(column for part in parts for column in part.by_column.items()).items():
            if None in of_parts:  # a part could not tally this column, so the sum would be wrong
                by_column[name] = None
            else:
                by_column[name] = add_groups((item for groups in of_parts for item in groups.items()), most_values)
        return cls(
            [*totals(cell for part in parts for cell in part.by_confidence).items()],
            [*totals(cell for part in parts for cell in part.by_length).items()],
            max((part.surest_mistake for part in parts if part.surest_mistake is not None), default=None),
            by_column,
        )


def grouped(cells: Iterable[tuple[Key, Any]]) -> dict[Key, list[Any]]:
    """Collect the values of (key, value) pairs into a list for each key, sorted by key."""
    return {key: [value for _, value in pairs] for key, pairs in sorted(group_by(cells, lambda cell: cell[0]).items())}


def totals(cells: Iterable[tuple[Key, Tally]]) -> dict[Key, Tally]:
    """Add up the prediction counts that share a key, and return the sums in a dict that is sorted by key."""
    return {key: Tally.total(tallies) for key, tallies in grouped(cells).items()}


def answered_by_confidence(cells: Iterable[tuple[ByConfidence, Tally]]) -> dict[int, Tally]:
    """Add up the prediction counts for each bin of confidence, leaving out abstentions and unlabelled counts."""
    return totals((key.bin, tally) for key, tally in cells if key.branch != ABSTAINED and tally.labelled)


def calibration_error(cells: Iterable[tuple[ByConfidence, Tally]]) -> float | None:
    """Return the expected calibration error of the answered, labelled rows, or None if there are none."""
    calibration = Calibration()
    for tally in answered_by_confidence(cells).values():
        calibration.add(tally.confidence / tally.labelled, tally.correct / tally.labelled, tally.labelled)
    return calibration.error


def confidence_of(row: Mapping[str, Any]) -> float:
    return 0 if row["prediction"] is None else row["probabilities"][row["prediction"]]


def is_mistake(row: Mapping[str, Any]) -> bool:
    """Return whether a labelled row, which was not seen in training, got a wrong answer or none."""
    return row["label"] not in (None, row["prediction"]) and not row["seen"]


def _counts_for_accuracy(row: Mapping[str, Any]) -> bool:
    return row["label"] is not None and not row["seen"]


def _tally(row: Mapping[str, Any]) -> Tally:
    labelled = _counts_for_accuracy(row)
    correct = labelled and not is_mistake(row)
    confidence = confidence_of(row) if labelled else 0.0
    covered = not set(map(str.casefold, row["top_words"])).isdisjoint(map(str.casefold, row["options"]))
    return Tally(1, labelled, correct, confidence, bool(row["top_words"]), covered)
