"""These functions find the slices that a shard lacks, read them and commit them. They need neither Ray nor a model."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from recam.core.errors import RecamError, ShardError, first_line
from recam.core.formats import ANY_SUBTASK, ScoreSettings
from recam.core.records import Answer, Question, Rejection
from recam.core.text_keys import keys_of
from recam.inputs.columns import Columns
from recam.inputs.slices import Slice, SliceReader, cut
from recam.outputs.predictions import ScoredRow, scored, write_slice
from recam.outputs.results import ShardWork
from recam.outputs.reuse import EarlierAnswers, ReusableShards
from recam.outputs.row_keys import KEY, Keys, content_key
from recam.outputs.slices.names import PARTIAL, SliceName
from recam.storage import files
from recam.storage.files import File
from recam.storage.lease import LeaseToken

if TYPE_CHECKING:
    from recam.cluster.placement import Placement

_PROBED_SLICES, _PROBED_ROWS = 16, 128  # of a shard, to tell whether it has rows of another

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overrides:
    """A caller passes these to run the job with its own settings, placement and worker, in place of the options'."""

    settings: ScoreSettings
    placement: "Placement"
    worker: type  # a ScoringWorker


@dataclass(frozen=True)
class SharedConfig:
    """This configuration is the same for every slice of a run, and is sent to each worker once."""

    settings: ScoreSettings
    trained_rows: Mapping[str, set[str]]  # the keys of what each of the settings' systems was trained on
    retry_rejected: bool
    token: LeaseToken
    columns: Columns
    run_id: str

    def was_trained_on(self, row: Question) -> bool:
        keys = self.trained_rows.get(row.subtask if row.subtask in self.settings.systems else ANY_SUBTASK)
        return bool(keys and not keys.isdisjoint(keys_of([row])))


@dataclass(frozen=True)
class SliceTask:
    part: Slice
    destination: str
    reused: int = 0  # a bit for each of its rows, which is set if that has an outcome in the file `partial`

    @property
    def partial(self) -> str:
        return self.destination + PARTIAL

    @property
    def new_rows(self) -> Sequence[int]:
        """Return the numbers of the rows in this slice of an input file that have no stored result to reuse."""
        rows = range(self.part.first_row, self.part.first_row + self.part.rows)
        return [row for bit, row in enumerate(rows) if not self.reused >> bit & 1] if self.reused else rows


@dataclass
class OpenSlice:
    """An open slice is read, answered and committed by a worker. It holds the passages of one piece at a time."""

    task: SliceTask
    reader: SliceReader
    earlier: EarlierAnswers
    rest: Slice | None  # unread
    settled: list[ScoredRow] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)  # that a model has to answer
    answered: int = 0

    def read_on(self, shared: SharedConfig) -> None:
        """Read the next piece of this slice of an input file, and keep in `questions` the rows that still need a model.

        Invalid rows, and rows whose earlier answers can be reused, go straight into the slice's results.
        """
        assert self.rest and not self.questions
        with isolated(self.rest.shard.uri, f"reading {self.rest}"):
            rows, self.rest = self.reader.read_piece(self.rest, shared.settings.subtask)
            questions = [row for row in rows if isinstance(row, Question)]
            found = list(self.earlier.find(questions, shared.settings, shared.retry_rejected))
            known = {(row.row, row.gap_number) for row, _, _ in found}
            # A row's gaps are read together, so a change to one of them may change the answers of all.
            unknown = {question.row for question in questions if (question.row, question.gap_number) not in known}
            found = [(question, outcome, origin) for question, outcome, origin in found if question.row not in unknown]
            self.settled += [scored(row, row, {}) for row in rows if isinstance(row, Rejection)]
            self.settled += [scored(row, outcome, origin, shared.was_trained_on(row)) for row, outcome, origin in found]
            self.questions = [question for question in questions if question.row in unknown]

    def settle(self, outcomes: Sequence[Answer | Rejection], shared: SharedConfig) -> None:
        """Add the answers or rejections for the pending questions to the results of this slice of an input file.

        `outcomes` are in the questions' order. The questions are then dropped, to free their passages.
        """
        self.answered += len({question.row for question in self.questions})
        origin = {"run": shared.run_id}
        pairs, self.questions = zip(self.questions, outcomes, strict=True), []
        self.settled += [scored(row, outcome, origin, shared.was_trained_on(row)) for row, outcome in pairs]

    def commit(self, shared: SharedConfig, destination: str | None = None) -> None:
        assert not self.rest and not self.questions
        shared.token.confirm()  # the driver may be stalled, and another run publishing
        part = self.task.part
        with isolated(part.shard.uri, f"writing the results of {part}"):
            rows = sorted(self.settled, key=lambda row: (row.row, row.gap_number or 0))
            write_slice(destination or self.task.destination, rows, shared.settings.summaries is not None)


