"""Turn the records in history/ into the report's table and chart of runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from recam.report.intervals import with_wilson_interval

Record = dict[str, Any]


def trend(records: Sequence[Record], design_effects: Mapping[str, float], fingerprint: str) -> dict[str, Any]:
    """Return the history section of a scoring report: its runs, newest first, and a chart of their accuracy over time.

    It also has the last run that scored a row. `design_effects` has the subtasks to show. The chart leaves out runs
    with other settings, whose results have been overwritten.
    """
    runs = [_run(record, design_effects, fingerprint) for record in records]
    current = [run for run in runs if run["same_settings"]]
    charted = [run for run in current if run["new"].get("scored")]
    return {
        "runs": runs[::-1],
        "subtasks_with_accuracy": [name for name in design_effects if any(name in run["accuracies"] for run in runs)],
        "last_work": next((run for run in reversed(current) if run["rate"]), None),
        "chart": _chart(charted, list(design_effects)) if len(charted) > 1 else None,
    }


def _run(record: Record, design_effects: Mapping[str, float], fingerprint: str) -> dict[str, Any]:
    rows, new = record.get("rows", {}), record.get("new", {})
    newly_published = rows.get("scored", 0) - rows.get("reused", 0)
    worked = newly_published or record.get("work", {}).get("rows", 0)  # a run whose rows are held has worked too
    accuracies = {}
    for name, figures in new.get("subtasks", {}).items():
        if name in design_effects and figures["accuracy"] is not None:
            # A record has no design effect, so that of the subtask's published rows stands in.
            independent_rows = figures.get("labelled", 0) / design_effects[name]
            accuracies[name] = with_wilson_interval(figures["accuracy"], independent_rows)
    return {
        "started": record["started"].replace("T", " ")[:16],
        "status": record["status"].replace("_", " "),
        "error": record.get("error"),
        "seconds": record["seconds"],
        "worked": worked,
        "lost": record.get("lost", {}),
        "rate": worked / record["seconds"] if record["seconds"] else 0,
        "new": new,
        "accuracies": accuracies,
        "same_settings": record.get("fingerprint", fingerprint) == fingerprint,
    }


def _chart(runs: Sequence[dict[str, Any]], subtasks: Sequence[str]) -> dict[str, Any] | None:
    """Return the lines and axis ticks of a chart of each subtask's accuracy or confidence over the scoring runs.

    Coordinates are percentages, from the chart's top left. The result is None if there is no point to draw.
    """
    lines = [line for name in subtasks if (line := _line(runs, name))["points"]]
    if not lines:
        return None
    points = [point for line in lines for point in line["points"]]
    shares = [share for point in points for share in (point["share"], *point["ci95"])]
    low = min(0.9, math.floor(min(shares) * 10) / 10)
    high = max(low + 0.1, math.ceil(max(shares) * 10) / 10)

    def height(share: float) -> float:
        return round(100 * (high - share) / (high - low), 1)

    for point in points:
        point["y"] = height(point["share"])
        point["whisker"] = list(map(height, point["ci95"]))
    measures = " or ".join(sorted({line["measure"] for line in lines}))
    return {
        "y_title": measures.capitalize(),
        "y_ticks": [f"{share:.0%}" for share in (low, (low + high) / 2, high)],
        "x_ticks": [runs[0]["started"], runs[-1]["started"]],
        "lines": lines,
    }


def _line(runs: Sequence[dict[str, Any]], subtask: str) -> dict[str, Any]:
    """Return one subtask's line for the chart of scoring runs, with a point for its accuracy on each run's new rows.

    If fewer than two runs had labels, the points show its mean confidence instead.
    """
    has_labels = sum(subtask in run["accuracies"] for run in runs) > 1
    points = []
    for place, run in enumerate(runs):
        if has_labels:
            figures = run["accuracies"].get(subtask, {})
            share, bounds = figures.get("accuracy"), figures.get("ci95")
        else:
            share, bounds = run["new"]["subtasks"].get(subtask, {}).get("confidence"), None
        if share is not None:
            x = round(100 * place / (len(runs) - 1), 1)
            points.append({"x": x, "share": share, "ci95": bounds or [], "started": run["started"]})
    return {"subtask": subtask, "measure": "accuracy" if has_labels else "confidence", "points": points}
