"""A scoring run reaches the cluster through `Workers`, which imports Ray only when there is work that needs it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from recam.core.imports import importing
from recam.core.options import ExecutionOptions
from recam.scoring.slice_tasks import attempt
from recam.storage import files
from recam.storage.files import File

if TYPE_CHECKING:
    from recam.cluster.placement import Placement

# The driver does a step on shards itself if that reads no more, since an actor takes seconds to start.
DRIVER_FILES, DRIVER_BYTES = 64, 8 << 20


class Workers(ExitStack):
    """This context holds a run's connection to Ray, and runs its tasks on whole shards."""

    def __init__(self, execution: ExecutionOptions, lease_uri: str) -> None:
        super().__init__()
        self._execution, self._lease_uri = execution, lease_uri
        self.placement: Placement | None = None  # that of the scoring workers, once there have been any

    def connect(self) -> None:
        with importing():
            from recam.cluster import connection

        self.enter_context(connection.connected(self._execution.verbose))

    def run_tasks(
        self,
        function: Callable[[Any, Any], Any],
        tasks: Sequence[Any],
        shared: Any,
        read: Sequence[File],
        starts_all_workers: bool = False,
        spares_driver: bool = False,
    ) -> list[Any]:
        """Call `function(task, shared)` for each task, and return the results or the expected errors.

        `read` has the files that the tasks read. With `starts_all_workers`, even workers that get no task are asked
        for, so that their nodes boot meanwhile. With `spares_driver`, workers do the tasks however little they read.
        """
        if not spares_driver and len(read) <= DRIVER_FILES and sum(file.size for file in read) <= DRIVER_BYTES:
            return files.in_parallel(partial(attempt, function, shared), tasks)
        self.connect()
        import ray

        from recam.cluster.placement import place
        from recam.scoring.shard_tasks import ShardStep, run_on_workers

        placement = self.placement or place(self._execution)
        if not starts_all_workers:
            placement = placement.at_most(len(tasks))
        step = ShardStep(function, ray.put(shared), [self._lease_uri])
        return run_on_workers(step, tasks, placement, self._execution)
