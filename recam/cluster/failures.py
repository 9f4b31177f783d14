"""Errors from workers reach the user as they were raised, without Ray's wrappers."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import RayError

from recam.core.errors import RecamError

_RAISED = re.compile(r"[\w.]*(Error|Exception): \S")

log = logging.getLogger(__name__)


class WorkersKeepFailing(RecamError):
    """Workers have died round after round, and no task is to blame."""

    @classmethod
    def because(cls, cause: str) -> "WorkersKeepFailing":
        return cls(
            f"Workers keep failing, whatever the rows: {cause.rstrip('.')}.\n"
            "Check their memory, or see more with --verbose. The same command goes on from the last commit."
        )


@contextmanager
def worker_errors() -> Iterator[None]:
    """Turn an error of Ray's in the block into the `RecamError` that it wraps, or into a short new one."""
    try:
        yield
    except Exception as error:
        if expected := find_own(error):
            raise expected from None
        if isinstance(error, RayError):
            log.debug("%s", error)
            raise RecamError(
                f"A worker failed: {last_line(error)}\n"
                "Run the command again to go on from the last commit, with --verbose to see more."
            ) from error
        raise


def last_line(error: Exception) -> str:
    """Return the cause from the worker's traceback in Ray's message. torch adds lines of advice after a CUDA error."""
    lines = (str(error).strip() or type(error).__name__).splitlines()
    return next(filter(_RAISED.match, reversed(lines)), lines[-1])


def find_own(error: object) -> RecamError | None:
    """Return the `RecamError` among the causes of an error from Ray, if there is one."""
    # Ray's wrappers are subclasses of both, with tracebacks as messages.
    if isinstance(error, RecamError) and not isinstance(error, RayError):
        return error
    if not isinstance(error, BaseException):
        return None
    causes = [getattr(error, "cause", None), error.__cause__, *getattr(error, "worker_failures", {}).values()]
    return next(filter(None, map(find_own, causes)), None)
