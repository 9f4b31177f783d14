"""Carry progress from the first worker to the driver through a queue, since workers' output stays in Ray's logs."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import starmap
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from ray.util.queue import Queue

from recam.cluster import connection
from recam.cluster.gauges import ProgressGauges
from recam.report.progress import ProgressMeter

if TYPE_CHECKING:
    from recam.training.loop import Step

_PROGRESS_LINES = 20
_COUNT_SECONDS = 1.0

log = logging.getLogger(__name__)


class _Message(NamedTuple):
    """A `_Message` is either a line of text for the log or, if it has a `unit`, a count for the progress bar."""

    text: str
    is_routine: bool  # a progress bar says as much
    unit: str = ""
    done: int = 0
    total: int = 0


class WorkerProgress:
    """A `WorkerProgress` sends the first worker's progress to the driver. On the other workers it sends nothing.

    It sends a `_Message`'s fields as a plain tuple. A class of ours would make the queue's actor import its module,
    while training waits.
    """

    def __init__(self, queue: Queue, rank: int) -> None:
        self._put = queue.put if rank == 0 else lambda _: None
        self._unit, self._last_sent = "", 0.0

    def say(self, text: str, is_routine: bool = False) -> None:
        """Send a line for the driver's log. A routine line is dropped where a progress bar is shown."""
        self._put((text, is_routine))

    def count(self, unit: str, done: int, total: int) -> None:
        """Send a count for the progress bar, at most once a second unless the unit has changed."""
        if unit != self._unit or time.monotonic() - self._last_sent >= _COUNT_SECONDS:
            self._put(("", False, unit, done, total))
            self._unit, self._last_sent = unit, time.monotonic()

    def follow(self, steps: Iterator["Step"], total: int) -> Iterator["Step"]:
        """Yield the training steps unchanged, and log a line at each evaluation and each twentieth of the run."""
        losses = []
        for step in steps:
            if step.loss is not None:
                losses.append(step.loss)
            if step.evaluation or step.step % math.ceil(total / _PROGRESS_LINES) == 0:
                self.say(_progress_line(step, total, losses), is_routine=not step.evaluation)
                losses = []
            yield step


def _progress_line(step: "Step", total: int, losses: list[float]) -> str:
    """Describe a step in one line, with the mean of `losses` and the accuracies of any evaluation."""
    parts = [f"{step.stage}: step {step.step} of {total}"]
    if losses:
        parts.append(f"loss {fmean(losses):.3f}")
    if step.evaluation:
        accuracies = {"held-out": step.evaluation.held_out, "dev": step.evaluation.dev}
        parts += [f"{rows} accuracy {accuracy:.1%}" for rows, accuracy in accuracies.items() if accuracy is not None]
    return ", ".join(parts)


@contextmanager
def logged_progress(output: str) -> Iterator[Queue]:
    """Yield a queue for the workers' progress, and show what arrives in the driver's log, progress bar and gauges."""
    queue, gauges = Queue(actor_options=connection.on_driver_node()), ProgressGauges(output)

    def relay() -> None:
        with ProgressMeter("") as meter:
            for message in starmap(_Message, iter(queue.get, None)):
                if message.unit:
                    if message.unit != meter.unit:
                        meter.unit = message.unit
                        meter.restart(message.done)
                    meter.show(message.done, message.total)
                    gauges.show(message.unit, message.done, message.total)
                elif not (message.is_routine and meter.is_bar):
                    log.info("%s", message.text)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield queue
    finally:
        queue.put(None)
        thread.join()
        queue.shutdown()
