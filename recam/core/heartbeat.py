"""Let work tell its process's watchdog that it is slow, and not hung.

CPU time would not do, since a thread that waits for a hung GPU spins.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_last_tick = time.monotonic()
_waits: dict[object, tuple[str, float]] = {}


def tick(*_: object) -> None:
    """Record that this process is making progress.

    Call it at least every few seconds of work, such as for each layer of a pass. It ignores its arguments, so that it
    can serve as a hook.
    """
    global _last_tick
    _last_tick = time.monotonic()


def seconds_since_tick() -> float:
    return time.monotonic() - _last_tick


@contextmanager
def waiting(what: str) -> Iterator[None]:
    """Mark the block as a wait that may rightly take long, such as a download, for the watchdog of hung work.

    The watchdog then allows it the time of --max-wait.
    """
    key = object()
    _waits[key] = what, time.monotonic()
    try:
        yield
    finally:
        tick()
        del _waits[key]


def longest_wait() -> tuple[str, float] | None:
    """Return what the oldest open `waiting` block waits for and its seconds so far, or None if none is open."""
    waits = list(_waits.values())  # a copy, since other threads add to it
    if not waits:
        return None
    what, since = waits[0]
    return what, time.monotonic() - since
