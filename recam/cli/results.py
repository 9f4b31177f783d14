"""Define the commands that read a finished run. None needs Ray or a model."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from recam.cli.command import Show, command
from recam.core.errors import UsageError
from recam.core.flags import AtLeastZero, Count, Flag, Location, Locations, Name, Names, Positive, Seconds, ending_in
from recam.core.formats import FORMAT_VERSION
from recam.core.options import RowOptions
from recam.report.analysis import print_analysis
from recam.report.comparison import print_comparison
from recam.report.paper_table import TableFormat, print_systems
from recam.report.scores import print_metrics, print_report, print_submission
from recam.report.status import print_status

if TYPE_CHECKING:
    from recam.outputs.runs import FinishedRun

_USUAL_MAX_AGE = 26 * 3600
_NOT_OF_LABELS = "gap csv_escape csv_null file_type"
ResultsDir = Annotated[Location, Flag("The output of `recam score`.", "DIR", is_argument=True)]
Passages = Annotated[bool, Flag("Show each mistake's passage, from a kept column or the input.")]


@command(print_metrics, omit=_NOT_OF_LABELS)
def evaluate(
    results: ResultsDir,
    reading: RowOptions,
    labels: Annotated[
        Location | None, Flag("Labels in place of the rows' own: CSV, JSON Lines, or the organisers' zip.", "FILE|DIR")
    ] = None,
    by: Annotated[Names, Flag("Also break the figures down by these result columns.", "NAME,...")] = (),
) -> dict[str, Any]:
    """Recompute a run's metrics from its rows, and change nothing.

    Example: recam evaluate runs/test --labels labels.csv
    """
    from recam.evaluation.evaluate import evaluate

    if not labels and reading != RowOptions():
        raise UsageError("--column and --label-format say how to read --labels. Give that too.")
    return evaluate(_open(results).require_answers(), labels, reading.row_format, by)


def _show_comparison(form: TableFormat = "text", **_: object) -> Show:
    return lambda result: print_systems(result, form) if "systems" in result else print_comparison(result)


@command(show_for=_show_comparison, omit=_NOT_OF_LABELS)
def compare(
    results: Annotated[
        Locations,
        Flag("Outputs of `recam score`, or CSV files of predictions.", "A B...", is_argument=True),
    ],
    reading: RowOptions,
    form: Annotated[TableFormat | None, Flag("Print a table of the systems in this format.", name="--format")] = None,
    names: Annotated[Names, Flag("The systems' names in that table, in place of their folders.", "NAME,...")] = (),
    show: Annotated[Count, Flag("For two runs: how many changed rows to list.", "N")] = 5,
    changes: Annotated[
        str | None, ending_in(".jsonl"), Flag("For two runs: write every changed row here.", "FILE")
    ] = None,
    fail_if_worse: Annotated[
        bool, Flag("For two runs: exit with 3 if B is significantly worse on any subtask.")
    ] = False,
) -> dict[str, Any]:
    """Compare runs with the first, on the same rows. Two give the changed rows, and more a table.

    Example: recam compare runs/mlm runs/best-dev --changes changed.jsonl
    """
    from recam.evaluation.compare import compare, require_no_worse
    from recam.evaluation.table import table
    from recam.storage import files, s3

    with s3.short_retries():
        is_file = [bool(files.stat(files.normalize(location))) for location in results]
    if len(results) == 1 and not form:
        raise UsageError("Give two runs or more, or --format for the table of one.")
    if not any(is_file) and reading != RowOptions():
        raise UsageError("--column and --label-format say how to read a file of predictions. Give one too.")
    if form or names or len(results) > 2 or any(is_file):
        if changes or fail_if_worse:
            raise UsageError("--changes and --fail-if-worse are for two outputs of `recam score`, without --format.")
        systems = [
            location if is_csv else _open(location).require_answers()
            for location, is_csv in zip(results, is_file, strict=True)
        ]
        return table(systems, reading.row_format, names)
    first, second = results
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


def _show_status(prometheus: bool = False, **_: object) -> Show:
    return (lambda status: print(status["prometheus"], end="")) if prometheus else print_status


@command(show_for=_show_status)
def status(
    folder: Annotated[Location, Flag("The output of score, summarize or train.", "DIR", is_argument=True)],
    show: Annotated[Positive, Flag("How many runs to list.", "N")] = 5,
    check: Annotated[bool, Flag("Exit with the last run's code, or with 1 if none ended within --max-age.")] = False,
    max_age: Annotated[Seconds | None, Flag("The age limit of --check. By default 26h.", "TIME")] = None,
    prometheus: Annotated[bool, Flag("Print gauges in Prometheus's text format.")] = False,
    hourly_price: Annotated[AtLeastZero | None, Flag("One worker's price, for the cost gauge.", "X")] = None,
) -> dict[str, Any]:
    """Show a running job's progress, how the last runs ended, and what is held.

    Example: recam status s3://corpus/results
    """
    from recam.evaluation.last_night import ended_runs, failure_of
    from recam.evaluation.status import status

    if (max_age and not check) or (hourly_price is not None and not prometheus):
        raise UsageError("--max-age is for --check, and --hourly-price for --prometheus. Give that too.")
    runs = ended_runs(folder) if check or prometheus else []
    failure = failure_of(runs, max_age or _USUAL_MAX_AGE, folder) if check else None
    if failure and not runs:  # the folder may hold nothing to show
        raise failure
    result = status(folder, show)
    if prometheus:
        from recam.report.prometheus import as_prometheus

        result["prometheus"] = as_prometheus(result, runs, hourly_price)
    if failure:
        raise failure.with_result(result)
    return result


@command(print_report)
def report(
    results: ResultsDir,
    output: Annotated[
        str | None, ending_in(".html", ".htm"), Flag("Write here, in place of DIR/report.html.", "FILE")
    ] = None,
    passages: Passages = False,
) -> dict[str, Any]:
    """Rebuild a run's report.html from its stored results.

    Example: recam report s3://corpus/results --output tonight.html
    """
    from recam.report.page import write_report
    from recam.storage import files

    page = write_report(_open(results), files.normalize(output) if output else None, passages)
    return {"format_version": FORMAT_VERSION, "report": page}


@command(print_submission)
def submission(
    results: ResultsDir,
    output: Annotated[str, ending_in(".zip"), Flag("The zip to write.", "FILE")] = "answers.zip",
    subtask: Annotated[Positive | None, Flag("The subtask of rows that have none.", "N")] = None,
) -> dict[str, Any]:
    """Write a run's answers in the organisers' format. Every row needs an answer.

    Example: recam submission runs/test --output answers.zip
    """
    from recam.evaluation.submission import write_submission

    return write_submission(_open(results).require_answers(), output, str(subtask) if subtask else None)


@command(print_analysis)
def analyze(
    results: ResultsDir,
    show: Annotated[Count, Flag("How many mistakes to list, the surest first.", "N")] = 10,
    subtask: Annotated[Name | None, Flag("Only the rows of this subtask.", "NAME")] = None,
    passages: Passages = False,
) -> dict[str, Any]:
    """Show how often the top five words hold an option, each branch's accuracy, and the mistakes' top words.

    Example: recam analyze runs/cascade --show 20
    """
    from recam.evaluation.analysis import analyze

    return analyze(_open(results).require_answers(), show, subtask, passages)


def _open(location: str) -> "FinishedRun":
    from recam.outputs.runs import FinishedRun
    from recam.storage import s3

    with s3.short_retries():
        return FinishedRun.open(location)
