"""Time a scoring run fairly, with a fixed placement and a clock that starts once every worker is ready."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Lock
from typing import Any

import ray

from recam.cluster import connection
from recam.cluster.placement import Node, Placement
from recam.core.formats import ScoreSettings, SystemSpec
from recam.core.options import ScoreOptions
from recam.core.records import Answer, Question
from recam.core.wording import counted
from recam.outputs.runs import FinishedRun
from recam.scoring.job import score_as_step
from recam.scoring.slice_tasks import Overrides
from recam.scoring.worker import ScoringWorker


class _Barrier:
    """A `_Barrier` is an actor that holds each worker back until all have arrived, and notes when they had."""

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
    """A `TimedRun` lets the workers of a run start together, and afterwards holds the run's seconds."""

    placement: Placement
    barrier: Any
    startup_seconds: float = 0
    seconds: float = 0

    def wait_for_all(self) -> None:
        """Block the calling worker until every worker is ready.

        Ray would begin with the first worker that is ready, and the others' start would pass for slow work.
        """
        ray.get(self.barrier.arrive.remote())


@contextmanager
def timed_run(placement: Placement) -> Iterator[TimedRun]:
    """Time a Ray job in the block, and yield a `TimedRun` at whose barrier the job's workers wait for each other.

    On exit, it gets the seconds until all workers were ready, and the seconds from then to the end.
    """
    actor = ray.remote(_Barrier).options(**connection.on_driver_node())  # so it shares our clock
    timed, started = TimedRun(placement, actor.remote(placement.all_processes)), time.time()
    yield timed
    ended, opened = time.time(), ray.get(timed.barrier.opened_at.remote())
    timed.startup_seconds, timed.seconds = opened - started, ended - opened


def timed_scoring(
    options: ScoreOptions, systems: dict[str, SystemSpec], placement: Placement, simulated_rate: float | None = None
) -> tuple[TimedRun, FinishedRun]:
    """Run the scoring job on warmed-up workers, and return its timing and its results.

    With `simulated_rate`, a wait replaces the models.
    """
    settings = ScoreSettings(systems=systems, subtask=None, precision=options.precision)
    with timed_run(placement) as timed:

        class TimedWorker(ScoringWorker):
            """A `TimedWorker` is a scoring worker that loads and runs its models before the clock starts."""

            def __init__(self, *arguments: Any) -> None:
                super().__init__(*arguments)
                if simulated_rate:
                    self._started: Any = SimulatedScorer(simulated_rate)
                with suppress(Exception):  # the first slice meets the error again, and reports it
                    for system in systems.values():
                        self._scorer.warm_up(system)
                timed.wait_for_all()

        score_as_step(options, Overrides(settings, placement, TimedWorker))
    return timed, FinishedRun.open(options.output)


@dataclass(frozen=True)
class SimulatedPlacement(Placement):
    """A `SimulatedPlacement` has workers that only wait. They reserve no CPU, so any cluster has room for them all."""

    threads: int = 0
    use_gpu: bool = False

    def room_on(self, nodes: Sequence[Node]) -> int:
        return self.workers

    def __str__(self) -> str:
        return counted(self.workers, "simulated worker")


class SimulatedScorer:
    """A `SimulatedScorer` only waits as long as a model would take, so that the engine alone is measured."""

    def __init__(self, rows_per_second: float) -> None:
        self._rate, self._turn = rows_per_second, Lock()
        self.runtime = self

    def answer(self, system: SystemSpec, questions: Sequence[Question]) -> list[Answer]:
        with self._turn:
            time.sleep(len(questions) / self._rate)
        return [Answer(0, (1 / len(row.options),) * len(row.options), "stand-in", False) for row in questions]

    def describe(self) -> dict[str, Any]:
        return {"device": f"a stand-in for {self._rate:,g} rows a second", "precision": "none"}

    def warm_up(self, system: SystemSpec) -> None:
        """Do nothing, since a simulation has no model to load."""

    def save_summaries(self) -> None:
        """Do nothing, since a simulation makes no summaries."""
