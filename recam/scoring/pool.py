"""A run's missing slices are scored in three steps: shards are cut, --fast tries a sample, and workers score."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import ray

from recam.cluster.gauges import ProgressGauges
from recam.cluster.paths import require_visible, shared_paths
from recam.cluster.placement import Placement, place, room_now
from recam.core.errors import NotVisible, RecamError, ShardError
from recam.core.options import ExecutionOptions, ShardJobOptions
from recam.core.wording import counted
from recam.inputs.slices import PIECE_BYTES
from recam.outputs.history import latest_records
from recam.outputs.results import ResultsFolder, ShardWork
from recam.report.progress import ProgressMeter
from recam.scoring.rounds import Rounds
from recam.scoring.run_progress import RunProgress
from recam.scoring.sampling import settle_thresholds
from recam.scoring.slice_tasks import Overrides, SharedConfig, SliceTask, plan_shard
from recam.scoring.worker import ScoringConfig, ScoringWorker, SliceResult
from recam.scoring.workers import Workers
from recam.storage import files
from recam.storage.cache_files import Caches
from recam.systems import GPU_GROUP_ROWS

_CPU_GROUP_ROWS = 16
_GROUPS_AT_ONCE = 2  # one has the models, while the other is being read, tokenized or written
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
    """Cut the unfinished input files into slices of rows, and score on Ray workers those that have no results yet.

    With --fast, its confidence thresholds are settled first. It returns the kinds of hardware that did the work, and an
    error for each file that could not be read.
    """
    # The largest shards go first, so that no worker ends the job alone on a long slice.
    all_work = sorted(results.work(), key=lambda work: -work.shard.size)
    workers.connect()
    progress.on_show = ProgressGauges(results.folder).show
    most_slices = sum(math.ceil((work.shard.size + 1) / _SLICE_BYTES) for work in all_work)
    placement = (
        overrides.placement if overrides else _place(options.execution, options.execution.workers or most_slices)
    )
    workers.placement = placement
    with (
        shared_paths([results.folder, *caches.folders], results.settings.models) as paths,
        ProgressMeter("rows") as meter,
    ):
        results.begin()
        tasks, unreadable = _plan(all_work, results, shared, workers, room_now(placement) < placement.workers)
        if not tasks:
            return [], unreadable
        if not overrides:
            placement = _place(options.execution, len(tasks))
        config = ScoringConfig(ray.put(shared), options.execution, paths, caches)
        if results.settings.agreement:
            config = replace(config, thresholds=settle_thresholds(results, tasks, config, placement, meter, progress))
        if config.thresholds:
            placement = placement.for_fast(results.settings, len(tasks))
        rounds = _SliceRounds(overrides.worker if overrides else ScoringWorker, config, tasks, meter, progress)
        doing = "Summarizing" if results.settings.summaries else "Scoring"
        log.info("%s %s on %s.", doing, counted(rounds.total_rows, "row"), placement)
        rounds.run(placement)
    return rounds.hardware, unreadable + list(rounds.unreadable.values())


def _plan(
    all_work: Sequence[ShardWork], results: ResultsFolder, shared: SharedConfig, workers: Workers, lacks_nodes: bool
) -> tuple[list[SliceTask], list[ShardError]]:
    """Cut the input files into slices of rows, and return a scoring task for each slice that still needs a model.

    It also returns an error for each file that could not be read.
    """
    log.info("Shards to cut into slices: %d.", len(all_work))
    read = [file for work in all_work for file in (work.shard, *work.earlier)]
    # A shard may have killed the last run's driver. If it kills a worker instead, it costs only itself.
    earlier = [record for record in latest_records(results.folder, 2).values() if record.get("run") != shared.run_id]
    was_killed = any(record["status"] == "unfinished" for record in earlier)
    planned = workers.run_tasks(_plan_shard, all_work, (results.reusable(), shared), read, lacks_nodes, was_killed)
    tasks, unreadable = [], []
    for work, outcome in zip(all_work, planned, strict=True):
        if isinstance(outcome, RecamError):
            unreadable.append(_as_shard_error(outcome, [work.uri]))
        else:
            tasks += outcome
    return tasks, unreadable


def _plan_shard(work: ShardWork, context: Any) -> list[SliceTask]:
    require_visible([work.uri])
    return plan_shard(work, context)


def _place(execution: ExecutionOptions, slices: int) -> Placement:
    """Return the plan for a scoring job's workers on the cluster, with no more workers than it has `slices` of rows."""
    placement = place(execution)
    return place(replace(execution, workers=slices)) if placement.workers > slices else placement


