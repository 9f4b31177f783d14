"""This module compares two runs on the same rows, row by row."""

import heapq
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from operator import itemgetter
from typing import Any

from recam.core.breakdown import confidence_of
from recam.core.errors import GateError, UsageError
from recam.core.formats import FORMAT_VERSION
from recam.core.metrics import GapPairs, accuracy_of, with_crossings
from recam.core.significance import ALPHA, mcnemar, paired_design_effect, paired_interval
from recam.outputs.predictions import PredictionRow
from recam.outputs.runs import FinishedRun

_SAME_ROW = ("question", "options", "passage_words")
_COMPARED = (*_SAME_ROW, "source", "id", "label", "prediction", "answer", "probabilities")


@dataclass
class _PairCounts:
    """A `_PairCounts` counts how two runs' predictions for the same rows agree and differ."""

    rows: int = 0
    changed: int = 0
    labelled: int = 0
    both_right: int = 0
    fixed: int = 0  # right in the second run alone
    broken: int = 0  # right in the first run alone
    squared_gains: int = 0  # summed over the rows, each with all its gaps
    gap_pairs: tuple[GapPairs, GapPairs] = (GapPairs(), GapPairs())  # of each run

    def add(self, gaps: Sequence[tuple[PredictionRow, PredictionRow]]) -> None:
        """Add one row to the running comparison of two runs, given both runs' predictions for each of its gaps.

        It counts the answers that changed, and those that the second run fixed or broke.
        """
        labelled = both_right = fixed = broken = 0
        for a, b in gaps:
            if a["prediction"] != b["prediction"]:
                self.changed += 1
            if a["label"] is None or a["seen"] or b["seen"]:
                continue
            labelled += 1
            was_right, is_right = a["prediction"] == a["label"], b["prediction"] == b["label"]
            if was_right and is_right:
                both_right += 1
            elif is_right:
                fixed += 1
            elif was_right:
                broken += 1
        self.rows += len(gaps)
        self.labelled += labelled
        self.both_right += both_right
        self.fixed += fixed
        self.broken += broken
        self.squared_gains += (fixed - broken) ** 2
        if labelled > 1:
            self.gap_pairs = (
                GapPairs.total([self.gap_pairs[0], GapPairs.of_row(labelled, both_right + broken)]),
                GapPairs.total([self.gap_pairs[1], GapPairs.of_row(labelled, both_right + fixed)]),
            )

    def describe(self) -> dict[str, Any]:
        def accuracy(correct: int, pairs: GapPairs) -> dict[str, Any]:
            return accuracy_of(correct, self.labelled, pairs.design_effect(correct, self.labelled))

        effect = paired_design_effect(self.squared_gains, self.fixed + self.broken)
        p_value = mcnemar(self.fixed, self.broken, effect)
        bounds = paired_interval(self.fixed / effect, self.broken / effect, self.labelled / effect)
        test = {
            "difference": round((self.fixed - self.broken) / (self.labelled or 1), 4),
            "ci95": [round(bound, 4) for bound in bounds],
            "p_value": p_value,
            "significant": p_value < ALPHA,
        }
        return {
            **{name: getattr(self, name) for name in ("rows", "changed", "fixed", "broken")},
            "a": accuracy(self.both_right + self.broken, self.gap_pairs[0]),
            "b": accuracy(self.both_right + self.fixed, self.gap_pairs[1]),
            **(test if self.labelled else dict.fromkeys(test)),
        }