def plan_shard(work: ShardWork, context: tuple[ReusableShards, SharedConfig]) -> list[SliceTask]:
    """Cut an input file into slices of rows, and return a scoring task for each slice that still needs a model.

    Earlier answers to the same rows are reused. A slice that they cover wholly has its results written here. One that
    they cover in part has those answers stored for the worker that scores the rest.
    """
    (reusable, shared), reader = context, SliceReader()
    parts = cut(work.shard, shared.columns, work.most_rows)
    tasks = [
        SliceTask(part, files.join(work.slice_folder, str(SliceName(work.origin, part.index, part.count))))
        for part in parts
        if part.index not in work.done
    ]
    stored, keys, shard_id = list(work.earlier), None, work.origin.shard_id
    if reusable.has_others_than(shard_id):
        spread = parts[:: (len(parts) - 1) // _PROBED_SLICES + 1]
        probed = _keys_of((replace(part, rows=min(part.rows, _PROBED_ROWS)) for part in spread), reader)
        if reusable.holding(probed, shard_id):
            has_all = len(spread) == len(parts) and parts[0].rows <= _PROBED_ROWS
            keys = probed if has_all else _keys_of(parts, reader)
            stored += reusable.holding(keys, shard_id)
    if not stored and parts[0].rows:
        return tasks
    earlier, needed = EarlierAnswers(stored, keys), []
    for task in tasks:
        opened, unanswered = OpenSlice(task, reader, earlier, task.part), set[int]()
        while opened.rest:
            opened.read_on(shared)
            unanswered.update(question.row for question in opened.questions)
            opened.questions = []
        if not unanswered:
            opened.commit(shared)
            continue
        if opened.settled:
            opened.commit(shared, task.partial)
        if shared.retry_rejected:
            files.delete(task.destination)  # so that a slice is there only once it is done
        reused = {settled.row for settled in opened.settled} - unanswered
        needed.append(replace(task, reused=sum(1 << row - task.part.first_row for row in reused)))
    return needed


def open_slice(task: SliceTask, reader: SliceReader, shared: SharedConfig) -> OpenSlice:
    """Read the first piece of a slice of an input file, and return the object that holds it while it is scored."""
    opened = OpenSlice(task, reader, EarlierAnswers([File(task.partial, 0, "")] if task.reused else []), task.part)
    opened.read_on(shared)
    return opened


def attempt(function: Callable[[Any, Any], Any], shared: Any, task: Any) -> Any:
    """Call `function(task, shared)` for the input file `task.uri`, and return its result or the error that it raises.

    An unexpected error is returned as a `ShardError` for that file.
    """
    try:
        with isolated(task.uri, "working on it"):
            return function(task, shared)
    except RecamError as error:
        return error


def _keys_of(parts: Iterable[Slice], reader: SliceReader) -> Keys:
    """Read the given slices of an input file, and return a sorted array with a hash of each row's content."""

    def keys() -> Iterator[int]:
        for part in parts:
            rest: Slice | None = part
            while rest:
                rows, rest = reader.read_piece(rest, None)
                yield from map(content_key, rows)

    return np.sort(np.fromiter(keys(), KEY))


@contextmanager
def isolated(source: str, doing: str) -> Iterator[None]:
    """Turn any unexpected error in the block into a `ShardError`, so that only one input file fails and not the job."""
    try:
        yield
    except RecamError:
        raise
    except Exception as error:
        log.debug("", exc_info=True)
        raise ShardError(source, f"{doing} raised {type(error).__name__}: {first_line(error)}") from error
