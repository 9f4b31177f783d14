"""Write a run's report.html. It is one file that needs no network, and its size does not grow with the corpus."""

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
from recam.core.records import UNSPECIFIED, row_name
from recam.outputs.copies import REPORT
from recam.outputs.passages import with_passages
from recam.outputs.runs import FinishedRun
from recam.report.fast import fast_sentences
from recam.report.html import render
from recam.report.intervals import with_wilson_interval
from recam.report.memo import MOST_REJECTIONS, Memo, gather
from recam.report.origins import origin_sentences
from recam.report.scores import rouge_sentence
from recam.report.trend import trend
from recam.storage import files

MOST_SUBTASKS = 8
MOST_HOLDS = 20
MOST_COLUMNS = 8
MOST_GROUPS = 31
MOST_SUMMARIES = 20


def write_report(run: FinishedRun, uri: str | None = None, passages: bool = False, remembers: bool = False) -> str:
    """Write a run's HTML report, and return its URI.

    `passages` looks up the mistakes' passages. `remembers` stores what was read for the next report, and is only for
    a caller that holds the folder's lease.
    """
    uri = uri or files.join(run.folder, REPORT)
    files.write(uri, render("report.html", **_content(run, gather(run, remembers), passages)))
    return uri


def _content(run: FinishedRun, memo: Memo, passages: bool) -> dict[str, Any]:
    """Return all the values with which the HTML template of a scoring run's report is filled."""
    largest: list[str] = []  # the subtasks that are shown
    if not run.settings.summaries:
        largest = sorted(name for name, _ in run.counts.scored.most_common(MOST_SUBTASKS))
    design_effects = {name: run.counts.design_effect(name) for name in largest}
    rejections = (rejection for of_part in memo.rejections.values() for rejection in of_part)
    return {
        "folder": run.folder,
        "rows": run.metrics["rows"],
        "unreadable": run.metrics.get("unreadable", []),
        "held": run.metrics.get("held", [])[:MOST_HOLDS],
        "systems": {name: system.describe() for name, system in islice(run.settings.systems.items(), MOST_SUBTASKS)},
        "origins": origin_sentences(run.settings, reads_s3=files.is_s3(run.folder))[:MOST_SUBTASKS],
        "any_subtask": ANY_SUBTASK,
        "names_subtasks": largest != [UNSPECIFIED],
        "is_summarizing": bool(run.settings.summaries),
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
        **trend(list(memo.records.values()), design_effects, run.settings.fingerprint),
    }


def _subtask(run: FinishedRun, name: str) -> dict[str, Any]:
    """Return the values that fill one subtask's section of a scoring run's HTML report.

    They are its overall metrics, any accuracies that the papers published for the same rows, its accuracy by deciding
    stage and by passage length, and its calibration by confidence.
    """
    cells = [(key, tally) for key, tally in run.breakdown.by_confidence if key.subtask == name]
    lengths = {key.bin: tally for key, tally in run.breakdown.by_length if key.subtask == name}
    branches = totals((key.branch, tally) for key, tally in cells)
    system, effect = run.settings.system_for(name), run.counts.design_effect(name)
    return {
        "name": name,
        "crossing": crossing_of(run.settings, name),
        **run.metrics["subtasks"][name],
        "papers": list(_papers_figures(run, name, system)),
        # A breakdown into one group would only repeat the subtask's accuracy.
        "has_branches": len(branches) > 1,
        "has_lengths": sum(tally.labelled > 0 for tally in lengths.values()) > 1,
        "branches": {branch: tally.describe(effect) for branch, tally in branches.items()},
        "lengths": {_length_name(index): tally.describe(effect) for index, tally in lengths.items()},
        "calibration": {
            _confidence_name(index): _calibration_bin(tally, effect)
            for index, tally in answered_by_confidence(cells).items()
        },
        "calibration_error": calibration_error(cells),
    }


def _papers_figures(run: FinishedRun, subtask: str, system: SystemSpec | None) -> Iterator[dict[str, Any]]:
    """Yield the papers' published accuracies, if the subtask's rows are exactly those of an official ReCAM file.

    The rows may be in any format, shards and order.
    """
    if run.counts.seen[subtask] or run.counts.scored[subtask] not in {file.rows for file in papers.LABELLED_FILES}:
        return
    rows = (
        [row[name] for name in ("question", "options", "label", "passage_words")] for row in run.predictions(subtask)
    )
    content = digest(sorted(map(digest, rows)))
    for file in papers.LABELLED_FILES:
        if file.content == content:
            for authors, name, figure in papers.figures_on(file, _name_in_papers(system)):
                accuracy = with_wilson_interval(figure / 100, file.rows)
                yield {"authors": authors, "system": name, "split": file.split, **accuracy}


def _name_in_papers(system: SystemSpec | None) -> str | None:
    if system is None:
        return None
    return system.name if system.trained_on else f"{system.name}-untrained"


def _by_column(run: FinishedRun) -> Iterator[dict[str, Any]]:
    """Yield, for each input column that was carried into the results, the accuracy for each of its values.

    A column whose value differs in every row is left out.
    """
    for name, groups in run.breakdown.by_column.items():
        if groups and len(groups) < sum(group.rows for group in groups.values()):
            yield {
                "name": name,
                "groups": list(describe_groups(groups, run.counts.design_effect()).items())[-MOST_GROUPS:],
                "count": len(groups),
                "labelled": sum(group.labelled for group in groups.values()),
            }


def _length_name(index: int) -> str:
    bounds = (0, *LENGTH_BOUNDS)
    return f"{bounds[index]} to {bounds[index + 1] - 1}" if index < len(LENGTH_BOUNDS) else f"{bounds[index]} or more"


def _confidence_name(index: int) -> str:
    return f"{100 * index // CONFIDENCE_BINS} to {100 * (index + 1) // CONFIDENCE_BINS}%"


def _calibration_bin(tally: Tally, design_effect: float) -> dict[str, Any]:
    return {**tally.describe(design_effect), "rows": tally.labelled, "confidence": tally.confidence / tally.labelled}
