"""Give an interval to an accuracy that was stored without one."""

from typing import Any

from recam.core.metrics import wilson_interval


def with_wilson_interval(accuracy: float | None, rows: float) -> dict[str, Any]:
    """Return a dict of `accuracy` and, as `ci95`, its 95% Wilson interval on `rows` independent rows.

    Without rows, the interval is None.
    """
    if accuracy is None or not rows:
        return {"accuracy": accuracy, "ci95": None}
    return {"accuracy": accuracy, "ci95": list(wilson_interval(accuracy * rows, rows))}
