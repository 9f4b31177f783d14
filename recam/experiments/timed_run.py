"""What makes a scoring run a timed trial: a fixed placement, and a start that waits for every worker."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from recam.cluster import connection
from recam.cluster.placement import Placement
from recam.core.settings import ScoreSettings


class _Gate:
    def __init__(self, workers: int) -> None:
        self._missing, self._open, self._opened_at = workers, asyncio.Event(), 0.0

    async def arrive(self) -> None:
        self._missing -= 1
        if not self._missing:
            self._opened_at = time.time()
            self._open.set()
        await self._open.wait()

    async def opened_at(self) -> float:
        return self._opened_at


@dataclass
class Trial:
    placement: Placement
    simulated_rate: float | None  # rows a second of a stand-in that replaces the models
    settings: ScoreSettings | None  # in place of those that the job's flags would give
    gate: Any
    startup_seconds: float = 0
    seconds: float = 0

    def wait_for_all(self) -> None:
        """Ray would begin with the first worker that is ready, and the others' start would pass for slow work."""
        ray.get(self.gate.arrive.remote())


@contextmanager
def timed_trial(
    placement: Placement, simulated_rate: float | None = None, settings: ScoreSettings | None = None
) -> Iterator[Trial]:
    """Afterwards the trial holds the seconds until all workers were ready, and those from then to the end."""
    gate = ray.remote(_Gate).options(**connection.beside_driver()).remote(placement.workers)  # so it shares our clock
    trial, started = Trial(placement, simulated_rate, settings, gate), time.time()
    yield trial
    ended, opened = time.time(), ray.get(trial.gate.opened_at.remote())
    trial.startup_seconds, trial.seconds = opened - started, ended - opened
