"""Leaving out the training rows that a stage's model cannot read. Each worker looks at its share."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from recam.core.errors import UsageError
from recam.core.records import Question, Rejection, chunks, text_size
from recam.systems.capitals import with_small_letters
from recam.systems.pipeline import Pipeline
from recam.training.optimizer import DistributedContext
from recam.training.splits import Splits

_ROWS_EACH, _ROWS, _CHARACTERS = 256, 1024, 16 << 20  # in a chunk


def in_chunks(rows: Iterable[Question], dist: DistributedContext) -> Iterator[list[Question]]:
    return chunks(rows, max(_ROWS, _ROWS_EACH * dist.size), text_size, _CHARACTERS)


def readable(stage: Pipeline, splits: Splits, rejections: list[Rejection], dist: DistributedContext) -> Splits:
    """The others are added to `rejections`."""

    def keep(rows: Collection[Question]) -> Collection[Question]:
        refused, start = set(), 0
        for chunk in in_chunks(rows, dist):
            filled = stage.processor.fill(list(map(with_small_letters, dist.share(chunk))))
            reasons = dist.gather(list(map(stage.processor.refusal, filled)))
            rejections.extend(row.rejected(reason) for row, reason in zip(chunk, reasons, strict=True) if reason)
            refused |= {start + index for index, reason in enumerate(reasons) if reason}
            start += len(chunk)
        return _Without(rows, refused)

    train = keep(splits.train)
    if not train:
        raise UsageError(f"The model can read no training row. In one, {rejections[-1].reason}.")
    return Splits(train, list(keep(splits.held_out)), list(keep(splits.dev)))


@dataclass(frozen=True)
class _Without(Collection[Question]):
    rows: Collection[Question]
    places: set[int]

    def __len__(self) -> int:
        return len(self.rows) - len(self.places)

    def __iter__(self) -> Iterator[Question]:
        return (row for place, row in enumerate(self.rows) if place not in self.places)

    def __contains__(self, row: object) -> bool:
        return any(row == own for own in self)
