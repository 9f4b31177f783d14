"""Give an interval to an accuracy that was stored without one."""

from typing import Any

from recam.core.metrics import wilson_interval


def with_wilson_interval(accuracy: float | None, rows: float) -> dict[str, Any]:
    """Return `accuracy` and its `ci95` on so many independent rows. Without rows, the interval is None."""
    if accuracy is None or not rows:
        return {"accuracy": accuracy, "ci95": None}
    return {"accuracy": accuracy, "ci95": list(wilson_interval(accuracy * rows, rows))}
