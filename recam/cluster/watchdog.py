"""A worker's part in being watched: it tells the driver what it is doing, and ends its process if that has hung."""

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
    """What a worker needs to be watched."""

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
        """A worker `in_lockstep` may be waiting for the others, so it has hung only when all are quiet."""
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
        """Returns the seconds since any worker was making progress or awaiting something."""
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
