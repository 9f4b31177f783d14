"""Getting slices scored on Ray Data, in as many rounds as it takes.

Ray does not retry a slice whose worker died: it would wait for ever for a node that never returns, and would repeat
for ever a row that kills its process. The slice is left uncommitted, and the next round takes it up.
"""

import logging
import math
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from recam.cluster import connection
from recam.cluster.actors import on_actors
from recam.cluster.failures import keep_failing, last_line
from recam.cluster.gauges import ProgressGauges
from recam.cluster.monitor import WorkerMonitor, monitored
from recam.cluster.paths import require_visible, shared_paths
from recam.cluster.placement import Placement, place, room_now
from recam.core.errors import NotVisible, RecamError, ShardError, TunedPathError
from recam.core.options import ExecutionOptions, ShardJobOptions
from recam.core.wording import counted
from recam.inputs.slices import PIECE_BYTES
from recam.outputs.results import ResultsFolder, ShardWork
from recam.report.progress import ProgressMeter
from recam.scoring.crash_tracker import CrashTracker
from recam.scoring.run_progress import RunProgress
from recam.scoring.sampling import settle_thresholds
from recam.scoring.shard_pool import ShardPool
from recam.scoring.slice_tasks import Overrides, SharedConfig, SliceTask, plan_shard
from recam.scoring.worker import ScoringConfig, ScoringWorker, SliceResult
from recam.scoring.workers import Workers
from recam.storage import files
from recam.storage.cache_files import Caches
from recam.systems import GPU_GROUP_ROWS

_CPU_GROUP_ROWS = 16
_GROUPS_AT_ONCE = 2  # one has the models, while the other is being read, tokenized or written
_FRUITLESS_ROUNDS = 4
_LOSSES_PER_WORKER = 8  # then a round ends, or workers that die as they start would be offered every slice in turn
_SLICE_BYTES = 32 << 10  # of the smallest slice of ordinary rows, compressed or not

log = logging.getLogger(__name__)


def score_shards(
    options: ShardJobOptions,
    results: ResultsFolder,
    shared: SharedConfig,
    caches: Caches,
    progress: RunProgress,
    overrides: Overrides | None,
    workers: Workers,
) -> tuple[list[dict[str, Any]], list[ShardError]]:
    """Returns the kinds of hardware that did the work, and the shards that could not be read."""
    # The largest shards first, so that no worker ends the job alone on a long slice.
    work = sorted(results.work(), key=lambda one: -one.shard.size)
    workers.connect()
    progress.on_show = ProgressGauges(results.folder).show
    slices = options.execution.workers or sum(math.ceil((one.shard.size + 1) / _SLICE_BYTES) for one in work)
    workers.placement = placement = overrides.placement if overrides else _place(options.execution, slices)
    with (
        shared_paths([results.folder, *caches.folders], results.settings.models) as paths,
        monitored(options.execution, placement) as monitor,
        ProgressMeter("rows") as meter,
    ):
        log.info("Shards to cut into slices: %d.", len(work))
        results.begin()
        config = ScoringConfig(ray.put(shared), options.execution, paths, caches, monitor.watch)
        with closing(ShardPool(placement, monitor.watch, [shared.token.uri])) as planners:
            if room_now(placement) < placement.workers:
                planners.start(placement.workers)  # so that all the nodes boot meanwhile
            planned = planners.map(_plan_shard, work, (results.reusable(), shared))
        errors = {one.uri: found for one, found in zip(work, planned, strict=True) if isinstance(found, RecamError)}
        unreadable = [_of_one_shard(error, errors) for error in errors.values()]
        tasks = [task for found in planned if isinstance(found, list) for task in found]
        if tasks and not overrides:
            placement = _place(options.execution, len(tasks))
        if tasks and results.settings.agreement:
            thresholds = settle_thresholds(results, tasks, config, placement, meter, progress)
            config = replace(config, thresholds=thresholds)
        rounds = _Rounds(config, tasks, meter, progress, monitor, overrides.worker if overrides else ScoringWorker)
        if tasks:
            doing = "Summarizing" if results.settings.summaries else "Scoring"
            rounds.run(placement.for_fast(results.settings, len(tasks)) if config.thresholds else placement, doing)
    return rounds.hardware, unreadable + list(rounds.unreadable.values())


def _plan_shard(work: ShardWork, context: Any) -> list[SliceTask]:
    require_visible([work.uri])
    return plan_shard(work, context)


def _place(execution: ExecutionOptions, slices: int) -> Placement:
    placement = place(execution)
    return place(replace(execution, workers=slices)) if placement.workers > slices else placement


def _of_one_shard(error: RecamError, shards: Collection[str]) -> ShardError:
    """Raises any other."""
    if isinstance(error, NotVisible) and error.path in shards and not files.stat(error.path):  # no node has it any more
        return ShardError(error.path, "it vanished while the run went on")
    if isinstance(error, ShardError):
        return error
    raise error


