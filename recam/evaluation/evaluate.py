"""This module counts a run's metrics again from its rows, with its own labels or with those of a separate file."""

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

_BY_ROW_NUMBER = (Match.NUMBER, Match.LINE)
_JUDGED_COLUMNS = ("source", "label", "prediction", "probabilities")

log = logging.getLogger(__name__)


def evaluate(run: FinishedRun, labels: str | None, form: RowFormat, by: Sequence[str] = ()) -> dict[str, Any]:
    """Recount a run's metrics in the form of metrics.json, and also for each value of the columns `by`.

    `labels`, if given, is the location of labels that replace those in the rows.
    """
    by = [name if name in run.columns else _kept_column(run, name) or name for name in by]
    unknown = [name for name in by if name not in run.columns]
    if unknown:
        kept = ", ".join(run.columns[len(SCHEMA) :]) or "none"
        raise UsageError(
            f"The results have no column '{unknown[0]}'. Their kept columns: {kept}. Score with --keep-columns."
        )
    counts = Counts(rejected=run.counts.rejected)
    groups: dict[str, Groups] = {name: {} for name in by}
    rows = run.predictions(by=by, columns=_JUDGED_COLUMNS) if labels is None else relabelled(run, labels, form, by)
    for row in _noting_gaps(rows, counts):
        counts.record(row["subtask"], row["label"], row["prediction"], confidence_of(row), row["seen"])
        for name, value in zip(by, row.get("by", ()), strict=True):
            groups[name][value] = groups[name].get(value, Group()).plus(Group.of(row))
            if len(groups[name]) > MOST_GROUPS:
                raise UsageError(f"'{name}' has more than {MOST_GROUPS:,} values. Choose another column for --by.")
    unlabelled = counts.scored.total() - counts.labelled.total() - counts.seen.total()
    if labels and unlabelled:
        log.warning("%d scored rows have no label in %s, and are left out of the accuracy.", unlabelled, labels)
    metrics = run.metrics | summarize_counts(counts, run.metrics["rows"]["reused"], run.settings)
    if by:
        metrics["by"] = {name: describe_groups(by_value, counts.design_effect()) for name, by_value in groups.items()}
    return metrics


def _noting_gaps(rows: Iterable[PredictionRow], counts: Counts) -> Iterator[PredictionRow]:
    """Yield the predictions unchanged, and record in `counts` how many gaps were right in each row that has many."""
    for _, of_row in groupby(rows, itemgetter("source", "row")):
        gaps = list(of_row)
        if len(gaps) > 1:
            judged = [gap["label"] == gap["prediction"] for gap in gaps if gap["label"] is not None and not gap["seen"]]
            counts.record_gaps(gaps[0]["subtask"], len(judged), sum(judged))
        yield from gaps


def relabelled(run: FinishedRun, location: str, form: RowFormat, by: Sequence[str] = ()) -> Iterator[PredictionRow]:
    """Yield a run's predictions with the labels at `location`, and raise UsageError if those do not fit its rows."""
    with indexed_labels(location, set(run.counts.scored), form) as index:
        kept_id = _kept_column(run, *form.column["id"]) if form.column.get("id") else None
        for row, label in _matched(run, index, by, kept_id):
            try:
                option = option_number(label, list(map(plain_text, row["options"])), form.label_format)
            except BadRow as error:
                raise UsageError(f"In {location}, for row {row_name(row)} of {row['source']}, {error}.") from None
            yield row | {"label": option}
        # Rejected rows have taken their labels only if labels go by row number. Otherwise each may leave one over.
        allowed = 0 if index.match in _BY_ROW_NUMBER else run.counts.rejected
        spare = index.count_unused()
        if spare > allowed:
            raise UsageError(
                f"No scored row fits {counted(spare, 'label')} in {location}, "
                f"such as that of {index.name_first_unused()}. "
                "Check that they are for this run's input, and that rows count from 0."
            )


def _kept_column(run: FinishedRun, name: str) -> str | None:
    """Return the results' spelling of the copied input column that a user calls `name`, or None if it is absent."""
    return next((column for column in run.columns[len(SCHEMA) :] if plain_name(column) == plain_name(name)), None)


def _matched(
    run: FinishedRun, index: LabelIndex, by: Sequence[str], kept_id: str | None
) -> Iterator[tuple[PredictionRow, int | str | None]]:
    """Yield each of a run's predictions with its label from `index`.

    `kept_id`, if given, is the kept column that the labels' ids refer to, in place of the column `id`.
    """
    if index.match in _BY_ROW_NUMBER:
        for subtask, number, row in run.numbered(by):
            if isinstance(row, Rejection):
                index.skip_rejected(subtask, number, row.gap_number)
            else:
                yield row, index.take(subtask, number, row["gap_number"])
    elif index.match is Match.ID and kept_id:
        for row in run.predictions(by=[*by, kept_id]):
            yield row, index.take(row["subtask"], row["by"].pop() or "", row["gap_number"])
    else:
        scope, key = ("subtask", "id") if index.match is Match.ID else ("source", "row")
        yield from ((row, index.take(row[scope], row[key], row["gap_number"])) for row in run.predictions(by=by))
