"""Where a worker's time goes. A block within another counts for the inner one alone."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Step = Literal["loading", "reading", "tokenizing", "summarizing", "scoring", "writing"]
STEPS: tuple[Step, ...] = get_args(Step)

_seconds: defaultdict[Step | None, float] = defaultdict(float)
_adding, _thread = threading.Lock(), threading.local()


@contextmanager
def timed(step: Step | None) -> Iterator[None]:
    """None is a wait for another thread, whose work counts already."""
    outer, _thread.inner, started = getattr(_thread, "inner", 0.0), 0.0, time.perf_counter()
    try:
        yield
    finally:
        elapsed = time.perf_counter() - started
        with _adding:
            _seconds[step] += elapsed - _thread.inner
        _thread.inner = outer + elapsed


def take_seconds() -> dict[Step, float]:
    """Those since the last call."""
    with _adding:
        return {step: _seconds.pop(step, 0.0) for step in STEPS}


class UntimedLock:
    """A reentrant lock, the wait for which counts for no step."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with timed(None):
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
