"""Before a run with --fast scores anything, its workers try every step on a random sample of its rows."""

import logging
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from random import Random
from threading import get_ident
from typing import Any

from recam.cluster.failures import WorkersKeepFailing
from recam.cluster.paths import require_visible
from recam.cluster.placement import Placement
from recam.core.agreement import Trial, most_learning_rows, plan_run
from recam.core.errors import NotVisible, RecamError, ShardError, first_line
from recam.core.formats import Thresholds
from recam.core.records import Question, chunks
from recam.core.timings import Step, take_seconds, timed
from recam.inference.fast import try_all_steps
from recam.outputs.fast_plan import is_plan_for, read_plan, write_plan
from recam.outputs.results import ResultsFolder
from recam.report.progress import ProgressMeter
from recam.scoring.rounds import Rounds
from recam.scoring.run_progress import RunProgress
from recam.scoring.slice_tasks import SliceTask, open_slice
from recam.scoring.worker import ScoringConfig, ScoringWorker

_GROUP_ROWS = 64  # the same for any number of workers, since a batch's other rows may change a row's rounding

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
    """This worker tries every step of --fast on groups of sample rows, and writes no results."""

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
    """Return the confidence thresholds with which --fast is to score `tasks`, learning them first if need be.

    Thresholds that were stored for the same input files are reused. Otherwise workers score a sample of rows both
    cheaply and exactly, to learn or re-check them, and the outcome is stored. The result is empty if none can be used.
    """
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
    """A sampler draws new rows without replacement, and has workers try them. Its order depends on the shards alone."""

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
            groups += [SampleGroup(number, chunk) for number, chunk in enumerate(chunks(rows, _GROUP_ROWS), first)]
            numbers_by_sample.append(range(first, len(groups)))
        found = self._try_all(groups)
        return [[trial for number in numbers for trial in found.get(number, [])] for numbers in numbers_by_sample]

    def _row_at(self, place: int) -> SliceTask:
        index = bisect_right(self._starts, place) - 1
        task = self._tasks[index]
        return replace(task, part=replace(task.part, first_row=task.new_rows[place - self._starts[index]], rows=1))

    def _try_all(self, groups: Sequence[SampleGroup]) -> dict[int, list[Trial]]:
        """Have Ray workers score groups of sample rows both cheaply and exactly, and return the comparisons by group.

        A group that keeps killing its worker is left out, and the later scoring finds the row that is to blame.
        """
        rounds = _SampleRounds(self._config, groups, self._meter, self._progress)
        log.info("Reading a sample of %d rows both ways, for --fast.", rounds.total_rows)
        self._meter.restart()
        try:
            if groups:
                rounds.run(self._placement.at_most(len(groups)))
        except WorkersKeepFailing as error:
            log.warning("Part of the sample is left out. %s", first_line(error))
        self._placement = replace(self._placement, fallback=rounds.fallback or self._placement.fallback)
        if len(rounds.results) < len(groups) or not all(result.is_whole for result in rounds.results):
            self.is_complete = False
        return {result.number: result.trials for result in rounds.results}


class _SampleRounds(Rounds[SampleGroup]):
    task_noun = "sample group"
    # Scoring finds what kills workers, so the sample gives up soon.
    fruitless_rounds, may_blame_tuned_path = 2, False

    def __init__(
        self, config: ScoringConfig, groups: Sequence[SampleGroup], meter: ProgressMeter, progress: RunProgress
    ) -> None:
        super().__init__(SampleWorker, config, {str(group.number): group for group in groups}, config.execution)
        self._meter, self._progress = meter, progress
        self.total_rows, self._done_rows = sum(len(group.rows) for group in groups), 0
        self.results: list[SampleResult] = []

    def _grouped(self, placement: Placement, crashed: Collection[str]) -> list[SampleGroup]:
        return list(self._open.values())

    def _note(self, outcome: SampleResult | RecamError, placement: Placement) -> None:
        if isinstance(outcome, RecamError):
            raise outcome
        self.results.append(outcome)
        self._done_rows += len(self._open.pop(str(outcome.number)).rows)
        self._meter.show(self._done_rows, self.total_rows)
        self._progress.show("sampling", self._done_rows, self.total_rows)
        self._progress.add(0, outcome.seconds)
