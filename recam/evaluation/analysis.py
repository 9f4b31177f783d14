"""This module shows where a run's mistakes come from."""

from typing import Any

from recam.core.breakdown import ByConfidence, Tally, calibration_error, confidence_of, grouped
from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION
from recam.core.metrics import with_crossings
from recam.outputs.passages import with_passages
from recam.outputs.runs import FinishedRun

_SHOWN = (
    "source",
    "row",
    "gap_number",
    "id",
    "subtask",
    "question",
    "options",
    "label",
    "prediction",
    "decided_by",
    "top_words",
)

Cells = list[tuple[ByConfidence, Tally]]


def analyze(run: FinishedRun, shown: int, subtask: str | None = None, passages: bool = False) -> dict[str, Any]:
    """Return a run's accuracy and calibration by subtask and deciding stage, and its `shown` surest mistakes."""
    by_subtask = grouped((cell[0].subtask, cell) for cell in run.breakdown.by_confidence)
    names = with_crossings({name: name for name in by_subtask}, run.settings)
    if subtask and subtask not in names:
        raise UsageError(f"The run has no subtask {subtask}. Choose from {', '.join(list(names)[:10])}.")
    if subtask:
        subtask = names[subtask]  # it may have been given by the name of its crossing
        by_subtask = {subtask: by_subtask[subtask]}
    described = {name: _with_branches(cells, run.counts.design_effect(name)) for name, cells in by_subtask.items()}
    overall = _with_branches(run.breakdown.by_confidence, run.counts.design_effect())
    return {
        "format_version": FORMAT_VERSION,
        "subtasks": with_crossings(described, run.settings),
        **({"overall": overall} if len(described) > 1 else {}),
        "mistakes": [
            {
                **{name: row[name] for name in _SHOWN},
                "confidence": confidence_of(row) or None,
                "passage": row["passage"],
            }
            for row in with_passages(run, run.surest_mistakes(shown, subtask), passages)
        ],
    }


def _with_branches(cells: Cells, design_effect: float) -> dict[str, Any]:
    """Return the accuracy, calibration and top-five coverage of some predictions, overall and by deciding stage.

    The figures for each stage of the system that decided answers are under `branches`.
    """
    by_branch = grouped((cell[0].branch, cell) for cell in cells)
    branches = {branch: _describe(branch_cells, design_effect) for branch, branch_cells in by_branch.items()}
    return {**_describe(cells, design_effect), "branches": branches}


def _describe(cells: Cells, design_effect: float) -> dict[str, Any]:
    tally = Tally.total(tally for _, tally in cells)
    coverage = tally.covered / tally.with_top_words if tally.with_top_words else None
    return {**tally.describe(design_effect), "top5_coverage": coverage, "calibration_error": calibration_error(cells)}
