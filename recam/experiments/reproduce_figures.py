"""Compute one figure of a reproduced table from the runs of its folds and seeds."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from recam.core.breakdown import confidence_of
from recam.core.metrics import Calibration, accuracy_of
from recam.outputs.runs import FinishedRun


class Part(NamedTuple):
    """A `Part` holds the answers that one fold and one seed contribute to a figure."""

    answers: list[tuple[float, bool]]  # each one's confidence, and whether it is right
    labelled: int
    run: str
    unchanged: list[str]  # the stages that kept their starting weights


def part_of(run: str, source: str, labels: Mapping[int, int], branch: str | None, unchanged: list[str]) -> Part:
    """Read a scoring run's answers to one file's labelled rows, and return each one's confidence and correctness.

    The result also counts those rows. Rows that the model was trained on are left out. With a `branch`, which names a
    stage, the answers of other stages count as abstentions.
    """
    rows = [row for row in FinishedRun.open(run).predictions() if row["source"] == source]
    unseen = labels.keys() - {row["row"] for row in rows if row["seen"]}
    answers = [
        (confidence_of(row), row["prediction"] == labels[row["row"]])
        for row in rows
        if row["row"] in unseen and row["prediction"] is not None and branch in (None, row["decided_by"])
    ]
    return Part(answers, len(unseen), run, unchanged)


def figure_of(by_seed: Sequence[Sequence[Part]]) -> dict[str, Any]:
    """Return the accuracy and calibration error for one cell of a paper's table, from its runs' answers.

    The answers are pooled over the folds, and the figures averaged over the seeds.
    """
    answers = [[answer for part in folds for answer in part.answers] for folds in by_seed]
    correct = [sum(is_right for _, is_right in seed_answers) for seed_answers in answers]
    labelled = sum(part.labelled for part in by_seed[0])
    figure = accuracy_of(round(fmean(correct)), labelled)
    if len(by_seed) > 1 and labelled:
        figure |= {"accuracy": round(fmean(correct) / labelled, 4), "deviation": round(stdev(correct) / labelled, 4)}
    errors = [error for error in map(_calibration_error, answers) if error is not None]
    parts = [part for folds in by_seed for part in folds]
    return {
        **figure,
        "calibration_error": round(fmean(errors), 4) if errors else None,
        "runs": [part.run for part in parts],
        "kept_starting_weights": sorted({stage for part in parts for stage in part.unchanged}),
    }


def _calibration_error(answers: Sequence[tuple[float, bool]]) -> float | None:
    calibration = Calibration()
    for confidence, is_right in answers:
        calibration.add(confidence, is_right)
    return calibration.error
