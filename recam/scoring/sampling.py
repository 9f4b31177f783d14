"""Before a run with --fast scores anything, its workers try every step on a random sample of its rows."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from random import Random
from threading import get_ident
from typing import Any

from ray.exceptions import RayError

from recam.cluster.actors import on_actors
from recam.cluster.failures import last_line
from recam.cluster.paths import require_visible
from recam.cluster.placement import Placement
from recam.core.agreement import Trial, most_learning_rows, plan_run
from recam.core.errors import NotVisible, RecamError, ShardError, TunedPathError
from recam.core.formats import Thresholds
from recam.core.records import Question, chunks
from recam.core.timings import Step, take_seconds, timed
from recam.inference.fast import try_all_steps
from recam.outputs.fast_plan import is_plan_for, read_plan, write_plan
from recam.outputs.results import ResultsFolder
from recam.report.progress import ProgressMeter
from recam.scoring.run_progress import RunProgress
from recam.scoring.slice_tasks import SliceTask, open_slice
from recam.scoring.worker import ScoringConfig, ScoringWorker

_GROUP_ROWS = 64  # the same for any number of workers, since a batch's other rows may change a row's rounding
_TRIES = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleGroup:
    number: int
    rows: list[SliceTask]  # each is cut down to one row


@dataclass(frozen=True)
class SampleResult:
    number: int
    trials: list[Trial]
    seconds: dict[Step, float]
    is_whole: bool  # all of the group's rows could be read


class SampleWorker(ScoringWorker):
    """Takes sample groups in place of slices, and writes no results."""

    _takes_fast_steps = True

    def _process(self, group: Any) -> list[Any]:
        require_visible(self._config.paths)
        reader, questions, is_whole = self._readers[get_ident()], list[Question](), True
        for task in group.rows:
            try:
                with timed("reading"):
                    questions += open_slice(task, reader, self._shared).questions
            except (ShardError, NotVisible):  # scoring meets the error again, and reports it
                is_whole = False
        trials = try_all_steps(self._shared.settings, questions, self._scorer)
        self._scorer.save_summaries()
        return [SampleResult(group.number, trials, take_seconds(), is_whole)]


def settle_thresholds(
    results: ResultsFolder,
    tasks: Sequence[SliceTask],
    config: ScoringConfig,
    placement: Placement,
    meter: ProgressMeter,
    progress: RunProgress,
) -> Thresholds:
    """Return the thresholds to score `tasks` under, once they are audited and stored."""
    agreement, origins = results.settings.agreement, {results.origins[task.part.shard] for task in tasks}
    assert agreement
    plan = read_plan(results.folder, results.fingerprint)
    if not plan or not is_plan_for(plan, origins):
        sampler = _RowSampler(tasks, 2 * most_learning_rows(agreement), config, placement, meter, progress)
        plan = plan_run(agreement, sampler.rows, plan, sampler)
        if plan.status == "too_few_rows" and not sampler.is_complete:
            plan = plan.model_copy(update={"status": "sample_lost"})
        progress.require_lease()
        # A plan that was made without all of its sample serves this run alone.
        write_plan(results.folder, results.fingerprint, plan, origins if sampler.is_complete else [])
    return plan.thresholds if plan.audit else {}


class _RowSampler:
    """Draws new rows without replacement, in an order that depends on the shards alone, and has workers try them."""

    def __init__(
        self,
        tasks: Sequence[SliceTask],
        most: int,
        config: ScoringConfig,
        placement: Placement,
        meter: ProgressMeter,
        progress: RunProgress,
    ) -> None:
        self._config, self._placement, self._meter, self._progress = config, placement, meter, progress
        self._tasks = sorted(tasks, key=lambda task: (task.part.shard.uri, task.part.index))
        self._starts = list(accumulate((task.part.rows - task.reused.bit_count() for task in self._tasks), initial=0))
        self.rows, self.is_complete = self._starts[-1], True
        self._places = iter(Random(0).sample(range(self.rows), min(self.rows, most)))

    def __call__(self, sizes: Sequence[int]) -> list[list[Trial]]:
        groups: list[SampleGroup] = []
        numbers_by_sample = []
        for size in sizes:
            rows, first = map(self._row_at, sorted(islice(self._places, size))), len(groups)
            groups += [SampleGroup(number, some) for number, some in enumerate(chunks(rows, _GROUP_ROWS), first)]
            numbers_by_sample.append(range(first, len(groups)))
        found = self._try_all(groups)
        return [[trial for number in numbers for trial in found.get(number, [])] for numbers in numbers_by_sample]

    def _row_at(self, place: int) -> SliceTask:
        index = bisect_right(self._starts, place) - 1
        task = self._tasks[index]
        return replace(task, part=replace(task.part, first_row=task.new_rows[place - self._starts[index]], rows=1))

    def _try_all(self, groups: Sequence[SampleGroup]) -> dict[int, list[Trial]]:
        """Return the trials by group. A group that keeps killing its worker is left out, and scoring finds its row."""
        found: dict[int, list[Trial]] = {}
        total = sum(len(group.rows) for group in groups)
        log.info("Reading a sample of %d rows both ways, for --fast.", total)
        self._meter.restart()
        for _ in range(_TRIES):
            if missing := [group for group in groups if group.number not in found]:
                try:
                    self._try_once(missing, found, total)
                except RayError as error:
                    log.warning("Workers failed on the sample: %s", last_line(error))
        self.is_complete &= len(found) == len(groups)
        return found

    def _try_once(self, groups: Sequence[SampleGroup], found: dict[int, list[Trial]], total: int) -> None:
        placement, verbose = self._placement.at_most(len(groups)), self._config.execution.verbose
        arguments = (self._config, placement, None)
        for outcome in on_actors(SampleWorker, arguments, groups, placement, verbose, losses=len(groups)):
            if isinstance(outcome, TunedPathError):
                self._placement = replace(self._placement, fallback=outcome.reason)
                return
            if isinstance(outcome, RecamError):
                raise outcome
            found[outcome.number] = outcome.trials
            self.is_complete &= outcome.is_whole
            done = min(total, _GROUP_ROWS * len(found))
            self._meter.show(done, total)
            self._progress.show("sampling", done, total)
            self._progress.add(0, outcome.seconds)
