"""Every job is opened here. Ray is not imported, so that a run with nothing to do never pays for it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from recam.cluster.supervision import Supervisor, supervised
from recam.core.options import ExecutionOptions
from recam.outputs.locations import output_folder
from recam.storage import files, s3, swap
from recam.storage.lease import Lease, leased

# By folder. A job that is a step of another writes under that one's lease.
_held_leases: ContextVar[dict[str, Lease]] = ContextVar("held_leases")


@dataclass(frozen=True)
class JobContext:
    """A job's context gives it its output folder, its lease and its connection to Ray.

    A job begins with checks. During those S3 is retried only briefly, since a mistake is likelier than an outage.
    """

    output: str
    supervisor: Supervisor
    _verbose: bool
    _checks: ExitStack
    _held: ExitStack

    def end_checks(self) -> None:
        self._checks.close()

    def lock(self, subfolder: str = "") -> Lease:
        """Lock the job's output folder against other jobs until this one ends, and return the lease that holds it.

        If an earlier job died while it published results there, that publication is finished first.
        """
        self.end_checks()
        folder, outer_leases = files.join(self.output, subfolder), _held_leases.get({})
        if folder in outer_leases:
            return outer_leases[folder]
        lease = self._held.enter_context(leased(folder, self.supervisor.stop))
        self._held.callback(_held_leases.reset, _held_leases.set(outer_leases | {folder: lease}))
        swap.finish(self.output, lease.require)
        return lease

    def connected(self) -> AbstractContextManager[None]:
        from recam.cluster import connection

        self.end_checks()
        return connection.connected(self._verbose)


@contextmanager
def open_job(location: str, execution: ExecutionOptions | None = None) -> Iterator[JobContext]:
    """Start a job's deadline and signal handling, and yield the context that gives the job its output folder.

    Any publication of results that was interrupted in that folder is finished first. A job may be opened within
    another, as a step of it.
    """
    execution = execution or ExecutionOptions()
    with supervised(execution) as supervisor, ExitStack() as held, ExitStack() as checks:
        checks.enter_context(s3.short_retries())
        swap.finish_interrupted(output := output_folder(location))
        yield JobContext(output, supervisor, execution.verbose, checks, held)
