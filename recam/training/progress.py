"""Progress from the first worker to the driver. Workers' own output stays in Ray's logs, so it takes a queue."""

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
    """A line, or a count."""

    text: str
    is_routine: bool  # a progress bar says as much
    unit: str = ""
    done: int = 0
    total: int = 0


class WorkerProgress:
    """It sends a _Message's fields, since a class of ours would make the queue import its module, while we wait."""

    def __init__(self, queue: Queue, rank: int) -> None:
        self._put = queue.put if rank == 0 else lambda _: None
        self._unit, self._counted = "", 0.0

    def say(self, text: str, is_routine: bool = False) -> None:
        self._put((text, is_routine))

    def count(self, unit: str, done: int, total: int) -> None:
        if unit != self._unit or time.monotonic() - self._counted >= _COUNT_SECONDS:
            self._put(("", False, unit, done, total))
            self._unit, self._counted = unit, time.monotonic()

    def follow(self, steps: Iterator["Step"], total: int) -> Iterator["Step"]:
        losses = []
        for step in steps:
            losses += [] if step.loss is None else [step.loss]
            if step.evaluation or step.step % math.ceil(total / _PROGRESS_LINES) == 0:
                parts = [
                    f"{step.stage}: step {step.step} of {total}",
                    *([f"loss {fmean(losses):.3f}"] if losses else ()),
                ]
                shares = {"held-out": step.evaluation.held_out, "dev": step.evaluation.dev} if step.evaluation else {}
                parts += [f"{rows} accuracy {share:.1%}" for rows, share in shares.items() if share is not None]
                self.say(", ".join(parts), not step.evaluation)
                losses = []
            yield step


@contextmanager
def logged_progress(output: str) -> Iterator[Queue]:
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
