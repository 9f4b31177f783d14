"""A scoring run's use of the cluster. Ray is not imported until there is work that needs it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

from recam.core.imports import importing
from recam.core.options import ExecutionOptions
from recam.scoring.slice_tasks import attempt
from recam.storage import files
from recam.storage.files import File

if TYPE_CHECKING:
    from recam.cluster.placement import Placement
    from recam.scoring.shard_pool import ShardPool

# The driver does a step of publishing itself if that reads no more, since an actor takes seconds to start.
DRIVER_FILES, DRIVER_BYTES = 64, 8 << 20


class Workers(ExitStack):
    def __init__(self, execution: ExecutionOptions, lease_uri: str) -> None:
        super().__init__()
        self._execution, self._lease_uri = execution, lease_uri
        self._pool: ShardPool | None = None
        self.placement: Placement | None = None  # that of the scoring workers, once there have been any

    def connect(self) -> None:
        with importing():
            from recam.cluster import connection

        self.enter_context(connection.connected(self._execution.verbose))

    def run_tasks(
        self, function: Callable[[Any, Any], Any], tasks: Sequence[Any], shared: Any, read: Sequence[File]
    ) -> list[Any]:
        """Return each task's result or expected error. `read` has the files that the tasks read."""
        if len(read) <= DRIVER_FILES and sum(file.size for file in read) <= DRIVER_BYTES:
            return files.in_parallel(partial(attempt, function, shared), tasks)
        if not self._pool:
            self.connect()
            from recam.cluster.monitor import monitored
            from recam.cluster.placement import place
            from recam.scoring.shard_pool import ShardPool

            placement = self.placement or place(self._execution)
            monitor = self.enter_context(monitored(self._execution, placement))
            self._pool = self.enter_context(closing(ShardPool(placement, monitor.watch, [self._lease_uri])))
        return self._pool.map(function, tasks, shared)
