"""A run keeps count of how far it is, for `recam status`, and of where its workers' time went."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from recam.core.timings import STEPS, Step
from recam.storage.lease import Lease


class RunProgress:
    def __init__(self, lease: Lease, run_id: str) -> None:
        self._lease, self._run_id, self._since = lease, run_id, time.monotonic()
        self._rows, self._seconds = 0, dict.fromkeys(STEPS, 0.0)
        self.on_show: Callable[[str, int, int], None] = lambda phase, done, total: None
        self.show("planning")

    def show(self, phase: str, done: int = 0, total: int = 0) -> None:
        if not done:
            self._since = time.monotonic()
        left = round((time.monotonic() - self._since) * (total - done) / done) if done else None
        rows = {"done": done, "total": total, "seconds_left": left} if total else {}
        self._lease.progress = {"run": self._run_id, "phase": phase, **rows}
        if total:
            self.on_show(phase, done, total)

    def count_from(self, seconds_ago: float) -> None:
        """Restart the clock for the rate of a run's present phase at `seconds_ago`, when its first worker started."""
        self._since = time.monotonic() - seconds_ago

    def require_lease(self) -> None:
        self._lease.require()

    def add(self, rows: int, seconds: Mapping[Step, float]) -> None:
        self._rows += rows
        for step, spent in seconds.items():
            self._seconds[step] += spent

    @property
    def seconds(self) -> dict[str, Any]:
        """Return the seconds that all workers together spent on each activity, such as loading or tokenizing.

        The dict is empty if none has worked.
        """
        if not any(self._seconds.values()):
            return {}
        return {step: round(spent, 3) for step, spent in self._seconds.items()}

    def work(self, workers: int) -> dict[str, Any]:
        return {"rows": self._rows, "workers": workers, "seconds": self.seconds}
