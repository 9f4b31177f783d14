"""report.html: one file that needs no network, and whose size does not grow with the corpus."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from recam.core import papers
from recam.core.breakdown import (
    LENGTH_BOUNDS,
    Tally,
    answered_by_confidence,
    calibration_error,
    confidence_of,
    describe_groups,
    totals,
)
from recam.core.digests import digest
from recam.core.formats import ANY_SUBTASK, SystemSpec
from recam.core.metrics import CONFIDENCE_BINS, crossing_of
from recam.core.records import row_name
from recam.outputs.copies import REPORT
from recam.outputs.passages import with_passages
from recam.outputs.runs import FinishedRun
from recam.report.fast import fast_sentences
from recam.report.html import render
from recam.report.memo import MOST_REJECTIONS, Memo, gather
from recam.report.scores import rouge_sentence
from recam.report.trend import trend
from recam.storage import files

MOST_SUBTASKS = 8
MOST_HOLDS = 20
MOST_COLUMNS = 8
MOST_GROUPS = 31
MOST_SUMMARIES = 20


def write_report(run: FinishedRun, uri: str | None = None, passages: bool = False, remembers: bool = False) -> str:
    """Write the report, and return where it is. Only a run that holds the folder's lease `remembers` what it read."""
    uri = uri or files.join(run.folder, REPORT)
    files.write(uri, render("report.html", **_content(run, gather(run, remembers), passages)))
    return uri


def _content(run: FinishedRun, memo: Memo, passages: bool) -> dict[str, Any]:
    largest = sorted(name for name, _ in run.counts.scored.most_common(0 if run.settings.summaries else MOST_SUBTASKS))
    rejections = (rejection for some in memo.rejections.values() for rejection in some)
    return {
        "folder": run.folder,
        "rows": run.metrics["rows"],
        "unreadable": run.metrics.get("unreadable", []),
        "held": run.metrics.get("held", [])[:MOST_HOLDS],
        "systems": {name: system.describe() for name, system in islice(run.settings.systems.items(), MOST_SUBTASKS)},
        "any_subtask": ANY_SUBTASK,
        "sample": run.settings.limit,
        "fast": fast_sentences(run.metrics["fast"]) if "fast" in run.metrics else [],
        "seconds": run.metrics.get("seconds", {}),
        "subtasks": [_subtask(run, name) for name in largest],
        "summaries": list(islice(run.predictions(), MOST_SUMMARIES)) if run.settings.summaries else [],
        "rouge": rouge_sentence(run.metrics["rouge"]) if "rouge" in run.metrics else None,
        "overall": run.metrics.get("overall"),
        "row_name": row_name,
        "hidden_subtasks": len(run.counts.scored) - len(largest) if largest else 0,
        "columns": list(islice(_by_column(run), MOST_COLUMNS)) if largest else [],
        "untallied": [name for name, groups in run.breakdown.by_column.items() if groups is None][:MOST_COLUMNS],
        "wrong": run.counts.labelled.total() - run.counts.correct.total(),
        "mistakes": [row | {"confidence": confidence_of(row)} for row in with_passages(run, memo.mistakes, passages)],
        "rejections": list(islice(rejections, MOST_REJECTIONS)),
        "hardware": run.description.get("hardware", []),
        "versions": run.description.get("versions", {}),
        **trend(list(memo.records.values()), largest, run.settings.fingerprint),
    }


def _subtask(run: FinishedRun, name: str) -> dict[str, Any]:
    cells = [(key, tally) for key, tally in run.breakdown.by_confidence if key.subtask == name]
    lengths = {key.bin: tally for key, tally in run.breakdown.by_length if key.subtask == name}
    system, effect = run.settings.system_for(name), run.counts.design_effect(name)
    return {
        "name": name,
        "crossing": crossing_of(run.settings, name),
        **run.metrics["subtasks"][name],
        "papers": list(_papers_figures(run, name, system)),
        "branches": {
            branch: tally.describe(effect)
            for branch, tally in totals((key.branch, tally) for key, tally in cells).items()
        },
        "lengths": {_length_name(index): tally.describe(effect) for index, tally in lengths.items()},
        "calibration": [
            _calibration_bin(index, tally, effect) for index, tally in answered_by_confidence(cells).items()
        ],
        "calibration_error": calibration_error(cells),
    }


def _papers_figures(run: FinishedRun, subtask: str, system: SystemSpec | None) -> Iterator[dict[str, Any]]:
    """If the subtask's rows are exactly one of the organisers' files, in whatever format, shards and order."""
    if run.counts.seen[subtask] or run.counts.scored[subtask] not in {file.rows for file in papers.LABELLED_FILES}:
        return
    rows = (
        [row[name] for name in ("question", "options", "label", "passage_words")] for row in run.predictions(subtask)
    )
    content = digest(sorted(map(digest, rows)))
    for file in papers.LABELLED_FILES:
        if file.content == content:
            own = system.name + "-untrained" * (not system.trained_on) if system else None
            for authors, name, figure in papers.figures_on(file, own):
                yield {"authors": authors, "system": name, "accuracy": figure / 100, "split": file.split}


def _by_column(run: FinishedRun) -> Iterator[dict[str, Any]]:
    """Not a column that tells every row apart."""
    for name, groups in run.breakdown.by_column.items():
        if groups and len(groups) < sum(group.rows for group in groups.values()):
            yield {
                "name": name,
                "groups": list(describe_groups(groups, run.counts.design_effect()).items())[-MOST_GROUPS:],
                "count": len(groups),
            }


def _length_name(index: int) -> str:
    bounds = (0, *LENGTH_BOUNDS)
    return f"{bounds[index]} to {bounds[index + 1] - 1}" if index < len(LENGTH_BOUNDS) else f"{bounds[index]} or more"


def _calibration_bin(index: int, tally: Tally, design_effect: float) -> dict[str, Any]:
    name = f"{100 * index // CONFIDENCE_BINS} to {100 * (index + 1) // CONFIDENCE_BINS}%"
    return {
        "name": name,
        **tally.describe(design_effect),
        "rows": tally.labelled,
        "confidence": tally.confidence / tally.labelled,
    }
