"""The runs in history/, as the report shows them."""

import math
from collections.abc import Sequence
from typing import Any

Record = dict[str, Any]


def trend(records: Sequence[Record], subtasks: Sequence[str], fingerprint: str) -> dict[str, Any]:
    """The chart leaves out runs with other settings, whose results have been overwritten."""
    runs = [_run(record, fingerprint) for record in records]
    own = [run for run in runs if run["same_settings"]]
    charted = [run for run in own if run["new"].get("scored")]
    return {
        "runs": runs[::-1],
        "last_work": next((run for run in reversed(own) if run["rate"]), None),
        "chart": _chart(charted, subtasks) if len(charted) > 1 else None,
    }


def _run(record: Record, fingerprint: str) -> dict[str, Any]:
    rows = record.get("rows", {})
    worked = rows.get("scored", 0) - rows.get("reused", 0)
    return {
        "started": record["started"].replace("T", " ")[:16],
        "status": record["status"].replace("_", " "),
        "error": record.get("error"),
        "seconds": record["seconds"],
        "worked": worked,
        "lost": record.get("lost", {}),
        "rate": worked / record["seconds"] if record["seconds"] else 0,
        "new": record.get("new", {}),
        "same_settings": record.get("fingerprint", fingerprint) == fingerprint,
    }


def _chart(runs: Sequence[dict[str, Any]], subtasks: Sequence[str]) -> dict[str, Any] | None:
    """Each subtask's accuracy on each run's new rows, or its mean confidence if fewer than two runs had labels."""
    lines = []
    for name in subtasks:
        nights = {
            place: run["new"]["subtasks"][name] for place, run in enumerate(runs) if name in run["new"]["subtasks"]
        }
        measure = "accuracy" if sum(night["accuracy"] is not None for night in nights.values()) > 1 else "confidence"
        if values := {place: night[measure] for place, night in nights.items() if night[measure] is not None}:
            lines.append((name, measure, values))
    if not lines:
        return None
    shares = [share for _, _, values in lines for share in values.values()]
    low = min(0.9, math.floor(min(shares) * 10) / 10)
    high = max(low + 0.1, math.ceil(max(shares) * 10) / 10)

    def point(place: int, share: float) -> dict[str, Any]:
        x, y = place / (len(runs) - 1), (high - share) / (high - low)
        return {"x": round(100 * x, 1), "y": round(100 * y, 1), "share": share, "started": runs[place]["started"]}

    return {
        "low": low,
        "high": high,
        "first": runs[0]["started"],
        "last": runs[-1]["started"],
        "lines": [
            {"subtask": name, "measure": measure, "points": [point(*value) for value in values.items()]}
            for name, measure, values in lines
        ],
    }
