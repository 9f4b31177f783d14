"""The commands that read a finished run. None needs Ray or a model."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from recam.cli.command import command
from recam.core.errors import UsageError
from recam.core.flags import Count, Flag, Location, Name, Names, Positive, ending_in
from recam.core.formats import FORMAT_VERSION
from recam.core.options import RowOptions
from recam.report.comparison import print_comparison
from recam.report.reasons import print_analysis
from recam.report.status import print_status
from recam.report.terminal import print_metrics, print_report, print_submission

if TYPE_CHECKING:
    from recam.outputs.runs import FinishedRun

ResultsDir = Annotated[Location, Flag("The output of `recam score`.", "DIR", is_argument=True)]


@command(print_metrics, omit="gap csv_escape csv_null")
def evaluate(
    results: ResultsDir,
    reading: RowOptions,
    labels: Annotated[
        Location | None, Flag("Labels in place of the rows' own: CSV, JSON Lines, or the organisers' zip.", "FILE|DIR")
    ] = None,
    by: Annotated[
        Names, Flag("Also give the figures for each value of these columns of the results.", "NAME,...")
    ] = (),
) -> dict[str, Any]:
    """Count a run's metrics again from its rows, and change nothing.

    Example: recam evaluate runs/test --labels labels.csv
    """
    from recam.evaluation.evaluate import evaluate

    if not labels and reading != RowOptions():
        raise UsageError("--column and --label-format say how to read --labels. Give that too.")
    return evaluate(_open(results).require_answers(), labels, reading.row_format, by)


@command(print_comparison)
def compare(
    first: Annotated[Location, Flag("The output of `recam score`.", "A", is_argument=True)],
    second: Annotated[Location, Flag("Another, on the same rows.", "B", is_argument=True)],
    show: Annotated[Count, Flag("How many changed rows to list.", "N")] = 5,
    changes: Annotated[str | None, ending_in(".jsonl"), Flag("Write every changed row here.", "FILE")] = None,
    fail_if_worse: Annotated[bool, Flag("Exit with 3 if B is significantly worse on any subtask.")] = False,
) -> dict[str, Any]:
    """Give the paired difference of two runs, its interval and significance, and the rows that changed.

    Example: recam compare runs/mlm runs/best-dev --changes changed.jsonl
    """
    from recam.evaluation.compare import compare, require_no_worse
    from recam.storage import files

    runs = _open(first).require_answers(), _open(second).require_answers()
    if not changes:
        comparison = compare(*runs, show, lambda _: None)
    elif any(files.normalize(changes) in run.sources for run in runs):
        raise UsageError(f"{changes} is an input of these runs. Give another name as --changes.")
    else:
        with files.drafted(files.normalize(changes)) as draft, draft.open("w") as lines:
            comparison = compare(*runs, show, lambda row: print(json.dumps(row), file=lines))
    if fail_if_worse:
        require_no_worse(comparison)
    return comparison


@command(print_status)
def status(
    folder: Annotated[Location, Flag("The output of score, summarize or train.", "DIR", is_argument=True)],
    show: Annotated[Positive, Flag("How many runs to list.", "N")] = 5,
) -> dict[str, Any]:
    """Say whether a run is going and how far it is, how the last ones ended, and what is held.

    Example: recam status s3://corpus/results
    """
    from recam.evaluation.status import status

    return status(folder, show)


@command(print_report)
def report(
    results: ResultsDir,
    output: Annotated[str | None, ending_in(".html", ".htm"), Flag("In place of DIR/report.html.", "FILE")] = None,
) -> dict[str, Any]:
    """Build a run's report.html again from its stored results.

    Example: recam report s3://corpus/results --output tonight.html
    """
    from recam.report.page import write_report
    from recam.storage import files

    return {
        "format_version": FORMAT_VERSION,
        "report": write_report(_open(results), output and files.normalize(output)),
    }


@command(print_submission)
def submission(
    results: ResultsDir,
    output: Annotated[str, ending_in(".zip"), Flag("The zip to write.", "FILE")] = "answers.zip",
    subtask: Annotated[Positive | None, Flag("The subtask of rows that have none.", "N")] = None,
) -> dict[str, Any]:
    """Write a run's answers in the organisers' format, unless a row has none.

    Example: recam submission runs/test --output answers.zip
    """
    from recam.evaluation.submission import write_submission

    return write_submission(_open(results).require_answers(), output, str(subtask) if subtask else None)


@command(print_analysis)
def analyze(
    results: ResultsDir,
    show: Annotated[Count, Flag("How many mistakes to list, the surest first.", "N")] = 10,
    subtask: Annotated[Name | None, Flag("Only the rows of this subtask.", "NAME")] = None,
) -> dict[str, Any]:
    """Give the top five's coverage, the accuracy of each branch, and the wrong rows with the words preferred.

    Example: recam analyze runs/cascade --show 20
    """
    from recam.evaluation.analysis import analyze

    return analyze(_open(results).require_answers(), show, subtask)


def _open(location: str) -> "FinishedRun":
    from recam.outputs.runs import FinishedRun
    from recam.storage import s3

    with s3.short_retries():
        return FinishedRun.open(location)
