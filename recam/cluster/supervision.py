"""A job is stopped in good order from outside its thread: at a deadline, on SIGTERM, or if it loses its lease."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from threading import Timer
from types import FrameType
from typing import Any

from recam.core.errors import DeadlineError, RecamError
from recam.core.options import ExecutionOptions

_STOP = signal.SIGURG  # which is harmless if Ray has replaced the handlers
_REPEAT_SECONDS = 30.0  # since an interruption that lands in a destructor is lost


class Supervisor:
    """A supervisor stops a job from any thread, by a KeyboardInterrupt, so that it unwinds as it does for Ctrl-C."""

    def __init__(self) -> None:
        self.error: RecamError | None = None
        self.depth = 0  # of jobs that are steps of others
        self._thread, self._lock, self._finishing = threading.current_thread(), threading.Lock(), threading.Event()

    def stop(self, error: RecamError) -> None:
        with self._lock:
            if not (self.error or self._finishing.is_set()):
                self.error = error
                threading.Thread(target=self._interrupt, daemon=True).start()

    def let_finish(self) -> None:
        """Ignore all later requests to stop the job, such as its deadline, so that it can publish its results.

        This does nothing for a job that runs as a step of another, which can still be stopped.
        """
        with self._lock:
            if self.depth == 1:
                self._finishing.set()

    def _interrupt(self) -> None:
        while not self._finishing.is_set():
            if self._thread is threading.main_thread():
                signal.pthread_kill(self._thread.ident or 0, _STOP)  # a real signal, which wakes a blocking call
            else:
                ident = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(KeyboardInterrupt))
            self._finishing.wait(_REPEAT_SECONDS)


_current: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


@contextmanager
def supervised(execution: ExecutionOptions) -> Iterator[Supervisor]:
    """Yield a supervisor that interrupts the block on SIGTERM, at the deadline of `execution`, or on request.

    The block then ends with the error that it was stopped for, if there is one. Jobs within a job share its supervisor.
    """
    outer = _current.get()
    supervisor = outer or Supervisor()
    token = _current.set(supervisor)
    supervisor.depth += 1
    try:
        if outer:
            yield supervisor
        else:
            with _signals_handled(supervisor), _deadline_set(supervisor, execution.deadline):
                yield supervisor
    except BaseException:  # libraries turn an interruption into errors of their own
        if supervisor.error:
            raise supervisor.error from None
        raise
    finally:
        supervisor.depth -= 1
        _current.reset(token)


def clock_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def _deadline_set(supervisor: Supervisor, seconds: float | None) -> Iterator[None]:
    error = DeadlineError(f"The run has reached its --deadline of {clock_time(seconds or 0)}.")
    timer = Timer(seconds or 0, supervisor.stop, [error])
    timer.daemon = True
    if seconds:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        supervisor.let_finish()


@contextmanager
def _signals_handled(supervisor: Supervisor) -> Iterator[None]:
    """Install signal handlers for the block, so that SIGTERM or a request to stop raises a KeyboardInterrupt.

    A SIGTERM handler of the program's own is kept. Outside the main thread, nothing is installed.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(number: int, frame: FrameType | None) -> None:
        if supervisor.error:
            raise KeyboardInterrupt

    handlers: dict[int, Any] = {_STOP: stop}
    if signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, None):
        handlers[signal.SIGTERM] = signal.default_int_handler
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
