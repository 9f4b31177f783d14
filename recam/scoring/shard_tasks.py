"""Workers do the tasks on whole shards: cutting them into slices, matching their rows, and writing their results.

These workers have the scoring workers' size, so they ask the cluster for no other nodes.
"""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import ray

from recam.cluster.actors import TaskActor
from recam.cluster.paths import require_visible
from recam.cluster.placement import Placement
from recam.cluster.watchdog import WatchdogConfig
from recam.core.errors import RecamError, ShardError
from recam.core.options import ExecutionOptions
from recam.core.records import chunks
from recam.scoring.crash_tracker import Attempt, tracked
from recam.scoring.rounds import Rounds
from recam.scoring.slice_tasks import attempt

_TASKS_AT_ONCE = 8


@dataclass(frozen=True)
class ShardStep:
    """A step is a function that is called as `function(task, shared)` on nodes that can see `paths`."""

    function: Callable[[Any, Any], Any]
    shared: "ray.ObjectRef[Any]"  # in the object store, since it may be large
    paths: Sequence[str]


class ShardWorker(TaskActor):
    """This Ray Data actor runs a group of named tasks in threads, and returns each name with its result or error."""

    def __init__(self, step: ShardStep, _: Placement, tracker: Any, watch: WatchdogConfig) -> None:
        super().__init__(watch)
        self._step, self._tracker = step, tracker

    def process(self, tasks: dict[str, Any]) -> list[Any]:
        try:
            require_visible(self._step.paths)
        except RecamError as error:
            return [(name, error) for name in tasks]
        with tracked(self._tracker, [Attempt(name, "working") for name in tasks]) as is_hopeless:
            if is_hopeless:
                reason = "it crashed its worker again and again"
                return [(name, ShardError(task.uri, reason)) for name, task in tasks.items()]
            with ThreadPoolExecutor(_TASKS_AT_ONCE) as threads:
                results = threads.map(partial(attempt, self._step.function, self._shared), tasks.values())
                return list(zip(tasks, results, strict=True))

    @cached_property
    def _shared(self) -> Any:
        return ray.get(self._step.shared)


class _ShardRounds(Rounds[Any]):
    task_noun = "shard"
    may_blame_tuned_path = False

    def __init__(self, step: ShardStep, tasks: Sequence[Any], execution: ExecutionOptions) -> None:
        named = {str(number): task for number, task in enumerate(tasks)}
        super().__init__(ShardWorker, step, named, execution)
        self.results = dict.fromkeys(named)

    def _grouped(self, placement: Placement, crashed: Collection[str]) -> list[dict[str, Any]]:
        size = min(_TASKS_AT_ONCE, len(self._open) // placement.workers + 1)
        alone = [[name] for name in self._open if name in crashed]
        together = chunks([name for name in self._open if name not in crashed], size)
        return [{name: self._open[name] for name in names} for names in (*together, *alone)]

    def _note(self, outcome: tuple[str, Any], placement: Placement) -> None:
        name, result = outcome
        self.results[name] = result
        del self._open[name]


def run_on_workers(
    step: ShardStep, tasks: Sequence[Any], placement: Placement, execution: ExecutionOptions
) -> list[Any]:
    """Run a function on Ray workers for each input file's task, and return each task's result or expected error.

    A task that keeps killing its worker gets a `ShardError`.
    """
    rounds = _ShardRounds(step, tasks, execution)
    rounds.run(placement)
    return list(rounds.results.values())
