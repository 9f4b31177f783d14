"""Cutting shards into slices, on actors of the scoring workers' size, so that their nodes boot meanwhile."""

from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from recam.cluster.failures import keep_failing, last_line
from recam.cluster.paths import require_visible
from recam.cluster.placement import Placement, room_now
from recam.cluster.watchdog import Watchdog, WatchdogConfig
from recam.core.errors import RecamError, ShardError
from recam.core.records import chunks
from recam.outputs.results import ShardWork
from recam.scoring.crash_tracker import CRASHES
from recam.scoring.slice_tasks import SharedConfig, SliceTask, isolated, plan_shard
from recam.storage.files import File

_SHARDS_AT_ONCE = 8
_FRUITLESS_DEATHS = 8  # beyond one for each worker

Planned = list[SliceTask] | RecamError


class SlicePlanner:
    def __init__(self, watch: WatchdogConfig, by_anchor: dict[int, list[File]], shared: SharedConfig) -> None:
        self._watchdog, self._by_anchor, self._shared = Watchdog(watch), by_anchor, shared

    def plan_shard(self, work: Sequence[ShardWork]) -> list[Planned]:
        with self._watchdog.busy(), ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool:
            return list(pool.map(self._plan_shard, work))

    def _plan_shard(self, work: ShardWork) -> Planned:
        try:
            require_visible([self._shared.token.uri, work.shard.uri])
            with isolated(work.shard.uri, "cutting it into slices"):
                return plan_shard(work, self._by_anchor, self._shared)
        except RecamError as error:
            return error


def plan_shards(
    work: Sequence[ShardWork], placement: Placement, watch: WatchdogConfig, by_anchor: Any, shared: Any
) -> dict[ShardWork, Planned]:
    """A shard that kills its worker goes again alone, and after that is unreadable."""
    waiting = deque(chunks(work, _SHARDS_AT_ONCE))
    found: dict[ShardWork, Planned] = {}
    running: dict[ray.ObjectRef, tuple[Any, list[ShardWork]]] = {}
    idle: list[Any] = []
    crashes, deaths = Counter[ShardWork](), 0

    def start() -> None:
        actor: Any = ray.remote(SlicePlanner).options(**placement.resources).remote(watch, by_anchor, shared)
        running[actor.plan_shard.remote([])] = actor, []  # it gets shards only once it has a node

    try:
        lacks_nodes = room_now(placement) < placement.workers
        for _ in range(placement.workers if lacks_nodes else min(placement.workers, len(waiting))):
            start()
        while len(found) < len(work):
            while idle and waiting:
                actor, shards = idle.pop(), waiting.popleft()
                running[actor.plan_shard.remote(shards)] = actor, shards
            for call in ray.wait(list(running), timeout=1)[0]:
                actor, shards = running.pop(call)
                try:
                    found.update(zip(shards, ray.get(call), strict=True))
                    idle.append(actor)
                    deaths *= not shards
                except RayError as error:
                    _end([actor])
                    if (deaths := deaths + 1) >= placement.workers + _FRUITLESS_DEATHS:
                        raise keep_failing(last_line(error)) from error
                    crashes.update(shards if len(shards) == 1 else [])
                    for one in shards:
                        if crashes[one] < CRASHES:
                            waiting.append([one])
                        else:
                            found[one] = ShardError(one.shard.uri, f"cutting it crashed its worker {CRASHES} times")
                    start()
    finally:
        _end([*idle, *(actor for actor, _ in running.values())])
    return found


def _end(actors: Sequence[Any]) -> None:
    """And wait, or the next workers would be asked for while these still hold the nodes."""
    for actor in actors:
        ray.kill(actor)
    for actor in actors:
        with suppress(RayError):
            ray.get(actor.plan_shard.remote([]), timeout=10)
