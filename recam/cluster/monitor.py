"""The driver watches its workers: it says what the job is waiting for, and stops a wait that is too long."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from recam.cluster import connection
from recam.cluster.placement import Placement, room_now
from recam.cluster.supervision import Supervisor, clock_time, supervised
from recam.cluster.watchdog import BEAT_SECONDS, Heartbeat, WatchdogConfig
from recam.core.errors import DeadlineError
from recam.core.options import ExecutionOptions

STALL_SECONDS = 240.0
LINE_SECONDS = 60.0
_SILENT_SECONDS = 5 * BEAT_SECONDS  # then a worker is gone

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    workers: int = 0
    waited: float = 0  # seconds for which no worker could work
    awaited: str | None = None  # by a worker
    stalls: tuple[str, ...] = ()


class HeartbeatActor:
    """This Ray actor beside the driver collects the workers' heartbeats, and tells how long none could work."""

    def __init__(self) -> None:
        self._beats: dict[str, tuple[float, Heartbeat]] = {}
        self._worked = self._excused = time.monotonic()
        self._stalls: list[str] = []

    def beat(self, beat: Heartbeat) -> float:
        now = time.monotonic()
        self._beats[beat.worker] = now, beat
        self._excused = max(self._excused, now if beat.awaited else now - beat.quiet)
        if beat.is_busy and not beat.awaited:
            self._worked = max(self._worked, now - beat.quiet)
        return now - self._excused

    def note_stall(self, reason: str) -> None:
        self._stalls.append(reason)

    def status(self) -> Status:
        now = time.monotonic()
        live = [beat for heard, beat in self._beats.values() if now - heard < _SILENT_SECONDS]
        awaited = next((beat.awaited for beat in live if beat.awaited), None)
        if not awaited and any(beat.is_busy for beat in live):  # if it has hung, its watchdog sees to that
            self._worked = now
        return Status(len(live), now - self._worked, awaited, tuple(self._stalls))


class WorkerMonitor:
    def __init__(self, execution: ExecutionOptions, placement: Placement, supervisor: Supervisor) -> None:
        self._placement, self._supervisor = placement, supervisor
        self._monitor: Any = ray.remote(HeartbeatActor).options(**connection.on_driver_node()).remote()
        self.watch = WatchdogConfig(self._monitor, STALL_SECONDS, execution.max_wait)
        self.on_stop: Callable[[], None] = lambda: None  # for a wait that the supervisor cannot interrupt
        self._stalls: tuple[str, ...] = ()
        self._most_workers, self._lock = 0, threading.Lock()
        self._started = self._logged = self._heard = time.monotonic()

    def last_stall(self) -> str | None:
        """Return why a watchdog last ended a worker, if one has. Ray itself can tell only that the worker died."""
        self._status()
        return next(reversed(self._stalls), None)

    def run(self, done: threading.Event) -> None:
        while not done.wait(BEAT_SECONDS) and not self._supervisor.error:
            try:
                self._look()
                self._heard = time.monotonic()
            except RayError as error:
                if isinstance(error, ActorDiedError) or time.monotonic() - self._heard > self.watch.max_wait:
                    self._supervisor.stop(DeadlineError("The actor that watches the workers is gone. Check the head."))
        if self._supervisor.error:
            self.on_stop()
        with suppress(RayError):
            self._status()
        ray.kill(self._monitor)  # and with it, workers that are left

    def _status(self) -> Status:
        with self._lock:
            status: Status = ray.get(self._monitor.status.remote(), timeout=_SILENT_SECONDS)
            for stall in status.stalls[len(self._stalls) :]:
                log.warning("Since %s, it was ended.", stall)
            self._stalls = status.stalls
            return status

    def _look(self) -> None:
        status, now = self._status(), time.monotonic()
        self._most_workers = max(self._most_workers, status.workers)
        if status.waited >= self.watch.max_wait:
            waited = f"Gave up after waiting {clock_time(status.waited)} for {self._awaited(status)}"
            self._supervisor.stop(DeadlineError(f"{waited}; --max-wait sets that limit."))
        elif now - self._logged < LINE_SECONDS:
            return
        elif status.waited >= LINE_SECONDS / 2:
            log.info("Waiting for %s, for %s so far.", self._awaited(status), clock_time(status.waited))
            self._logged = now
        elif self._most_workers < self._placement.workers and room_now(self._placement) < self._placement.workers:
            log.info("Working, and waiting for %s, for %s so far.", self._nodes(), clock_time(now - self._started))
            self._logged = now

    def _awaited(self, status: Status) -> str:
        if status.awaited:
            return status.awaited
        if room_now(self._placement) < self._placement.workers:
            return self._nodes()
        return f"{self._placement} to start, on nodes that are up but may be in use"

    def _nodes(self) -> str:
        return f"nodes for {self._placement} (there is room for {room_now(self._placement)})"


@contextmanager
def monitored(execution: ExecutionOptions, placement: Placement) -> Iterator[WorkerMonitor]:
    with supervised(execution) as supervisor:
        monitor, done = WorkerMonitor(execution, placement, supervisor), threading.Event()
        thread = threading.Thread(target=monitor.run, args=[done], daemon=True)
        thread.start()
        try:
            yield monitor
        finally:
            done.set()
            thread.join()
