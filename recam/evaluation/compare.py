"""Two runs on the same rows, compared row by row."""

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
class _Pairs:
    rows: int = 0
    changed: int = 0
    labelled: int = 0
    both_right: int = 0
    fixed: int = 0  # right in the second run alone
    broken: int = 0
    squared_gains: int = 0  # summed over the rows, each with all its gaps
    gap_pairs: tuple[GapPairs, GapPairs] = (GapPairs(), GapPairs())  # of each run

    def add(self, gaps: Sequence[tuple[PredictionRow, PredictionRow]]) -> None:
        """Count the two runs' predictions for the gaps of one row."""
        labelled = right_in_a = right_in_b = 0
        for a, b in gaps:
            self.rows += 1
            self.changed += a["prediction"] != b["prediction"]
            if a["label"] is not None and not (a["seen"] or b["seen"]):
                was_right, is_right = a["prediction"] == a["label"], b["prediction"] == b["label"]
                labelled, right_in_a, right_in_b = labelled + 1, right_in_a + was_right, right_in_b + is_right
                self.both_right += was_right and is_right
                self.fixed += is_right and not was_right
                self.broken += was_right and not is_right
        self.labelled += labelled
        self.squared_gains += (right_in_b - right_in_a) ** 2
        if labelled > 1:
            self.gap_pairs = (
                GapPairs.total([self.gap_pairs[0], GapPairs.of_row(labelled, right_in_a)]),
                GapPairs.total([self.gap_pairs[1], GapPairs.of_row(labelled, right_in_b)]),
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
    """`note_change` gets every row whose answer changed, and the result has the first `shown`."""
    subtasks: dict[str, _Pairs] = defaultdict(_Pairs)
    unpaired = {"only_in_a": 0, "only_in_b": 0, "differing_input": 0}
    changes: list[dict[str, Any]] = []
    overall = _Pairs()

    def paired() -> Iterator[tuple[PredictionRow, PredictionRow]]:
        for a, b in side_by_side(first, second):
            if not a or not b:
                unpaired["only_in_a" if a else "only_in_b"] += 1
            elif not is_same_row(a, b):
                unpaired["differing_input"] += 1
            else:
                a["label"] = b["label"] = b["label"] if a["label"] is None else a["label"]
                yield a, b

    for _, of_row in groupby(paired(), lambda pair: (pair[0]["source"], pair[0]["row"])):
        gaps = list(of_row)
        subtasks[gaps[0][0]["subtask"]].add(gaps)
        overall.add(gaps)
        for a, b in gaps:
            if a["prediction"] != b["prediction"]:
                note_change(change := _change(a, b))
                changes += [change] * (len(changes) < shown)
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
    return all(a[name] == b[name] for name in _SAME_ROW) and len({a["label"], b["label"]} - {None}) < 2


def require_no_worse(comparison: dict[str, Any]) -> None:
    tested = {name: own for name, own in comparison["subtasks"].items() if own["p_value"] is not None}
    worse = [name for name, own in tested.items() if own["significant"] and own["broken"] > own["fixed"]]
    if worse or not tested:
        error = (
            GateError(f"B is significantly worse than A on subtask {' and '.join(worse)}.")
            if worse
            else UsageError("--fail-if-worse has nothing to judge, since the runs share no labelled row.")
        )
        raise error.with_result(comparison)


def side_by_side(
    first: FinishedRun, second: FinishedRun
) -> Iterator[tuple[PredictionRow | None, PredictionRow | None]]:
    lengths = _prefix_lengths(first.sources, second.sources)

    def keyed(side: int, run: FinishedRun) -> Iterator[tuple[tuple[str, int, int], int, PredictionRow]]:
        rows = run.predictions(columns=_COMPARED)
        return (((row["source"][lengths[side] :], row["row"], row["gap_number"] or 0), side, row) for row in rows)

    for _, same in groupby(heapq.merge(keyed(0, first), keyed(1, second), key=itemgetter(0)), itemgetter(0)):
        sides = {side: row for _, side, row in same}
        yield sides.get(0), sides.get(1)


def _prefix_lengths(first: list[str], second: list[str]) -> tuple[int, int]:
    """What to cut from each run's sources so that most pair up, since one corpus may be a copy of the other."""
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
