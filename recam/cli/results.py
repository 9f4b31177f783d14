"""The commands that read a finished run. None needs Ray or a model."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from recam.cli import console, options
from recam.core.errors import UsageError
from recam.report.comparison import print_comparison
from recam.report.reasons import print_analysis
from recam.report.terminal import print_metrics, print_report, print_submission

if TYPE_CHECKING:
    from recam.outputs.runs import FinishedRun


def evaluate(
    results: options.Results,
    labels: Annotated[
        str | None,
        Option(metavar="FILE|DIR", help="Labels in place of the rows' own: CSV, JSON Lines, or the organisers' zip."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Count a run's metrics again from its rows, and change nothing.

    Example: recam evaluate runs/test --labels labels.csv
    """

    def work() -> console.Document:
        from recam.evaluation.evaluate import evaluate

        return evaluate(_open(results), labels)

    console.run(work, print_metrics, as_json, verbose=False)


def compare(
    first: Annotated[str, Argument(metavar="A", help="The output of `recam score`.")],
    second: Annotated[str, Argument(metavar="B", help="Another, on the same rows.")],
    show: Annotated[int, Option(min=0, metavar="N", help="How many changed rows to list.")] = 5,
    changes: Annotated[str | None, Option(metavar="FILE", help="Write every changed row here, as JSON Lines.")] = None,
    as_json: options.Json = False,
) -> None:
    """Give the paired difference of two runs, its interval and significance, and the rows that changed.

    Example: recam compare runs/mlm runs/best-dev --changes changed.jsonl
    """
    options.require_suffix("--changes", changes, ".jsonl")

    def work() -> console.Document:
        from recam.evaluation.compare import compare
        from recam.storage import files

        runs = _open(first), _open(second)
        if not changes:
            return compare(*runs, show, lambda _: None)
        uri = files.normalize(changes)
        if any(uri in run.sources for run in runs):
            raise UsageError(f"{changes} is an input of these runs. Give another name as --changes.")
        with files.drafted(uri) as draft, draft.open("w") as lines:
            return compare(*runs, show, lambda row: print(json.dumps(row), file=lines))

    console.run(work, print_comparison, as_json, verbose=False)


def report(
    results: options.Results,
    output: Annotated[str | None, Option(metavar="FILE", help="In place of DIR/report.html.")] = None,
    as_json: options.Json = False,
) -> None:
    """Build a run's report.html again from its stored results.

    Example: recam report s3://corpus/results --output tonight.html
    """
    options.require_suffix("--output", output, ".html", ".htm")

    def work() -> console.Document:
        from recam.report.page import write_report
        from recam.storage import files

        return {"format_version": 1, "report": write_report(_open(results), output and files.normalize(output))}

    console.run(work, print_report, as_json, verbose=False)


def submission(
    results: options.Results,
    output: Annotated[str, Option(metavar="FILE", help="The zip to write.")] = "answers.zip",
    subtask: Annotated[int | None, Option(min=1, metavar="N", help="The subtask of rows that have none.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a run's answers in the organisers' format, unless a row has none.

    Example: recam submission runs/test --output answers.zip
    """
    options.require_suffix("--output", output, ".zip")

    def work() -> console.Document:
        from recam.evaluation.submission import write_submission

        return write_submission(_open(results), output, str(subtask) if subtask else None)

    console.run(work, print_submission, as_json, verbose=False)


def analyze(
    results: options.Results,
    show: Annotated[int, Option(min=0, metavar="N", help="How many mistakes to list, the surest first.")] = 10,
    as_json: options.Json = False,
) -> None:
    """Give the top five's coverage, the accuracy of each branch, and the wrong rows with the words preferred.

    Example: recam analyze runs/cascade --show 20
    """

    def work() -> console.Document:
        from recam.evaluation.analysis import analyze

        return analyze(_open(results), show)

    console.run(work, print_analysis, as_json, verbose=False)


def _open(location: str) -> "FinishedRun":
    from recam.outputs.locations import forbid_cloud_lookups
    from recam.outputs.runs import FinishedRun
    from recam.storage import s3

    forbid_cloud_lookups()
    with s3.short_retries():
        return FinishedRun.open(location)
