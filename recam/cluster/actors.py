"""Work runs on pools of Ray Data actors that ask the cluster for their own resources and no more."""

import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import ray.data

from recam.cluster import connection
from recam.cluster.monitor import monitored
from recam.cluster.placement import Placement
from recam.cluster.ray_internals import FIXED_POOL, without_data_autoscaler
from recam.cluster.watchdog import Watchdog, WatchdogConfig
from recam.core import heartbeat
from recam.core.options import ExecutionOptions
from recam.report.progress import ProgressMeter

Item = TypeVar("Item")

_RETRIES = 3
_OBJECT_STORE_BYTES = 64 << 30  # Ray needs a finite budget, and only tasks and results count against it


class TaskActor(ABC):
    """This is the base of the actors that `on_actors` starts. A watchdog ends the process if a task hangs."""

    def __init__(self, watch: WatchdogConfig) -> None:
        self._watchdog = Watchdog(watch)

    @abstractmethod
    def process(self, task: Any, /) -> Sequence[Any]:
        """Do one task in this Ray actor, and return the results that are to be sent back to the driver."""

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        with self._watchdog.busy():
            outcomes = [outcome for task in batch["task"] for outcome in self.process(pickle.loads(task))]
        return {"outcome": list(map(pickle.dumps, outcomes))}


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
    """Run tasks on a fixed pool of `TaskActor`s that are built from `arguments`, and yield the outcomes as they come.

    Ray repeats a task whose actor died `retries` times, and then drops up to `losses` such tasks in silence.
    """
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # the retries have no other way in yet
    dataset = ray.data.from_items([{"task": pickle.dumps(task)} for task in tasks], override_num_blocks=len(tasks))
    context = dataset.context  # a copy, so that a caller's own datasets never drop blocks
    connection.set_verbosity(dataset, verbose)
    context.execution_no_progress_timeout_s = -1  # the workers are watched instead
    context.max_errored_blocks = losses
    context.max_consecutive_actor_init_deaths = placement.all_processes
    cpus, gpus = placement.workers * placement.threads, placement.workers if placement.use_gpu else 0
    total = ray.data.ExecutionResources.for_limits(cpu=cpus, gpu=gpus, object_store_memory=_OBJECT_STORE_BYTES)
    context.set_config(FIXED_POOL, total)
    # The pool has a fixed size: work starts with the first actor, and those that wait make the autoscaler add nodes.
    pool = ray.data.ActorPoolStrategy(
        size=placement.all_processes,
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
    with without_data_autoscaler():
        # Prefetching would hold each outcome back until the next.
        for batch in outcomes.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(pickle.loads, batch["outcome"])


def run_tasks(
    tasks: Sequence[tuple[Item, int]],
    start: Callable[[], Callable[[Item], None]],
    placement: Placement,
    execution: ExecutionOptions,
) -> None:
    """Run tasks on a pool of Ray actors with a progress bar, and retry a task whose actor dies.

    The tasks must leave their results in storage and be safe to repeat. Each task comes with its number of rows. Each
    actor calls `start` once, and gives each of its tasks to the function that `start` returns.
    """
    placement, total = placement.at_most(len(tasks)), sum(count for _, count in tasks)
    with monitored(execution, placement) as monitor, ProgressMeter("rows") as meter:
        arguments = (start, monitor.watch)
        counts = on_actors(_RepeatableActor, arguments, tasks, placement, execution.verbose, retries=_RETRIES)
        for done in accumulate(counts):
            meter.show(done, total)


class _RepeatableActor(TaskActor):
    def __init__(self, start: Callable[[], Callable[[Any], None]], watch: WatchdogConfig) -> None:
        super().__init__(watch)
        self._start = start  # not called here, since Ray would report its error as a dead actor

    def process(self, task_and_rows: tuple[Any, int]) -> list[int]:
        task, rows = task_and_rows
        self._work(task)
        return [rows]

    @cached_property
    def _work(self) -> Callable[[Any], None]:
        with heartbeat.waiting("a worker to start"):
            return self._start()
