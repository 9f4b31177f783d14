"""Pools of Ray Data actors that ask the cluster for their own resources and no more."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar
from unittest.mock import patch

import ray.data
from ray.data._internal.cluster_autoscaler import ClusterAutoscaler
from ray.data._internal.execution import streaming_executor

from recam.cluster import connection
from recam.cluster.monitor import monitored
from recam.cluster.placement import Placement
from recam.cluster.watchdog import Watchdog, WatchdogConfig
from recam.core import heartbeat
from recam.core.settings import Hardware

Item = TypeVar("Item")

_RETRIES = 3
_POOL = "recam_pool"
_OBJECT_STORE_BYTES = 64 << 30  # Ray needs a finite budget, and only tasks and results count against it


def on_actors(
    actor: type,
    arguments: tuple[Any, ...],
    tasks: Sequence[Any],
    placement: Placement,
    verbose: bool,
    at_once: int = 1,
    retries: int = 0,
    losses: int = 0,
) -> Iterator[Any]:
    """An actor gets batches of one pickled `task`, and returns pickled `outcome`s.

    Ray repeats a task whose actor died `retries` times, and then drops up to `losses` such tasks in silence.
    """
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # the retries have no other way in yet
    dataset = ray.data.from_items([{"task": pickle.dumps(task)} for task in tasks], override_num_blocks=len(tasks))
    context = dataset.context  # a copy, so that a caller's own datasets never drop blocks
    connection.set_verbosity(dataset, verbose)
    context.execution_no_progress_timeout_s = -1  # the workers are watched instead
    context.max_errored_blocks = losses
    context.max_consecutive_actor_init_deaths = placement.workers
    context.set_config(_POOL, placement)
    # Of a fixed size: work starts with the first actor, and those that wait make the autoscaler add nodes.
    pool = ray.data.ActorPoolStrategy(
        size=placement.workers,
        max_concurrent_calls_per_actor=at_once,
        max_tasks_in_flight_per_actor=at_once,
        enable_true_multi_threading=True,
    )
    outcomes = dataset.map_batches(
        actor,
        fn_constructor_args=arguments,
        batch_size=1,
        compute=pool,
        max_restarts=retries,
        max_task_retries=retries,
        **placement.resources,
    )
    usual = streaming_executor.create_cluster_autoscaler
    with patch.object(streaming_executor, "create_cluster_autoscaler", partial(_autoscaler, usual)):
        # Without prefetching, which would hold each outcome back until the next.
        for batch in outcomes.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(pickle.loads, batch["outcome"])


def run_tasks(
    tasks: Sequence[Item], start: Callable[[], Callable[[Item], None]], placement: Placement, hardware: Hardware
) -> None:
    """For work that leaves its results in storage and can be repeated.

    Each actor calls `start` once, and then what that returns with each of its tasks.
    """
    placement = placement.at_most(len(tasks))
    with monitored(hardware, placement) as monitor:
        list(on_actors(_Actor, (start, monitor.watch), tasks, placement, hardware.verbose, retries=_RETRIES))


class _Actor:
    def __init__(self, start: Callable[[], Callable[[Any], None]], watch: WatchdogConfig) -> None:
        self._start = start  # not called here, since Ray would report its error as a dead actor
        self._watchdog = Watchdog(watch)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        with self._watchdog.busy():
            self._work(pickle.loads(batch["task"][0]))
        return {"outcome": [pickle.dumps(True)]}

    @cached_property
    def _work(self) -> Callable[[Any], None]:
        with heartbeat.waiting("a worker to start"):
            return self._start()


class _FixedPool(ClusterAutoscaler):
    """Ray Data's own would ask for one more worker than the pool can ever have."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def try_trigger_scaling(self) -> None:
        """The waiting actors are the demand."""

    def on_executor_shutdown(self) -> None:
        """Nothing was asked for."""

    def get_total_resources(self) -> ray.data.ExecutionResources:
        workers, threads = self._placement.workers, self._placement.threads
        return ray.data.ExecutionResources.for_limits(
            cpu=workers * threads, gpu=workers * self._placement.use_gpu, object_store_memory=_OBJECT_STORE_BYTES
        )


def _autoscaler(usual: Callable[..., Any], topology: Any, resources: Any, context: Any, **others: Any) -> Any:
    placement = context.get_config(_POOL)
    return _FixedPool(placement) if placement else usual(topology, resources, context, **others)
