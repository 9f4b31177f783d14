"""How work tells its process's watchdog that it is slow, and not hung.

CPU time would not do, since a thread that waits for a hung GPU spins.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_last_tick = time.monotonic()
_waits: dict[object, tuple[str, float]] = {}


def tick(*_: object) -> None:
    """Call at least every few seconds of work: for each layer of a pass, say. It also serves as a hook."""
    global _last_tick
    _last_tick = time.monotonic()


def seconds_since_tick() -> float:
    return time.monotonic() - _last_tick


@contextmanager
def waiting(what: str) -> Iterator[None]:
    """For one call that may rightly take long, such as a download. It gets --max-wait."""
    _waits[key := object()] = what, time.monotonic()
    try:
        yield
    finally:
        tick()
        del _waits[key]


def longest_wait() -> tuple[str, float] | None:
    """What is awaited, and for how many seconds it has been."""
    return next(((what, time.monotonic() - since) for what, since in list(_waits.values())), None)
