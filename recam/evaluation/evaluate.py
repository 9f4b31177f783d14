"""A run's metrics, counted again from its rows."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from recam.core.breakdown import Group, Groups, confidence_of, describe_groups
from recam.core.errors import UsageError
from recam.core.formats import RowFormat
from recam.core.metrics import Counts, summarize_counts
from recam.core.records import Rejection, row_name
from recam.core.wording import counted
from recam.inputs.choices import BadRow, option_number, plain_text
from recam.inputs.columns import plain_name
from recam.inputs.label_index import LabelIndex, indexed_labels
from recam.inputs.labels import Match
from recam.outputs.predictions import PredictionRow
from recam.outputs.runs import MOST_GROUPS, FinishedRun
from recam.outputs.slices.columns import SCHEMA

_COUNTED = (Match.NUMBER, Match.LINE)
_JUDGED = ("source", "label", "prediction", "probabilities")

log = logging.getLogger(__name__)


def evaluate(run: FinishedRun, labels: str | None, form: RowFormat, by: Sequence[str] = ()) -> dict[str, Any]:
    """In the form of metrics.json, and for each value of the columns `by`. `labels` replace the rows' own."""
    by = [name if name in run.columns else _kept_column(run, name) or name for name in by]
    for name in set(by) - {*run.columns}:
        kept = ", ".join(run.columns[len(SCHEMA) :]) or "none"
        raise UsageError(f"The results have no column '{name}'. Their kept columns: {kept}. Score with --keep-columns.")
    counts = Counts(rejected=run.counts.rejected)
    groups: dict[str, Groups] = {name: {} for name in by}
    rows = run.predictions(by=by, columns=_JUDGED) if labels is None else relabelled(run, labels, form, by)
    for row in _noting_gaps(rows, counts):
        counts.record(row["subtask"], row["label"], row["prediction"], confidence_of(row), row["seen"])
        for name, value in zip(by, row.get("by", ()), strict=True):
            groups[name][value] = groups[name].get(value, Group()).plus(Group.of(row))
            if len(groups[name]) > MOST_GROUPS:
                raise UsageError(f"'{name}' has more than {MOST_GROUPS:,} values. Choose another column for --by.")
    if labels and (unlabelled := counts.scored.total() - counts.labelled.total() - counts.seen.total()):
        log.warning("%d scored rows have no label in %s, and are left out of the accuracy.", unlabelled, labels)
    described = {name: describe_groups(own, counts.design_effect()) for name, own in groups.items()}
    return (
        run.metrics
        | summarize_counts(counts, run.metrics["rows"]["reused"], run.settings)
        | ({"by": described} if by else {})
    )


def _noting_gaps(rows: Iterable[PredictionRow], counts: Counts) -> Iterator[PredictionRow]:
    """Pass the predictions on, and tell `counts` which of them share a row."""
    for _, of_row in groupby(rows, itemgetter("source", "row")):
        gaps = list(of_row)
        if len(gaps) > 1:
            judged = [gap["label"] == gap["prediction"] for gap in gaps if gap["label"] is not None and not gap["seen"]]
            counts.record_gaps(gaps[0]["subtask"], len(judged), sum(judged))
        yield from gaps


def relabelled(run: FinishedRun, location: str, form: RowFormat, by: Sequence[str] = ()) -> Iterator[PredictionRow]:
    with indexed_labels(location, set(run.counts.scored), form) as index:
        kept_id = _kept_column(run, *form.column["id"]) if form.column.get("id") else None
        for row, label in _matched(run, index, by, kept_id):
            try:
                option = option_number(label, list(map(plain_text, row["options"])), form.label_format)
            except BadRow as error:
                raise UsageError(f"In {location}, for row {row_name(row)} of {row['source']}, {error}.") from None
            yield row | {"label": option}
        # Only a number tells which label is a rejected row's.
        spare, allowed = index.unused(), 0 if index.match in _COUNTED else run.counts.rejected
        if spare > allowed:
            raise UsageError(
                f"No scored row fits {counted(spare, 'label')} in {location}, such as that of {index.first_unused()}. "
                "Check that they are for this run's input, and that rows count from 0."
            )


def _kept_column(run: FinishedRun, name: str) -> str | None:
    return next((own for own in run.columns[len(SCHEMA) :] if plain_name(own) == plain_name(name)), None)


def _matched(
    run: FinishedRun, index: LabelIndex, by: Sequence[str], kept_id: str | None
) -> Iterator[tuple[PredictionRow, int | str | None]]:
    if index.match in _COUNTED:
        for subtask, number, row in run.numbered(by):
            if isinstance(row, Rejection):
                index.pass_over(subtask, number, row.gap_number)
            else:
                yield row, index.take(subtask, number, row["gap_number"])
    elif index.match is Match.ID and kept_id:
        for row in run.predictions(by=[*by, kept_id]):
            yield row, index.take(row["subtask"], row["by"].pop() or "", row["gap_number"])
    else:
        scope, key = ("subtask", "id") if index.match is Match.ID else ("source", "row")
        yield from ((row, index.take(row[scope], row[key], row["gap_number"])) for row in run.predictions(by=by))
