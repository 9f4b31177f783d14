"""Actors for the work on whole shards: cutting them into slices, matching their rows, and writing their results.

They have the scoring workers' size, so they ask the cluster for no other nodes.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from recam.cluster.failures import keep_failing, last_line
from recam.cluster.paths import require_visible
from recam.cluster.placement import Placement
from recam.cluster.watchdog import Watchdog, WatchdogConfig
from recam.core.errors import RecamError, ShardError
from recam.core.records import chunks
from recam.scoring.crash_tracker import CRASHES
from recam.scoring.slice_tasks import attempt

_TASKS_AT_ONCE = 8
_FRUITLESS_DEATHS = 8  # beyond one for each worker


class ShardActor:
    def __init__(self, watch: WatchdogConfig, paths: Sequence[str]) -> None:
        self._watchdog, self._paths = Watchdog(watch), paths

    def run(self, function: Callable[[Any, Any], Any], tasks: Sequence[Any], shared: Any) -> list[Any]:
        try:
            require_visible(self._paths)
        except RecamError as error:
            return [error] * len(tasks)
        with self._watchdog.busy(), ThreadPoolExecutor(_TASKS_AT_ONCE) as pool:
            return list(pool.map(partial(attempt, function, shared), tasks))


class ShardPool:
    """Its actors start when there is work for them, and stay until it is closed. Each must be able to see `paths`."""

    def __init__(self, placement: Placement, watch: WatchdogConfig, paths: Sequence[str]) -> None:
        self._placement, self._arguments = placement, (watch, paths)
        self._running: dict[ray.ObjectRef, tuple[Any, list[int]]] = {}  # each call's actor, and its tasks by place
        self._idle: list[Any] = []

    def start(self, actors: int) -> None:
        """Start actors until there are so many."""
        for _ in range(min(actors, self._placement.workers) - len(self._idle) - len(self._running)):
            actor: Any = ray.remote(ShardActor).options(**self._placement.resources).remote(*self._arguments)
            self._running[actor.run.remote(None, [], None)] = actor, []  # it gets tasks only once it has a node

    def map(self, function: Callable[[Any, Any], Any], tasks: Sequence[Any], shared: Any) -> list[Any]:
        """Return each task's result or expected error. One that kills its worker goes again alone, and then fails."""
        size = min(_TASKS_AT_ONCE, len(tasks) // self._placement.workers + 1)
        waiting, shared = deque(chunks(range(len(tasks)), size)), ray.put(shared)
        found: dict[int, Any] = {}
        crashes, deaths = Counter[int](), 0
        self.start(len(waiting))
        while len(found) < len(tasks):
            while self._idle and waiting:
                actor, places = self._idle.pop(), waiting.popleft()
                self._running[actor.run.remote(function, [tasks[place] for place in places], shared)] = actor, places
            for call in ray.wait(list(self._running), timeout=1)[0]:
                actor, places = self._running.pop(call)
                try:
                    found.update(zip(places, ray.get(call), strict=True))
                    self._idle.append(actor)
                    deaths = 0 if places else deaths
                except RayError as error:
                    _end([actor])
                    if (deaths := deaths + 1) >= self._placement.workers + _FRUITLESS_DEATHS:
                        raise keep_failing(last_line(error)) from error
                    crashes.update(places if len(places) == 1 else [])
                    for place in places:
                        if crashes[place] < CRASHES:
                            waiting.append([place])
                        else:
                            found[place] = ShardError(tasks[place].uri, f"it crashed its worker {CRASHES} times")
                    self.start(len(self._idle) + len(self._running) + 1)
        return [found[place] for place in range(len(tasks))]

    def close(self) -> None:
        _end([*self._idle, *(actor for actor, _ in self._running.values())])
        self._idle, self._running = [], {}


def _end(actors: Sequence[Any]) -> None:
    """Kill actors and wait, or the next workers would be asked for while these still hold the nodes."""
    for actor in actors:
        ray.kill(actor)
    for actor in actors:
        with suppress(RayError):
            ray.get(actor.run.remote(None, [], None), timeout=10)
