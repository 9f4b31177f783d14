"""Where a run's answers are right and wrong, as tallies that add up across slices. So no report reads every row."""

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
    """The rows that have one value in a column."""

    rows: int = 0
    labelled: int = 0
    correct: int = 0
    confidence: float = 0  # summed over all of them

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Group":
        labelled = row["label"] is not None and not row["seen"]
        return cls(1, int(labelled), int(labelled and not is_mistake(row)), confidence_of(row))

    def plus(self, other: "Group") -> "Group":
        return Group(*map(sum, zip(self, other, strict=True)))  # type: ignore[arg-type]

    def describe(self, design_effect: float) -> dict[str, Any]:
        confidence = round(self.confidence / self.rows, 4)
        return {"rows": self.rows, **accuracy_of(self.correct, self.labelled, design_effect), "confidence": confidence}


Groups = dict[str, Group]  # by the value as text, which is empty for a null


def add_groups(groups: Iterable[tuple[str, Group]], most: float) -> Groups | None:
    """None if there are more than `most` values, or one is too long to be a group's name."""
    sums: Groups = {}
    for value, group in groups:
        sums[value] = sums.get(value, Group()).plus(group)
        if len(sums) > most or len(value) > _LONGEST_VALUE:
            return None
    return sums


def describe_groups(groups: Groups, design_effect: float) -> dict[str, dict[str, Any]]:
    """In the order of the values, where 9 comes before 10."""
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
    by_confidence: list[tuple[ByConfidence, Tally]] = field(default_factory=list)
    by_length: list[tuple[ByLength, Tally]] = field(default_factory=list)
    surest_mistake: float | None = None  # its confidence, which tells whether a slice is worth opening
    by_column: dict[str, Groups | None] = field(default_factory=dict)

    @classmethod
    def of(cls, predictions: Sequence[Mapping[str, Any]], kept: Mapping[str, Iterable[str]]) -> "Breakdown":
        """`kept` has each kept column's values."""
        groups = list(map(Group.of, predictions)) if kept else []
        by_column = {name: add_groups(zip(own, groups, strict=True), MOST_VALUES) for name, own in kept.items()}
        by_confidence, by_length, mistakes = [], [], []
        for row in predictions:
            tally, sureness = _tally(row), confidence_of(row)
            branch = row["decided_by"] or ABSTAINED
            by_confidence.append((ByConfidence(row["subtask"], branch, confidence_bin(sureness)), tally))
            by_length.append((ByLength(row["subtask"], bisect_right(LENGTH_BOUNDS, row["passage_words"])), tally))
            mistakes += [sureness] * is_mistake(row)
        return cls(
            [*totals(by_confidence).items()], [*totals(by_length).items()], max(mistakes, default=None), by_column
        )

    @classmethod
    def total(cls, parts: Iterable["Breakdown"], most_values: int = MOST_VALUES) -> "Breakdown":
        parts = list(parts)
        by_column = {
            name: None if None in own else add_groups((one for groups in own for one in groups.items()), most_values)
            for name, own in grouped(column for part in parts for column in part.by_column.items()).items()
        }
        return cls(
            [*totals(cell for part in parts for cell in part.by_confidence).items()],
            [*totals(cell for part in parts for cell in part.by_length).items()],
            max((part.surest_mistake for part in parts if part.surest_mistake is not None), default=None),
            by_column,
        )


def grouped(cells: Iterable[tuple[Key, Any]]) -> dict[Key, list[Any]]:
    """In the keys' order."""
    return {key: [value for _, value in own] for key, own in sorted(group_by(cells, lambda cell: cell[0]).items())}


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