def _as_shard_error(error: RecamError, shard_uris: Collection[str]) -> ShardError:
    """Return an error as a `ShardError` if it concerns only one input file, and raise it if it concerns the job."""
    if isinstance(error, NotVisible) and error.path in shard_uris and not files.stat(error.path):
        return ShardError(error.path, "it vanished while the run went on")  # since the driver cannot see it either
    if isinstance(error, ShardError):
        return error
    raise error


def grouped(tasks: Sequence[SliceTask], placement: Placement, crashed: Collection[str]) -> list[list[SliceTask]]:
    """Divide the pending slices of rows into groups, each of which one worker scores together, and return the groups.

    A group has many slices for a GPU, and for a CPU enough to keep its threads busy. A slice that was in a crash goes
    alone, so that the next crash shows whether it was the cause.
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


class _SliceRounds(Rounds[SliceTask]):
    """These rounds score slices, show the progress, and note the hardware and the shards that cannot be read."""

    task_noun = "slice"
    groups_at_once = _GROUPS_AT_ONCE

    def __init__(
        self,
        actor: type,
        config: ScoringConfig,
        tasks: Sequence[SliceTask],
        meter: ProgressMeter,
        progress: RunProgress,
    ) -> None:
        super().__init__(actor, config, {task.destination: task for task in tasks}, config.execution)
        self._meter, self._progress = meter, progress
        self.total_rows, self._done_rows = sum(task.part.rows for task in tasks), 0
        self.hardware: list[dict[str, Any]] = []
        self.unreadable: dict[str, ShardError] = {}

    def run(self, placement: Placement) -> None:
        self._meter.restart()
        self._show_progress()
        super().run(placement)

    def _grouped(self, placement: Placement, crashed: Collection[str]) -> list[list[SliceTask]]:
        return grouped(list(self._open.values()), placement, crashed)

    def _note(self, outcome: SliceResult | RecamError, placement: Placement) -> None:
        if isinstance(outcome, RecamError):
            error = _as_shard_error(outcome, {task.part.shard.uri for task in self._open.values()})
            self.unreadable[error.source] = error
            return
        if not self.hardware:  # the workers' start says nothing of the time that is left
            working = sum(seconds for step, seconds in outcome.seconds.items() if step != "loading")
            self._meter.restart(seconds_ago=working)
            self._progress.count_from(working)
        self._done_rows += self._open.pop(outcome.destination).part.rows
        if not any(kind == outcome.hardware | {"workers": kind["workers"]} for kind in self.hardware):
            self.hardware.append({**outcome.hardware, "workers": placement.workers})
            if reason := outcome.hardware.get("fallback"):
                log.warning("A worker has left the tuned path, since %s.", reason)
        self._show_progress()
        self._progress.add(outcome.answered, outcome.seconds)

    def _close_finished(self) -> None:
        """Remove from the pending scoring tasks those that need no retry, and count their rows as done.

        A task is a slice of an input file's rows. It needs no retry if the file is unreadable, or if its results are in
        storage already because its worker died after writing them and before reporting back.
        """
        folders = {uri.rpartition("/")[0] for uri in self._open}
        present = {file.uri for folder in folders for file in files.walk(folder)}
        for uri, task in list(self._open.items()):
            if task.part.shard.uri in self.unreadable or uri in present:
                self._done_rows += self._open.pop(uri).part.rows

    def _show_progress(self) -> None:
        self._meter.show(self._done_rows, self.total_rows)
        self._progress.show("scoring", self._done_rows, self.total_rows)
