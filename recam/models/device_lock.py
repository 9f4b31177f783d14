"""Let a process's threads take turns with its models."""

from typing import Protocol

from recam.core.timings import UntimedLock, timed


class Event(Protocol):
    """An `Event` is a point in the GPU's queue that the host can wait for, such as a `torch.cuda.Event`."""

    def synchronize(self) -> None: ...


class DeviceLock(UntimedLock):
    """A `DeviceLock` is a reentrant lock that other threads may take while its holder waits for the GPU."""

    def __init__(self) -> None:
        super().__init__()
        self._depth = 0
        self._last_event: Event | None = None

    def __enter__(self) -> None:
        super().__enter__()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        super().__exit__()

    def wait_for(self, event: Event) -> None:
        """Release the lock, wait until the GPU reaches `event`, and take the lock again. The caller must hold it."""
        depth, earlier_event, self._last_event = self._depth, self._last_event, event
        for _ in range(depth):
            self.__exit__()
        try:
            if earlier_event:
                with timed(None):  # the GPU is still at another thread's work, which counts there
                    earlier_event.synchronize()
            event.synchronize()
        finally:
            for _ in range(depth):
                self.__enter__()
