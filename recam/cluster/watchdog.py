"""A worker's watchdog tells the driver what the worker is doing, and ends its process if that has hung."""

import faulthandler
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, RayError

from recam.cluster.supervision import clock_time
from recam.core import heartbeat

BEAT_SECONDS = 2.0
_GRACE_SECONDS = 20


@dataclass(frozen=True)
class WatchdogConfig:
    """This tells a worker's watchdog where to report, and how long the worker may be quiet."""

    monitor: Any  # the actor beside the driver
    stall_seconds: float
    max_wait: float


class Heartbeat(NamedTuple):
    worker: str
    is_busy: bool
    quiet: float  # seconds since its last progress
    awaited: str | None


class Watchdog:
    def __init__(self, watch: WatchdogConfig, in_lockstep: bool = False) -> None:
        """Start a thread that sends this worker's heartbeats to the driver, and ends the process if it hangs.

        A worker `in_lockstep` has hung only if all workers are quiet.
        """
        self._watch, self._in_lockstep = watch, in_lockstep
        self._name, self._calls = uuid.uuid4().hex, set[object]()
        threading.Thread(target=self._run, daemon=True).start()

    @contextmanager
    def busy(self) -> Iterator[None]:
        heartbeat.tick()
        self._calls.add(call := object())
        try:
            yield
        finally:
            heartbeat.tick()
            self._calls.remove(call)

    def _run(self) -> None:
        watch = self._watch
        while True:
            is_busy, quiet, wait = bool(self._calls), heartbeat.seconds_since_tick(), heartbeat.longest_wait()
            # For a call that hangs with the interpreter's lock held, which stops this thread too.
            allowed = watch.stall_seconds + (watch.max_wait if wait else 0)
            faulthandler.dump_traceback_later(allowed + _GRACE_SECONDS, exit=True)
            awaited = wait[0] if wait and wait[1] < allowed else None
            all_quiet = self._report(Heartbeat(self._name, is_busy, quiet, awaited))
            if is_busy and not awaited and min(quiet, all_quiet if self._in_lockstep else quiet) > watch.stall_seconds:
                self._end(f"a worker on {socket.gethostname()} made no progress for {clock_time(quiet)}")
            time.sleep(BEAT_SECONDS)

    def _report(self, beat: Heartbeat) -> float:
        """Send a heartbeat to the driver, and return for how many seconds all workers have been quiet.

        If the driver's monitoring actor has died, this process exits.
        """
        try:
            return ray.get(self._watch.monitor.beat.remote(beat), timeout=_GRACE_SECONDS / 2)
        except ActorDiedError:  # the job is over, on a Ray that outlives it
            os._exit(1)
        except RayError:
            return 0

    def _end(self, reason: str) -> None:
        faulthandler.dump_traceback()  # into Ray's logs
        with suppress(RayError):
            ray.get(self._watch.monitor.note_stall.remote(reason), timeout=_GRACE_SECONDS / 2)
        os._exit(1)
