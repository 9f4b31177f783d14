"""This module adds answers as further columns to an Arrow table or a pandas DataFrame."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from recam.core.errors import UsageError
from recam.core.formats import RowFormat
from recam.core.records import ANSWER_COLUMNS, Question, Rejection
from recam.inputs.columns import Columns
from recam.inputs.questions import all_usable, from_dicts, require_fields
from recam.outputs.slices.columns import SCHEMA

if TYPE_CHECKING:
    from recam.inference.predict import RowPredictor

_ADDED = pa.schema([*map(SCHEMA.field, ANSWER_COLUMNS), ("rejected", pa.string())])


def require_free_columns(columns: Sequence[Any], prefix: str) -> None:
    """Raise UsageError if a table already has a column that the answers would add under `prefix`."""
    for name in _ADDED.names:
        if prefix + name in columns:
            raise UsageError(f"The table already has a column '{prefix}{name}'. Pass another prefix, such as 'recam_'.")


def table_with_answers(predictor: "RowPredictor", table: pa.Table, prefix: str) -> pa.Table:
    """Answer the questions in an Arrow table, and return the table with the answers as further columns.

    A row with many gaps is repeated for each.
    """
    used = _needed_columns(predictor, table.column_names, prefix)
    added, rows = _answers(predictor, table.select(used).to_pylist(maps_as_pydicts="lossy"))
    if len(rows) > len(table):
        table = table.take(rows)
    for name, column in zip(_ADDED.names, added.columns, strict=True):
        table = table.append_column(prefix + name, column)
    return table


def frame_with_answers(predictor: "RowPredictor", frame: Any, prefix: str) -> Any:
    """Answer the questions in a pandas DataFrame, and return the frame with the answers as further columns.

    A row with many gaps is repeated for each. The frame's own columns never pass through Arrow, which cannot hold all
    that pandas can.
    """
    import pandas as pd

    used = _needed_columns(predictor, list(frame.columns), prefix)
    added, rows = _answers(predictor, frame.iloc[:, used].to_dict("records"))
    if len(rows) > len(frame):
        frame = frame.iloc[rows]
    nullable = {pa.int32(): pd.Int32Dtype(), pa.bool_(): pd.BooleanDtype()}
    columns = added.to_pandas(types_mapper=nullable.get).set_axis(frame.index)
    return frame.assign(**{prefix + name: columns[name] for name in _ADDED.names})


def usable_questions(rows: Any, subtask: str | None, form: RowFormat) -> list[Question]:
    """Parse a list of dicts, a pandas DataFrame or an Arrow table into questions, and return those that are valid.

    If there are rows and none is valid, it raises a `UsageError`.
    """
    if isinstance(rows, pa.Table | pa.RecordBatch):
        rows = rows.to_pylist()
    elif hasattr(rows, "iloc") and hasattr(rows, "columns"):
        rows = rows.to_dict("records")
    elif isinstance(rows, Mapping | str) or hasattr(rows, "columns") or not isinstance(rows, Iterable):
        raise UsageError("`sample` is a list of dicts, a pandas DataFrame or an Arrow table.")
    parsed = from_dicts(rows, subtask, Columns(form))
    questions = [row for row in parsed if isinstance(row, Question)]
    if not questions:
        all_usable(parsed)  # raises with the first row's fault
    return questions


def _needed_columns(predictor: "RowPredictor", names: Sequence[Any], prefix: str) -> list[int]:
    """Return the indexes of the table columns that questions are read from.

    It raises an error if a needed column is missing, or if a column has a name that the answers would take.
    """
    require_free_columns(names, prefix)
    require_fields(list(map(str, names)), predictor.columns)
    return [place for place, name in enumerate(names) if predictor.columns.reads(str(name))]


def _answers(predictor: "RowPredictor", records: Iterable[dict[str, Any]]) -> tuple[pa.Table, list[int]]:
    """Answer the questions in `records`, and return an Arrow table of the answers, with a line for each gap.

    It also returns the number of the record that each line is for. A rejected row's line has the reason.
    """
    rows = predictor.read(records)
    added = [
        {"rejected": outcome.reason, "gap_number": outcome.gap_number}
        if isinstance(outcome, Rejection)
        else outcome.columns(cast(Question, row))
        for row, outcome in zip(rows, predictor.answer(rows), strict=True)
    ]
    return pa.Table.from_pylist(added, _ADDED), [row.row for row in rows]
