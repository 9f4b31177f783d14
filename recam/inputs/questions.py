"""This module makes questions from what is given directly: dicts, typed text, or one row of a file."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from recam.core.errors import UsageError
from recam.core.formats import RowFormat
from recam.core.records import Question, Rejection, by_row, row_name
from recam.inputs.columns import Columns
from recam.inputs.rows import UnparsedRow, field_names, parse_row
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shards

Usable = TypeVar("Usable")


def from_dicts(rows: Iterable[Mapping[str, Any]], subtask: str | None, columns: Columns) -> list[Question | Rejection]:
    """Parse rows that are given as dicts, and return a question or a rejection for each gap of each row."""
    parsed = (parse_row(_raw_row(row, columns), "", number, subtask, columns) for number, row in enumerate(rows))
    return list(chain.from_iterable(parsed))


def typed_question(passage: str, question: str, options: list[str], subtask: str | None, gap: str) -> Question:
    """Build a validated question from a typed passage, question and options, or raise UsageError if unusable."""
    row = {"article": passage, "question": question, "options": options}
    return all_usable(from_dicts([row], subtask, Columns(RowFormat(gap=gap))))[0]


def stored_question(location: str, row: int, gap_number: int | None, subtask: str | None, form: RowFormat) -> Question:
    """Read one row of an input file, and return it, or its gap `gap_number`, as a question.

    Raise UsageError if it is absent or unusable.
    """
    shard, *others = list_shards([location], form=form)
    if others:
        raise UsageError(f"{location} holds {1 + len(others)} files. Give one, such as {shard.uri}.")
    gaps = next(islice(by_row(read_shards([shard], subtask, form)), row, None), None)
    if not gaps:
        raise UsageError(f"{location} has no row {row}. Rows count from 0.")
    if len(gaps) == 1 and (not gap_number or isinstance(gaps[0], Rejection)):
        return all_usable(gaps)[0]
    if gap_number is None or gap_number >= len(gaps):
        raise UsageError(f"Row {row} has gaps 0 to {len(gaps) - 1}. Choose one with --gap-number.")
    return all_usable([gaps[gap_number]])[0]


def require_fields(names: Sequence[str], columns: Columns) -> None:
    """Raise UsageError if a table in memory lacks a required column. Nested fields are checked later, by row."""
    if columns.missing(names) and not any(map(columns.is_parent, names)):
        reason = columns.describe_missing(names)
        raise UsageError(f"The table cannot be read: {reason}. Name them, as in column={{'article': 'body'}}.")


def all_usable(outcomes: Sequence[Usable | Rejection]) -> list[Usable]:
    """Return the outcomes if none of them is a rejection, and else raise UsageError with the first one's reason."""
    for outcome in outcomes:
        if isinstance(outcome, Rejection):
            which = f"Question {row_name(outcome.describe())}" if len(outcomes) > 1 else "The question"
            raise UsageError(f"{which} cannot be used: {outcome.reason}.")
    return [outcome for outcome in outcomes if not isinstance(outcome, Rejection)]


def _raw_row(row: Any, columns: Columns) -> list[tuple[str, Any]] | UnparsedRow:
    """Convert a row that is given as a dict to the (name, value) pairs that a file reader would give.

    If it is no dict or lacks a required field, return an UnparsedRow with the reason.
    """
    if not isinstance(row, Mapping):
        return UnparsedRow(f"it is a {type(row).__name__}, and no dict", b"")
    pairs = [(str(name), _as_python(value)) for name, value in row.items()]
    if missing := columns.missing(field_names(pairs, columns)):
        return UnparsedRow(f"'{columns.names_of(missing[0])[0]}' is missing", b"")
    return pairs


def _as_python(value: Any) -> Any:
    """Convert NumPy's arrays and numbers and pandas' NA to Python's lists, numbers and None, at any depth."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_as_python, value))
    if isinstance(value, Mapping):
        return {key: _as_python(member) for key, member in value.items()}
    return None if type(value).__name__ == "NAType" else value
