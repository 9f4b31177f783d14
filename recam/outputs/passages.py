"""This module looks up the passages of predictions, which the results themselves do not hold."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from recam.core.errors import UsageError
from recam.core.records import Question, Rejection, group_by
from recam.core.wording import counted
from recam.inputs.columns import Columns
from recam.inputs.kept import is_kept
from recam.inputs.slices import SliceReader, cut
from recam.outputs.predictions import PredictionRow
from recam.outputs.row_keys import content_key
from recam.outputs.runs import FinishedRun
from recam.outputs.slices.columns import SCHEMA
from recam.storage import files

log = logging.getLogger(__name__)


def with_passages(run: FinishedRun, mistakes: Sequence[PredictionRow], looks_up: bool) -> list[PredictionRow]:
    """Return the prediction rows, each with the text of its passage added under `passage`.

    That is the stored excerpt, or with `looks_up` the whole text from a kept column or from the input file.
    """
    found: dict[tuple[str, int], str] = {}
    if looks_up:
        for uri, rows in group_by(mistakes, lambda row: row["source"]).items():
            found |= {(uri, number): text for number, text in _passages(run, uri, rows).items()}
    rows = [row | {"passage": found.get((row["source"], row["row"]), row["passage_excerpt"])} for row in mistakes]
    if looks_up and (lacking := [row for row in rows if row["passage"] is None]):
        log.warning(
            "%s not shown, since the input has changed or is gone: %s",
            counted(len(lacking), "passage is", "passages are"),
            lacking[0]["source"],
        )
    return rows


def _passages(run: FinishedRun, uri: str, rows: Sequence[PredictionRow]) -> dict[int, str]:
    """Return the passages of some rows of one shard by row number, from a kept column or else from the input."""
    columns, wanted = Columns(run.row_format), {row["row"] for row in rows}
    kept = next((name for name in run.columns[len(SCHEMA) :] if is_kept(name, columns.names_of("article"))), None)
    passages: dict[int, str] = {}
    keys: set[int] = set()
    for part in (part for part in run.shards[uri].parts if part.name in {row["part"] for row in rows}):
        stored = run.read(part, [kept] if kept else [])
        keys.update(stored.keys[np.isin(stored.numbers, list(wanted))].tolist())
        if kept:
            texts = zip(stored.table["row"].to_pylist(), stored.texts(kept), strict=True)
            passages |= {number: text for number, text in texts if number in wanted and text}
    with suppress(UsageError):  # the input is not as it was
        for gap in _read_rows(uri, columns, sorted(wanted - passages.keys())):
            if isinstance(gap, Question) and content_key(gap) in keys:
                passages[gap.row] = gap.passage
    return passages


def _read_rows(uri: str, columns: Columns, numbers: Sequence[int]) -> Iterator[Question | Rejection]:
    """Read the rows with these numbers from an input file, and yield a question or a rejection for each gap.

    A file that no longer exists gives nothing.
    """
    if not numbers or not (shard := files.stat(uri)):
        return
    reader = SliceReader()
    for piece in cut(shard, columns):
        for number in numbers:
            if piece.first_row <= number < piece.first_row + piece.rows:
                yield from reader.read_piece(replace(piece, first_row=number, rows=1), None)[0]
