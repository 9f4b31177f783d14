"""Check a run's new rows against the quality gates. They are judged alone, so old rows cannot hide a bad night."""

from collections.abc import Iterator
from typing import Any

from recam.core.formats import Gates
from recam.core.metrics import Counts

DEFAULT_MAX_LOST = 0.5


def describe(counts: Counts) -> dict[str, Any]:
    """Return the row counts, and each subtask's accuracy and mean confidence, as a dict for a run's record.

    These are the figures that the quality gates judge.
    """
    subtasks = {
        name: {
            "scored": scored,
            "labelled": counts.labelled[name],
            "accuracy": counts.accuracy(name),
            "confidence": counts.mean_confidence(name),
        }
        for name, scored in sorted(counts.scored.items())
    }
    return {
        "scored": counts.scored.total(),
        "rejected": counts.rejected,
        "truncated": counts.truncated,
        "without_passage": counts.without_passage,
        "subtasks": subtasks,
    }


def failed_gates(gates: Gates, new: Counts, before: Counts) -> list[str]:
    """Return a message for each quality gate that a run's new rows fail.

    The gates limit low accuracy and a drop from `before`, for each subtask by itself, and the rejected rows.
    """
    return [*_too_inaccurate(gates, new), *_drops(gates, new, before), *_too_many_rejected(gates, new)]


def failed_by_overwrite(gates: Gates, new: Counts, same_rows: tuple[Counts, Counts]) -> list[str]:
    """Return a message for each quality gate that the results of an --overwrite fail.

    `same_rows` holds the new system's counts and the old system's, on the rows that both have scored.
    """
    return [*_too_inaccurate(gates, new), *_drops(gates, *same_rows), *_too_many_rejected(gates, new)]


def too_many_lost(gates: Gates, lost: int, published: int) -> list[str]:
    """Return a failure message if a shard would lose more of its `published` rows than --max-lost allows."""
    return _above_max_lost(gates, lost, published, "a shard would lose more of its published rows")


def too_many_spoiled(gates: Gates, spoiled: int, published: int) -> list[str]:
    """Return a failure message if more of a table file's `published` rows became unusable than --max-lost allows."""
    return _above_max_lost(gates, spoiled, published, "rejected rows may have replaced more of a table file's rows")


def _above_max_lost(gates: Gates, affected: int, rows: int, message: str) -> list[str]:
    limit = DEFAULT_MAX_LOST if gates.max_lost is None else gates.max_lost
    return [f"{message} than --max-lost {limit:.2%}"] if affected > round(limit * rows, 9) else []


def _too_inaccurate(gates: Gates, new: Counts) -> Iterator[str]:
    for name in sorted(new.scored):
        accuracy = new.accuracy(name)
        if gates.min_accuracy is not None and accuracy is not None and accuracy < gates.min_accuracy:
            yield f"subtask {name}: accuracy {accuracy:.2%} is below --min-accuracy {gates.min_accuracy:.2%}"


def _drops(gates: Gates, new: Counts, before: Counts) -> Iterator[str]:
    """Yield a message for each subtask whose accuracy, or else mean confidence, fell by more than --max-drop."""
    if gates.max_drop is None:
        return
    for name in sorted(new.scored):
        # A new subtask is compared with all earlier rows, since it may be an export that has lost its field.
        earlier = before if before.mean_confidence(name) is not None else before.pooled(name)
        measure, now, then = "accuracy", new.accuracy(name), earlier.accuracy(name)
        if now is None or then is None:
            measure, now, then = "mean confidence", new.mean_confidence(name), earlier.mean_confidence(name)
        # Rounded, since 0.8 - 0.7 is more than 0.1 in floating point.
        if now is not None and then is not None and round(then - now, 9) > gates.max_drop:
            yield f"subtask {name}: {measure} fell from {then:.2%} to {now:.2%}, past --max-drop {gates.max_drop:.2%}"


def _too_many_rejected(gates: Gates, new: Counts) -> Iterator[str]:
    limit = gates.max_rejected
    if limit is None or not new.rows:
        return
    if isinstance(limit, int):
        exceeded, shown = new.rejected > limit, str(limit)
    else:
        exceeded, shown = new.rejected / new.rows > limit, f"{limit:.2%}"
    if exceeded:
        yield f"{new.rejected} of {new.rows} rows were rejected, past --max-rejected {shown}"
