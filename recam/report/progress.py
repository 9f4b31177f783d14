"""Show how far a job has come."""

import logging
import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from recam.report.terminal import duration

_LINE_SECONDS = 30

log = logging.getLogger(__name__)


class ProgressMeter:
    """A `ProgressMeter` shows a job's progress as a bar on a terminal, and elsewhere as a log line now and then."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self._bar = Progress(
            BarColumn(bar_width=30),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=2,
            disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
        )
        self._task = self._bar.add_task("starting the workers", total=None)
        self.restart()

    def __enter__(self) -> Self:
        if self.is_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_bar:
            self._bar.stop()

    @property
    def is_bar(self) -> bool:
        return not self._bar.disable

    def restart(self, done: int = 0, seconds_ago: float = 0) -> None:
        """Restart the progress meter's rate, counting from `done` units that were finished at `seconds_ago`."""
        self._logged = time.monotonic()
        self._started = self._logged - seconds_ago
        self._done_at_start = done

    def show(self, done: int, total: int) -> None:
        now = time.monotonic()
        text = f"{done:,} of {total:,} {self.unit}"
        if done > self._done_at_start and now > self._started:
            rate = (done - self._done_at_start) / (now - self._started)
            text += f", {rate:,.{1 if rate >= 1 else 2}f} a second, {duration((total - done) / rate)} left"
        self._bar.update(self._task, completed=done, total=total, description=text, refresh=self.is_bar)
        if not self.is_bar and now - self._logged >= _LINE_SECONDS:
            log.info("%s", text)
            self._logged = now
