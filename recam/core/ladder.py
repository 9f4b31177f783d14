"""Answer rows by ever costlier steps, as --fast, --reread-below and an ensemble's --ask-below all do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from recam.core.records import Answer, Outcome

Row = TypeVar("Row")
Result = TypeVar("Result", bound=Outcome)


@dataclass(frozen=True)
class Step(Generic[Row, Result]):
    """A `Step` is one way to answer rows, with the test of whether an outcome is good enough to stop at."""

    answer: Callable[[list[Row]], Sequence[Result]]
    is_sure: Callable[[Row, Result], bool] = lambda row, outcome: True


def climb(rows: Sequence[Row], *steps: Step[Row, Result]) -> list[Result]:
    """Answer rows by ever costlier steps, passing on only the unsure rows, and return each row's outcome.

    That comes from the first step that is sure of it, or else from the last step. An answer's `work` includes that of
    the steps before it. A step that no row reaches is never called.
    """
    outcomes: dict[int, Result] = {}
    unsure = list(range(len(rows)))
    for step in steps:
        if not unsure:
            break
        for index, outcome in zip(unsure, step.answer([rows[index] for index in unsure]), strict=True):
            below = outcomes.get(index)
            if isinstance(below, Answer) and isinstance(outcome, Answer):
                outcome = replace(outcome, work=below.work + outcome.work)
            outcomes[index] = outcome
        unsure = [index for index in unsure if not step.is_sure(rows[index], outcomes[index])]
    return list(outcomes.values())
