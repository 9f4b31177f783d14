"""A scoring worker reads, scores and commits slices."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby, islice
from threading import Lock, get_ident
from typing import TYPE_CHECKING, Any

import ray

from recam.cluster.actors import TaskActor
from recam.cluster.paths import require_visible
from recam.cluster.placement import Placement
from recam.cluster.watchdog import WatchdogConfig
from recam.core import heartbeat
from recam.core.errors import NotVisible, RecamError, ShardError
from recam.core.formats import Thresholds
from recam.core.imports import importing
from recam.core.options import ExecutionOptions
from recam.core.records import Outcome, Question
from recam.core.timings import Step, take_seconds, timed
from recam.inference.fast import answer_fast
from recam.inference.subtasks import by_system
from recam.inputs.slices import SliceReader
from recam.scoring.crash_tracker import Attempt, answer_tracked, tracked
from recam.scoring.slice_tasks import OpenSlice, SharedConfig, SliceTask, open_slice
from recam.storage import files
from recam.storage.cache_files import Caches

if TYPE_CHECKING:
    from recam.systems.chain import Scorer


@dataclass(frozen=True)
class ScoringConfig:
    shared: "ray.ObjectRef[SharedConfig]"
    execution: ExecutionOptions
    paths: list[str]
    caches: Caches
    thresholds: Thresholds = field(default_factory=dict)  # of --fast; without any, every row is read exactly


@dataclass(frozen=True)
class SliceResult:
    destination: str
    hardware: dict[str, Any]
    answered: int  # the rows that went to a model
    seconds: dict[Step, float]  # the worker's, since its last result


class ScoringWorker(TaskActor):
    """This Ray Data actor reads, scores and commits slices, so no row passes through the driver or the object store.

    The job needs no CPU beyond the actors' own, and so cannot starve when they hold all that the cluster has.
    """

    def __init__(self, config: ScoringConfig, placement: Placement, tracker: Any, watch: WatchdogConfig) -> None:
        # Nothing here may fail, since Ray would report it as a dead actor.
        super().__init__(watch)
        self._config, self._placement, self._tracker = config, placement, tracker
        self._checked_paths = False
        self._readers: defaultdict[int, SliceReader] = defaultdict(SliceReader)  # by thread
        self._starting = Lock()
        self._started: Scorer | None = None

    def process(self, tasks: Sequence[SliceTask]) -> list[SliceResult | RecamError]:
        # An expected error is returned, since whatever is raised counts as a crash.
        try:
            return self._process(tasks)
        except RecamError as error:
            return [error]

    def _process(self, tasks: Sequence[SliceTask]) -> list[SliceResult | RecamError]:
        """Read and score several slices of input files, and write each slice's results to storage on its own.

        Their rows are scored together, so that they fill the batches. It returns a record of each slice's work, or the
        error that kept the slice from being read or written.
        """
        if not self._checked_paths:
            require_visible(self._config.paths)
            self._checked_paths = True
        read = self._read(tasks)
        unreadable: list[SliceResult | RecamError] = [error for error in read if isinstance(error, RecamError)]
        slices = [opened for opened in read if isinstance(opened, OpenSlice)]
        self._settle(slices)
        for opened in slices:
            while opened.rest:  # its passages are too long to hold at once
                with self._tracked("reading", [opened.task], opened.rest.first_row):
                    opened.read_on(self._shared)
                self._settle([opened])
        return [*unreadable, *self._commit(slices)]

    def _read(self, tasks: Sequence[SliceTask]) -> list[OpenSlice | RecamError]:
        def read_shard(shard_tasks: Sequence[SliceTask], reader: SliceReader) -> list[OpenSlice | RecamError]:
            slices: list[OpenSlice | RecamError] = []
            try:
                require_visible([shard_tasks[0].part.shard.uri])
                for task in shard_tasks:
                    slices.append(open_slice(task, reader, self._shared))
            except (NotVisible, ShardError) as error:
                slices.append(error)
            return slices

        by_shard = [list(shard_tasks) for _, shard_tasks in groupby(tasks, lambda task: task.part.shard)]
        # The first shard is the one that the last tasks may have left off in.
        readers = [self._readers[get_ident()], *(SliceReader() for _ in by_shard[1:])]
        with self._tracked("reading", tasks):
            return list(chain.from_iterable(files.in_parallel(read_shard, by_shard, readers)))

    def _commit(self, slices: Sequence[OpenSlice]) -> list[SliceResult | RecamError]:
        def commit(opened: OpenSlice) -> SliceResult | RecamError:
            try:
                opened.commit(self._shared)
            except ShardError as error:
                return error
            return SliceResult(opened.task.destination, hardware, opened.answered, {})

        if not slices:
            return []
        hardware = {**self._scorer.runtime.describe(), "threads": self._placement.threads}
        tasks = [opened.task for opened in slices]
        with self._tracked("writing", tasks):
            results = files.in_parallel(commit, slices)
        return [
            replace(result, seconds=take_seconds()) if isinstance(result, SliceResult) else result for result in results
        ]

    @contextmanager
    def _tracked(self, step: Step, tasks: Sequence[SliceTask], from_row: int = 0) -> Iterator[None]:
        attempts = [Attempt(task.destination, f"{step} from {from_row}") for task in tasks]
        with tracked(self._tracker, attempts) as is_hopeless:
            if is_hopeless:
                part = tasks[0].part
                raise ShardError(part.shard.uri, f"{step} {part} crashed its worker again and again")
            with timed(step):
                yield

    def _settle(self, slices: Sequence[OpenSlice]) -> None:
        def prove_health() -> None:
            for system in by_system(self._shared.settings, questions):
                if system:
                    self._scorer.warm_up(system)

        if not slices:
            return
        questions = [question for opened in slices for question in opened.questions]
        attempts = [Attempt(opened.task.destination, f"scoring from {len(opened.settled)}") for opened in slices]
        outcomes = iter(answer_tracked(self._tracker, attempts, questions, self._answer, prove_health))
        self._scorer.save_summaries()
        for opened in slices:
            opened.settle(list(islice(outcomes, len(opened.questions))), self._shared)

    def _answer(self, questions: Sequence[Question]) -> list[Outcome]:
        return answer_fast(self._shared.settings, questions, self._scorer, self._config.thresholds)

    @property
    def _takes_fast_steps(self) -> bool:
        return bool(self._config.thresholds)

    @cached_property
    def _shared(self) -> SharedConfig:
        return ray.get(self._config.shared)

    @property
    def _scorer(self) -> "Scorer":
        with timed(None), heartbeat.waiting("a worker to import torch"), importing():
            from recam.cluster.worker import start_worker  # the driver imports this module, and needs no torch

        with self._starting:
            config, summaries = self._config, self._shared.settings.summaries
            self._started = self._started or start_worker(
                config.execution, self._placement, config.caches, (), summaries, self._takes_fast_steps
            )
            return self._started
