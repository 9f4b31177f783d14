"""One loop gets all of a scoring run's tasks done on Ray Data's actors, in as many rounds as it takes.

Ray is not asked to retry a task whose worker died: it would wait for ever for a node that never returns, and would
repeat for ever a task that kills its process. The task stays open, and the next round takes it up on new actors.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import ray
from ray.exceptions import RayError

from recam.cluster import connection
from recam.cluster.actors import on_actors
from recam.cluster.failures import WorkersKeepFailing, last_line
from recam.cluster.monitor import monitored
from recam.cluster.placement import Placement
from recam.core.errors import TunedPathError
from recam.core.options import ExecutionOptions
from recam.core.wording import counted
from recam.scoring.crash_tracker import CrashTracker

Task = TypeVar("Task")

_LOSSES_PER_WORKER = 8  # then a round ends, or workers that die as they start would be offered every task in turn

log = logging.getLogger(__name__)


class Rounds(ABC, Generic[Task]):
    """A subclass says how one kind of task is grouped and what its outcomes mean, and `run` gets them all done.

    Each actor is built as `actor(config, placement, crash_tracker, watchdog_config)`.
    """

    task_noun: str  # for messages
    fruitless_rounds = 4  # in a row, before the workers are given up
    may_blame_tuned_path = True  # on a GPU they are then tried as often without it
    groups_at_once = 1  # on one actor

    def __init__(self, actor: type, config: Any, tasks: dict[str, Task], execution: ExecutionOptions) -> None:
        self._actor, self._config, self._execution = actor, config, execution
        self._open = tasks  # by the name under which an actor tells the crash tracker of them
        self.fallback: str | None = None  # why the tuned path is given up

    @abstractmethod
    def _grouped(self, placement: Placement, crashed: Collection[str]) -> Sequence[Any]:
        """Divide the unfinished tasks into groups that are each sent to one Ray actor, and return the groups.

        A task that was in a crash must go alone.
        """

    @abstractmethod
    def _note(self, outcome: Any, placement: Placement) -> None:
        """Record one result that a Ray actor sent back, and remove its task from the unfinished ones."""

    def _close_finished(self) -> None:
        """Remove from the unfinished tasks those that need no retry, although no result has come back for them.

        By default it removes none.
        """

    def run(self, placement: Placement) -> None:
        """Run all tasks on a pool of Ray actors, and retry the unfinished ones in further rounds until none is left.

        If several rounds in a row get nowhere, the workers fall back from recam's own GPU code to plain Transformers.
        Where there is nothing to fall back from, it raises `WorkersKeepFailing`.
        """
        tracker: Any = ray.remote(CrashTracker).options(**connection.on_driver_node()).remote()
        self.fallback = placement.fallback
        fruitless, progress = 0, (len(self._open), 0)
        groups_at_once, crashed = self.groups_at_once, frozenset[str]()
        with monitored(self._execution, placement) as monitor:
            while True:
                arguments = (self._config, placement, tracker, monitor.watch)
                failure = self._run_round(arguments, self._grouped(placement, crashed), placement, groups_at_once)
                self._close_finished()
                if not self._open:
                    return
                report = ray.get(tracker.report.remote())
                # A suspect must have its actor to itself, or its crash would count against another task too.
                groups_at_once, crashed = 1 if report.has_suspects else self.groups_at_once, report.crashed
                earlier, progress = progress, (len(self._open), report.rows_tried_alone)
                fruitless = fruitless + 1 if progress == earlier else 0
                if fruitless == self.fruitless_rounds:
                    cause = report.last_error or monitor.last_stall() or failure or "their processes die"
                    if not (self.may_blame_tuned_path and self._is_on_tuned_path(placement)):
                        raise WorkersKeepFailing.because(cause)
                    self.fallback, fruitless = f"workers on the tuned path kept failing: {cause}", 0
                unfinished = counted(len(self._open), self.task_noun)
                log.warning("Workers failed, and left %s unfinished. Trying again.", unfinished)
                # The pool may have lost a node, and then works with the actors that it can start.
                placement = replace(placement.at_most(len(self._open)), fallback=self.fallback)

    def _run_round(
        self, arguments: tuple[Any, ...], groups: Sequence[Any], placement: Placement, at_once: int
    ) -> str | None:
        """Run each group of tasks once on a pool of Ray actors, and record the results as they come.

        It returns the reason if a failure ended the round early, and else None.
        """
        verbose, losses = self._execution.verbose, _LOSSES_PER_WORKER * placement.all_processes
        try:
            for outcome in on_actors(self._actor, arguments, groups, placement, verbose, at_once, losses=losses):
                if isinstance(outcome, TunedPathError):
                    self.fallback = outcome.reason
                    return outcome.reason
                self._note(outcome, placement)
        except RayError as failure:
            log.debug("%s", failure)
            return last_line(failure)
        return None

    def _is_on_tuned_path(self, placement: Placement) -> bool:
        return placement.use_gpu and self._execution.tuned_gpu and not self.fallback
