"""Leave out the training rows that a stage's model cannot read. Each worker looks at its share."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from recam.core.errors import UsageError
from recam.core.records import Question, Rejection, chunks, text_size
from recam.systems.capitals import with_lower_case_options
from recam.systems.pipeline import Pipeline
from recam.training.optimizer import DistributedContext
from recam.training.splits import Splits

_CHUNK_ROWS_PER_WORKER, _CHUNK_ROWS, _CHUNK_CHARACTERS = 256, 1024, 16 << 20


def in_chunks(rows: Iterable[Question], dist: DistributedContext) -> Iterator[list[Question]]:
    """Yield the rows in chunks that are small enough to hold in memory, and large enough for the workers to share."""
    return chunks(rows, max(_CHUNK_ROWS, _CHUNK_ROWS_PER_WORKER * dist.size), text_size, _CHUNK_CHARACTERS)


def readable(stage: Pipeline, splits: Splits, rejections: list[Rejection], dist: DistributedContext) -> Splits:
    """Return the splits without the rows that the stage cannot read, and add those rows to `rejections`."""

    def keep(rows: Collection[Question]) -> Collection[Question]:
        refused, start = set(), 0
        for chunk in in_chunks(rows, dist):
            filled = stage.processor.fill(list(map(with_lower_case_options, dist.share(chunk))))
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
    """A `_Without` is a view of `rows` that skips those at the given indices, and copies none."""

    rows: Collection[Question]
    indices: set[int]

    def __len__(self) -> int:
        return len(self.rows) - len(self.indices)

    def __iter__(self) -> Iterator[Question]:
        return (row for index, row in enumerate(self.rows) if index not in self.indices)

    def __contains__(self, row: object) -> bool:
        return any(row == question for question in self)
