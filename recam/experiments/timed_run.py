"""What makes a scoring run a timed one: a fixed placement, and a start that waits for every worker."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from recam.cluster import connection
from recam.cluster.placement import Placement


class _Barrier:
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
class TimedRun:
    placement: Placement
    barrier: Any
    startup_seconds: float = 0
    seconds: float = 0

    def wait_for_all(self) -> None:
        """Ray would begin with the first worker that is ready, and the others' start would pass for slow work."""
        ray.get(self.barrier.arrive.remote())


@contextmanager
def timed_run(placement: Placement) -> Iterator[TimedRun]:
    """Afterwards it holds the seconds until all workers were ready, and those from then to the end."""
    barrier = (
        ray.remote(_Barrier).options(**connection.on_driver_node()).remote(placement.workers)
    )  # so it shares our clock
    timed, started = TimedRun(placement, barrier), time.time()
    yield timed
    ended, opened = time.time(), ray.get(timed.barrier.opened_at.remote())
    timed.startup_seconds, timed.seconds = opened - started, ended - opened