def grouped(tasks: Sequence[SliceTask], placement: Placement, crashed: Collection[str]) -> list[list[SliceTask]]:
    """Return the slices that a worker scores together: many for a GPU, and for a CPU enough to keep its threads busy.

    A slice that was in a crash goes alone, so that the next crash shows whether it was the cause.
    """
    share = sum(task.part.rows for task in tasks) // (_GROUPS_AT_ONCE * placement.all_processes) + 1
    enough = share if placement.use_gpu else min(share, _CPU_GROUP_ROWS)  # every worker needs some
    groups: list[list[SliceTask]] = []
    rows, size, is_open = 0, 0, False
    for task in tasks:
        is_too_large = rows + task.part.rows > GPU_GROUP_ROWS or size + task.part.size > PIECE_BYTES
        if not is_open or task.destination in crashed or is_too_large:
            groups.append([])
            rows, size = 0, 0
        groups[-1].append(task)
        rows, size = rows + task.part.rows, size + task.part.size
        is_open = rows < enough and task.destination not in crashed
    return groups


class _Rounds:
    def __init__(
        self,
        config: ScoringConfig,
        tasks: list[SliceTask],
        meter: ProgressMeter,
        progress: RunProgress,
        monitor: WorkerMonitor,
        worker: type,
    ) -> None:
        self._config, self._meter, self._monitor, self._worker = config, meter, monitor, worker
        self._progress = progress
        self._fallback: str | None = None  # why the tuned path is given up
        self._open = {task.destination: task for task in tasks}
        self._total, self._done = sum(task.part.rows for task in tasks), 0
        self.hardware: list[dict[str, Any]] = []
        self.unreadable: dict[str, ShardError] = {}

    def run(self, placement: Placement, doing: str) -> None:
        tracker: Any = ray.remote(CrashTracker).options(**connection.on_driver_node()).remote()
        fruitless, progress = 0, (len(self._open), 0)
        log.info("%s %s on %s.", doing, counted(self._total, "row"), placement)
        self._meter.restart()
        self._meter.show(0, self._total)
        self._progress.show("scoring", 0, self._total)
        isolating, crashed = False, frozenset[str]()
        while True:
            groups = grouped(list(self._open.values()), placement, crashed)
            failure = self._round(groups, placement, tracker, 1 if isolating else _GROUPS_AT_ONCE)
            self._forget_committed()
            if not self._open:
                return
            report = ray.get(tracker.report.remote())
            isolating, crashed = report.has_suspects, report.crashed
            earlier, progress = progress, (len(self._open), report.rows_tried_alone)
            fruitless = fruitless + 1 if progress == earlier else 0
            cause = report.last_error or self._monitor.last_stall() or failure or "their processes die"
            is_tuned = placement.use_gpu and self._config.execution.tuned_gpu and not self._fallback
            if fruitless == _FRUITLESS_ROUNDS and is_tuned:
                self._fallback, fruitless = f"workers on the tuned path kept failing: {cause}", 0
            if fruitless == _FRUITLESS_ROUNDS:
                raise keep_failing(cause)
            log.warning("Workers failed, and left %s unfinished. Trying again.", counted(len(self._open), "slice"))
            # The pool may have lost a node, and then works with the actors that it can start.
            placement = replace(placement.at_most(len(self._open)), fallback=self._fallback)

    def _round(self, groups: list[list[SliceTask]], placement: Placement, tracker: Any, at_once: int) -> str | None:
        """Returns Ray's reason, if it ended the round early."""
        arguments, verbose = (self._config, placement, tracker), self._config.execution.verbose
        losses = _LOSSES_PER_WORKER * placement.all_processes
        try:
            for outcome in on_actors(self._worker, arguments, groups, placement, verbose, at_once, losses=losses):
                if isinstance(outcome, TunedPathError):
                    self._fallback = outcome.reason
                    return outcome.reason
                if isinstance(outcome, RecamError):
                    error = _of_one_shard(outcome, {task.part.shard.uri for task in self._open.values()})
                    self.unreadable[error.source] = error
                else:
                    self._note(outcome, placement)
        except RayError as failure:
            log.debug("%s", failure)
            return last_line(failure)
        return None

    def _note(self, result: SliceResult, placement: Placement) -> None:
        if not self.hardware:  # the workers' start says nothing of the time that is left
            working = sum(seconds for step, seconds in result.seconds.items() if step != "loading")
            self._meter.restart(seconds_ago=working)
            self._progress.count_from(working)
        self._done += self._open.pop(result.destination).part.rows
        if not any(kind == result.hardware | {"workers": kind["workers"]} for kind in self.hardware):
            self.hardware.append({**result.hardware, "workers": placement.workers})
            if reason := result.hardware.get("fallback"):
                log.warning("A worker has left the tuned path, since %s.", reason)
        self._meter.show(self._done, self._total)
        self._progress.show("scoring", self._done, self._total)
        self._progress.add(result.answered, result.seconds)

    def _forget_committed(self) -> None:
        """A worker may have died between its commit and its result."""
        folders = {uri.rpartition("/")[0] for uri in self._open}
        present = {file.uri for folder in folders for file in files.walk(folder)}
        for uri, task in list(self._open.items()):
            if task.part.shard.uri in self.unreadable or uri in present:
                self._done += self._open.pop(uri).part.rows
