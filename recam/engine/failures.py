"""Bringing errors from workers back to the user as they were raised."""

from collections.abc import Iterator
from contextlib import contextmanager

from recam.errors import RecamError, UsageError


@contextmanager
def worker_errors() -> Iterator[None]:
    """Re-raise one of our errors without the layers that Ray wraps around it."""
    try:
        yield
    except Exception as error:
        if own := _find_own(error):
            raise own from None
        raise


def _find_own(error: object) -> RecamError | None:
    if type(error) in (RecamError, UsageError):  # Ray's wrappers are subclasses, with tracebacks as messages
        assert isinstance(error, RecamError)
        return error
    if not isinstance(error, BaseException):
        return None
    causes = [getattr(error, "cause", None), error.__cause__, *getattr(error, "worker_failures", {}).values()]
    return next(filter(None, map(_find_own, causes)), None)
