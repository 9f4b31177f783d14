"""Where a run's mistakes come from."""

from typing import Any

from recam.core.breakdown import ByConfidence, Tally, calibration_error, confidence_of, grouped
from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION
from recam.core.metrics import with_crossings
from recam.outputs.passages import with_passages
from recam.outputs.runs import FinishedRun

_SHOWN = ("source", "row", "id", "subtask", "question", "options", "label", "prediction", "decided_by", "top_words")

Cells = list[tuple[ByConfidence, Tally]]


def analyze(run: FinishedRun, shown: int, subtask: str | None = None, passages: bool = False) -> dict[str, Any]:
    """With the `shown` mistakes that the system was surest of."""
    by_subtask = grouped((cell[0].subtask, cell) for cell in run.breakdown.by_confidence)
    names = with_crossings({name: name for name in by_subtask}, run.settings)
    if subtask and subtask not in names:
        raise UsageError(f"The run has no subtask {subtask}. Choose from {', '.join(list(names)[:10])}.")
    subtask = subtask and names[subtask]
    by_subtask = {subtask: by_subtask[subtask]} if subtask else by_subtask
    described = {name: {**_describe(cells), "branches": _branches(cells)} for name, cells in by_subtask.items()}
    return {
        "format_version": FORMAT_VERSION,
        "subtasks": with_crossings(described, run.settings),
        "mistakes": [
            {
                **{name: row[name] for name in _SHOWN},
                "confidence": confidence_of(row) or None,
                "passage": row["passage"],
            }
            for row in with_passages(run, run.surest_mistakes(shown, subtask), passages)
        ],
    }


def _branches(cells: Cells) -> dict[str, Any]:
    return {branch: _describe(own) for branch, own in grouped((cell[0].branch, cell) for cell in cells).items()}


def _describe(cells: Cells) -> dict[str, Any]:
    tally = Tally.total(tally for _, tally in cells)
    coverage = tally.covered / tally.with_top_words if tally.with_top_words else None
    return {**tally.describe(), "top5_coverage": coverage, "calibration_error": calibration_error(cells)}
