"""What workers do with a slice, apart from answering: finding what is missing, reading, and committing. No Ray."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from recam.core.errors import RecamError, ShardError, first_line
from recam.core.formats import ANY_SUBTASK, ScoreSettings
from recam.core.records import Answer, Question, Rejection
from recam.core.text_keys import keys_of
from recam.inputs.columns import Columns
from recam.inputs.slices import Slice, SliceReader, cut
from recam.outputs.predictions import ScoredRow, scored, write_slice
from recam.outputs.results import ShardWork
from recam.outputs.reuse import EarlierSlices, reuse
from recam.outputs.row_keys import anchor_of
from recam.outputs.slices.names import SliceName
from recam.storage import files
from recam.storage.files import File
from recam.storage.lease import LeaseToken

if TYPE_CHECKING:
    from recam.cluster.placement import Placement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overrides:
    """For a caller that brings its own worker, in place of what the options would give."""

    settings: ScoreSettings
    placement: "Placement"
    worker: type  # a ScoringWorker


@dataclass(frozen=True)
class SharedConfig:
    """What holds for every slice of a run."""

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
    earlier: tuple[File, ...] = ()  # slices that have outcomes for some of its rows
    again: bool = False  # the destination may exist already
    reused: int = 0  # a bit for each of its rows, which is set if that has an earlier outcome

    @property
    def new_rows(self) -> Sequence[int]:
        """The numbers of the rows that have no earlier outcome."""
        rows = range(self.part.first_row, self.part.first_row + self.part.rows)
        return [row for bit, row in enumerate(rows) if not self.reused >> bit & 1] if self.reused else rows


@dataclass
class OpenSlice:
    """It holds the passages of one piece at a time."""

    task: SliceTask
    reader: SliceReader
    rest: Slice | None  # unread
    settled: list[ScoredRow] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)  # that a model has to answer
    answered: int = 0

    def read_on(self, shared: SharedConfig, earlier: EarlierSlices | None = None) -> None:
        """With `earlier`, the order learns which of those slices are worth opening."""
        assert self.rest and not self.questions
        with isolated(self.rest.shard.uri, f"reading {self.rest}"):
            rows, self.rest = self.reader.read_piece(self.rest, shared.settings.subtask)
            questions = [row for row in rows if isinstance(row, Question)]
            holding = earlier.holding(questions) if earlier else self.task.earlier
            self.task = replace(self.task, earlier=tuple(dict.fromkeys([*self.task.earlier, *holding])))
            known = reuse(questions, holding, shared.settings, shared.retry_rejected)
            self.settled += [scored(row, row, None) for row in rows if isinstance(row, Rejection)]
            self.settled += [scored(row, *own, shared.was_trained_on(row), True) for row, own in known.items()]
            self.questions = [question for question in questions if question not in known]

    def settle(self, outcomes: Sequence[Answer | Rejection], shared: SharedConfig) -> None:
        """`outcomes` are those of its questions."""
        self.answered += len(outcomes)
        pairs, self.questions = zip(self.questions, outcomes, strict=True), []
        self.settled += [scored(row, outcome, shared.run_id, shared.was_trained_on(row)) for row, outcome in pairs]

    def commit(self, shared: SharedConfig) -> None:
        assert not self.rest and not self.questions
        shared.token.confirm()  # the driver may be stalled, and another run publishing
        part = self.task.part
        with isolated(part.shard.uri, f"writing the results of {part}"):
            rows = sorted(self.settled, key=lambda one: one.row)
            write_slice(self.task.destination, part.shard.uri, rows, shared.settings.summaries is not None)


def plan_shard(work: ShardWork, by_anchor: Mapping[int, list[File]], shared: SharedConfig) -> list[SliceTask]:
    """The slices of a shard that need a model. Those whose rows all have an outcome are committed on the way."""
    parts, reader = cut(work.shard, shared.columns, work.most_rows), SliceReader()
    tasks = [
        SliceTask(
            part,
            files.join(work.staging, str(SliceName(work.origin, part.index, part.count))),
            again=part.index in work.again,
        )
        for part in parts
        if part.index not in work.done - work.again
    ]
    first = reader.read_piece(replace(parts[0], rows=min(1, parts[0].rows)), None)[0] if by_anchor else []
    slices = [*work.earlier, *(file for row in first for file in by_anchor.get(anchor_of(row), []))]
    if not slices and parts[0].rows:
        return tasks
    earlier, needed = EarlierSlices(dict.fromkeys(slices), work.same_file), []
    for task in tasks:
        opened, needs_model = OpenSlice(task, reader, task.part), False
        while opened.rest:
            opened.read_on(shared, earlier)
            needs_model, opened.questions = needs_model or bool(opened.questions), []
        if needs_model:
            reused = sum(1 << one.row - task.part.first_row for one in opened.settled)
            needed.append(replace(opened.task, reused=reused))
        else:
            opened.commit(shared)
    return needed


def open_slice(task: SliceTask, reader: SliceReader, shared: SharedConfig) -> OpenSlice:
    """With its first piece read."""
    opened = OpenSlice(task, reader, task.part)
    opened.read_on(shared)
    return opened


@contextmanager
def isolated(source: str, doing: str) -> Iterator[None]:
    """An error that nobody foresaw costs only its shard."""
    try:
        yield
    except RecamError:
        raise
    except Exception as error:
        log.debug("", exc_info=True)
        raise ShardError(source, f"{doing} raised {type(error).__name__}: {first_line(error)}") from error
