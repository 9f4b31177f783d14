"""What workers do with a slice, apart from answering: finding what is missing, reading, and committing. No Ray."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from recam.records import Answer, Question, Rejection
from recam.settings import ANY_SUBTASK, ScoreSettings
from recam.store import files
from recam.store.files import File
from recam.store.lease import Claim
from recam.store.predictions import Scored, write_slice
from recam.store.results import ShardWork
from recam.store.reuse import EarlierSlices, reuse
from recam.store.row_keys import anchor_of
from recam.store.slice_names import SliceName
from recam.store.slices import Slice, SliceReader, cut
from recam.systems.splits import keys_of


@dataclass(frozen=True)
class Terms:
    """What holds for every slice of a run."""

    settings: ScoreSettings
    trained_rows: Mapping[str, set[str]]  # the keys of what each of the settings' systems was trained on
    retry_rejected: bool
    claim: Claim

    def was_trained_on(self, row: Question | Rejection) -> bool:
        if isinstance(row, Rejection):
            return False
        keys = self.trained_rows.get(row.subtask if row.subtask in self.settings.systems else ANY_SUBTASK)
        return bool(keys and not keys.isdisjoint(keys_of([row])))


@dataclass(frozen=True)
class Order:
    part: Slice
    destination: str
    earlier: tuple[File, ...] = ()  # slices that have outcomes for some of its rows
    again: bool = False  # the destination may exist already


@dataclass(frozen=True)
class OpenSlice:
    order: Order
    settled: list[Scored]
    questions: list[Question]  # that a model has to answer


def survey(work: ShardWork, by_anchor: Mapping[int, list[File]], terms: Terms) -> list[Order]:
    """The slices of a shard that need a model. Those whose rows all have an outcome are committed on the way."""
    parts, reader = cut(work.shard), SliceReader()
    orders = [
        Order(
            part,
            files.join(work.staging, str(SliceName(work.origin, part.index, part.count))),
            again=part.index in work.again,
        )
        for part in parts
        if part.index not in work.done - work.again
    ]
    first = reader.read(replace(parts[0], rows=min(1, parts[0].rows)), terms.settings.subtask) if by_anchor else []
    slices = [*work.earlier, *(file for row in first for file in by_anchor.get(anchor_of(row), []))]
    if not slices and parts[0].rows:
        return orders
    earlier, needed = EarlierSlices(dict.fromkeys(slices), work.same_file), []
    for order in orders:
        rows = reader.read(order.part, terms.settings.subtask)
        holding = earlier.holding([row for row in rows if isinstance(row, Question)])
        found = _open(replace(order, earlier=holding), rows, terms)
        if found.questions:
            needed.append(found.order)
        else:
            commit(found, [], terms)
    return needed


def open_slice(order: Order, reader: SliceReader, terms: Terms) -> OpenSlice:
    return _open(order, reader.read(order.part, terms.settings.subtask), terms)


def commit(opened: OpenSlice, outcomes: Sequence[Answer | Rejection], terms: Terms) -> None:
    """`outcomes` are those of its questions."""
    rows = opened.settled + [Scored(*pair) for pair in zip(opened.questions, outcomes, strict=True)]
    rows = [replace(one, seen=True) if terms.was_trained_on(one.row) else one for one in rows]
    terms.claim.confirm()  # the driver may be stalled, and another run publishing
    write_slice(opened.order.destination, opened.order.part.shard.uri, sorted(rows, key=lambda one: one.row.row))


def _open(order: Order, rows: Sequence[Question | Rejection], terms: Terms) -> OpenSlice:
    questions = [row for row in rows if isinstance(row, Question)]
    reused = reuse(questions, order.earlier, terms.settings, terms.retry_rejected)
    known = {one.row.row for one in reused}
    settled = reused + [Scored(row, row) for row in rows if isinstance(row, Rejection)]
    return OpenSlice(order, settled, [question for question in questions if question.row not in known])
