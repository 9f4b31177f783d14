"""Measure where a worker's time goes. Time in nested blocks counts only for the innermost."""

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
    """Time the block, and add its seconds to this process's total for `step`, less those of nested blocks.

    Pass None for a wait on another thread, whose work is counted already.
    """
    earlier_nested = getattr(_thread, "nested_seconds", 0.0)
    _thread.nested_seconds = 0.0
    started = time.perf_counter()
    try:
        yield
    finally:
        elapsed = time.perf_counter() - started
        with _adding:
            _seconds[step] += elapsed - _thread.nested_seconds
        _thread.nested_seconds = earlier_nested + elapsed


def take_seconds() -> dict[Step, float]:
    """Return the seconds spent in each step since the last call, and reset them."""
    with _adding:
        return {step: _seconds.pop(step, 0.0) for step in STEPS}


class UntimedLock:
    """An `UntimedLock` is a reentrant lock whose waiting time counts for no step."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with timed(None):
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
