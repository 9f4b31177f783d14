"""This module turns questions and their answers into rows of predictions, and writes a slice of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recam.core.records import Answer, Question, Rejection
from recam.core.rouge import rouge_of
from recam.inputs.kept import Cells, as_json, as_text, free_name, kept_columns
from recam.inputs.rows import MAX_NAME_LENGTH
from recam.outputs.row_keys import KEY, content_key, ranges_of
from recam.outputs.slices.columns import SCHEMA, SUMMARY_SCHEMA
from recam.outputs.stored_rows import StoredRows
from recam.storage import files

PredictionRow = dict[str, Any]  # one row of SCHEMA, and `seen`


class ScoredRow(NamedTuple):
    """A `ScoredRow` holds an input row's prediction or rejection, with its key and kept cells, but not its passage."""

    row: int
    gap_number: int | None
    key: int
    outcome: PredictionRow | Rejection
    kept: Cells | None


def scored(
    row: Question | Rejection, outcome: Answer | Rejection, provenance: Mapping[str, Any], seen: bool = False
) -> ScoredRow:
    """Combine an input row and its answer or rejection into the row of results to store.

    `provenance` has further columns, such as `run`.
    """
    if isinstance(outcome, Rejection):
        return ScoredRow(row.row, row.gap_number, content_key(row), outcome, row.kept)
    assert isinstance(row, Question)
    prediction = {
        "source": row.source,
        "row": row.row,
        "id": row.id,
        "subtask": row.subtask,
        "label": row.label,
        "question": row.shown_text,
        "options": row.options,
        "passage_words": len(row.passage.split()) + (len(row.text.split()) if row.gaps else 0),
        "seen": seen,
        **provenance,
        **outcome.columns(row),
    }
    if row.reference:
        prediction["rouge_scores"] = rouge_of(outcome.summary or "", row.reference)
    return ScoredRow(row.row, row.gap_number, content_key(row), prediction, row.kept)


def write_slice(uri: str, rows: Sequence[ScoredRow], of_summaries: bool = False) -> None:
    """Write scored and rejected rows, which must be in input order, as one Parquet file."""
    schema = SUMMARY_SCHEMA if of_summaries else SCHEMA
    taken = {*schema.names, "reason", "excerpt"}
    predictions = [row.outcome for row in rows if isinstance(row.outcome, dict)]
    table = pa.Table.from_pylist(predictions, schema)
    for name, column in kept_columns([row.kept for row in rows if isinstance(row.outcome, dict)], taken).items():
        table = table.append_column(name, column)
    rejections = [
        replace(row.outcome, kept=_shortened(row.kept, taken), key=0)
        for row in rows
        if isinstance(row.outcome, Rejection)
    ]
    keys = np.array([row.key for row in rows], KEY)
    seen = ranges_of(dict.fromkeys(row["row"] for row in predictions if row["seen"]))
    files.write(uri, StoredRows.tallied(table, rejections, keys, seen, predictions).encode())


def answer_of(row: PredictionRow) -> Answer:
    details = row["decided_by"], row["truncated"], row["summary"], tuple(row["top_words"])
    return Answer(row["prediction"], tuple(row["probabilities"]), *details)


def _shortened(cells: Cells | None, taken: set[str]) -> dict[str, Any] | None:
    """Return the input cells that are stored with a rejected row, with long values cut short.

    They go into a Parquet footer, which is read whole and often.
    """

    def short(cell: Any) -> Any:
        text = as_text(cell) or ""
        return text[:MAX_NAME_LENGTH] if len(text) > MAX_NAME_LENGTH else as_json(cell)

    return {free_name(name, taken): short(cell) for name, cell in cells.items()} if cells else None
