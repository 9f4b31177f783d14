"""A run's metrics, counted again from its rows."""

import logging
from collections.abc import Iterator
from typing import Any

from recam.core.breakdown import confidence_of
from recam.core.errors import UsageError
from recam.core.metrics import Counts, summarize_counts
from recam.inputs.label_index import LabelIndex, indexed_labels
from recam.inputs.labels import Match
from recam.outputs.predictions import PredictionRow
from recam.outputs.runs import FinishedRun

_COUNTED = (Match.NUMBER, Match.LINE)

log = logging.getLogger(__name__)


def evaluate(run: FinishedRun, labels: str | None) -> dict[str, Any]:
    """In the form of metrics.json. `labels` replace all of the rows' own."""
    counts = Counts(rejected=run.counts.rejected)
    for row in _relabelled(run, labels) if labels is not None else run.predictions():
        counts.record(row["subtask"], row["label"], row["prediction"], confidence_of(row), row["seen"])
    if labels and (unlabelled := counts.scored.total() - counts.labelled.total() - counts.seen.total()):
        log.warning("%d scored rows have no label in %s, and are left out of the accuracy.", unlabelled, labels)
    return run.metrics | summarize_counts(counts, run.metrics["rows"]["reused"], run.settings)


def _relabelled(run: FinishedRun, location: str) -> Iterator[PredictionRow]:
    with indexed_labels(location, set(run.counts.scored)) as index:
        for row, label in _matched(run, index):
            if label is not None and label >= len(row["options"]):
                raise UsageError(
                    f"{location} gives row {row['row']} of {row['source']} the label {label}, "
                    f"but its options are 0 to {len(row['options']) - 1}."
                )
            yield row | {"label": label}
        # Only a number tells which label is a rejected row's.
        spare, allowed = index.unused(), 0 if index.match in _COUNTED else run.counts.rejected
        if spare > allowed:
            raise UsageError(
                f"{spare:,} labels in {location} belong to no scored row, such as that of {index.first_unused()}. "
                "Check that they are for this run's input, and that rows count from 0."
            )


def _matched(run: FinishedRun, index: LabelIndex) -> Iterator[tuple[PredictionRow, int | None]]:
    if index.match in _COUNTED:
        for subtask, number, row in run.numbered():
            label = index.take(subtask, number)
            if row:
                yield row, label
    elif index.match is Match.ID:
        yield from ((row, index.take(row["subtask"], row["id"])) for row in run.predictions())
    else:
        yield from ((row, index.take(row["source"], row["row"])) for row in run.predictions())