def compare(
    first: FinishedRun, second: FinishedRun, shown: int, note_change: Callable[[dict[str, Any]], object]
) -> dict[str, Any]:
    """Return two runs' accuracies and a paired test of their difference for each subtask, and `shown` changed rows.

    `note_change` is called with every row whose answer changed.
    """
    subtasks: dict[str, _PairCounts] = defaultdict(_PairCounts)
    unpaired = {"only_in_a": 0, "only_in_b": 0, "differing_input": 0}
    changes: list[dict[str, Any]] = []
    overall = _PairCounts()

    def paired() -> Iterator[tuple[PredictionRow, PredictionRow]]:
        for a, b in side_by_side(first, second):
            if not a or not b:
                unpaired["only_in_a" if a else "only_in_b"] += 1
            elif not is_same_row(a, b):
                unpaired["differing_input"] += 1
            else:
                if a["label"] is None:  # either run's label serves for both
                    a["label"] = b["label"]
                else:
                    b["label"] = a["label"]
                yield a, b

    for _, of_row in groupby(paired(), lambda pair: (pair[0]["source"], pair[0]["row"])):
        gaps = list(of_row)
        subtasks[gaps[0][0]["subtask"]].add(gaps)
        overall.add(gaps)
        for a, b in gaps:
            if a["prediction"] != b["prediction"]:
                change = _change(a, b)
                note_change(change)
                if len(changes) < shown:
                    changes.append(change)
    if not subtasks:
        cause = (
            "Their rows differ in text or label" if unpaired["differing_input"] else "No file has the same name in both"
        )
        raise UsageError(f"{first.folder} and {second.folder} have no scored row in common. {cause}.")
    described = {name: pairs.describe() for name, pairs in subtasks.items()}
    return {
        "format_version": FORMAT_VERSION,
        "a": first.folder,
        "b": second.folder,
        "subtasks": with_crossings(described, first.settings, second.settings),
        **({"overall": overall.describe()} if len(subtasks) > 1 else {}),
        "unpaired": unpaired,
        "changes": changes,
    }


def is_same_row(a: PredictionRow, b: PredictionRow) -> bool:
    """Return whether two predictions are for the same question, options and passage length, and no labels conflict."""
    return all(a[name] == b[name] for name in _SAME_ROW) and len({a["label"], b["label"]} - {None}) < 2


def require_no_worse(comparison: dict[str, Any]) -> None:
    """Raise GateError if the second run is significantly worse on any subtask, or UsageError if none was tested."""
    tested = {name: figures for name, figures in comparison["subtasks"].items() if figures["p_value"] is not None}
    if not tested:
        message = "--fail-if-worse has nothing to judge, since the runs share no labelled row."
        raise UsageError(message).with_result(comparison)
    worse = [
        name for name, figures in tested.items() if figures["significant"] and figures["broken"] > figures["fixed"]
    ]
    if worse:
        raise GateError(f"B is significantly worse than A on subtask {' and '.join(worse)}.").with_result(comparison)


def side_by_side(
    first: FinishedRun, second: FinishedRun
) -> Iterator[tuple[PredictionRow | None, PredictionRow | None]]:
    """Yield two runs' predictions in pairs, by file, row and gap, with None where a run lacks that one."""
    lengths = _prefix_lengths(first.sources, second.sources)

    def keyed(side: int, run: FinishedRun) -> Iterator[tuple[tuple[str, int, int], int, PredictionRow]]:
        rows = run.predictions(columns=_COMPARED)
        return (((row["source"][lengths[side] :], row["row"], row["gap_number"] or 0), side, row) for row in rows)

    for _, same in groupby(heapq.merge(keyed(0, first), keyed(1, second), key=itemgetter(0)), itemgetter(0)):
        sides = {side: row for _, side, row in same}
        yield sides.get(0), sides.get(1)


def _prefix_lengths(first: list[str], second: list[str]) -> tuple[int, int]:
    """Return how many leading characters to cut from each of two runs' input paths so that most of them pair up.

    One run's corpus may be a copy of the other's, in another folder.
    """
    if len(first) == len(second) == 1:
        return len(first[0]), len(second[0])
    if not set(first).isdisjoint(second):
        return 0, 0

    def without_folders(sources: list[str]) -> dict[int, set[str]]:
        shared = os.path.commonprefix(sources)  # noqa: RUF071 (URIs are no paths)
        lengths = [0, *(place + 1 for place, character in enumerate(shared) if character == "/")]
        return {length: {source[length:] for source in sources} for length in lengths}

    a, b = without_folders(first), without_folders(second)
    return max(product(a, b), key=lambda lengths: len(a[lengths[0]] & b[lengths[1]]))


def _change(a: PredictionRow, b: PredictionRow) -> dict[str, Any]:
    answers = {
        side: {"prediction": row["prediction"], "answer": row["answer"], "confidence": confidence_of(row) or None}
        for side, row in (("a", a), ("b", b))
    }
    return {
        name: a[name] for name in ("source", "row", "gap_number", "id", "subtask", "question", "options", "label")
    } | answers
