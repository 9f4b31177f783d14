"""`recam score` and `recam nightly`, which take the same flags, and `recam rollback`."""

from typing import Annotated, Any

import typer
from typer import Option

from recam.api import jobs
from recam.cli import console, options
from recam.core.settings import Device, Precision, Preset
from recam.report.terminal import print_metrics, print_plan, print_report, print_rollback

NIGHTLY_HELP = """Score what is new, compare it with the earlier results, and keep a record even of a run that fails.

Example: recam nightly s3://corpus/shards --output s3://corpus/results --max-drop 5% --max-rejected 1%
"""


def score(
    command: typer.Context,
    inputs: options.Inputs,
    output: options.Output,
    system: options.Systems = None,
    preset: options.Preset = Preset.PAPER,
    model: options.Model = None,
    context: options.Context = None,
    summarizer: options.Summarizer = None,
    summary_cache: options.SummaryCache = None,
    embedding_cache: options.EmbeddingCache = None,
    vectors: options.Vectors = None,
    max_tokens: options.MaxTokens = None,
    reread_below: options.RereadBelow = None,
    min_confidence: options.MinConfidence = None,
    subtask: options.Subtask = None,
    workers: options.Workers = None,
    device: options.Device = Device.AUTO,
    precision: options.Precision = Precision.AUTO,
    tuned_gpu: options.TunedGpu = True,
    max_wait: options.MaxWait = options.MAX_WAIT,
    deadline: options.Deadline = None,
    overwrite: options.Overwrite = False,
    prune: Annotated[bool, Option("--prune", help="Remove the results of shards that are no longer inputs.")] = False,
    retry_rejected: Annotated[bool, Option("--retry-rejected", help="Try the rejected rows again.")] = False,
    accept: Annotated[bool, Option("--accept", help="Publish the rows that a gate has held back.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what the run would do, and do nothing.")] = False,
    min_accuracy: Annotated[
        str | None, Option(metavar="SHARE", help="Hold the new rows, and exit with 3, if they do worse: 0.8 or 80%.")
    ] = None,
    max_drop: Annotated[
        str | None,
        Option(metavar="SHARE", help="Likewise if their accuracy, or else confidence, is this far below the earlier."),
    ] = None,
    max_rejected: Annotated[
        str | None, Option(metavar="SHARE|N", help="Likewise if more of them are rejected: 0.01, 1% or 100 rows.")
    ] = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Answer every question, and give the accuracy per subtask.

    Example: recam score s3://corpus/shards --output s3://corpus/results
    """
    counted = max_rejected is not None and max_rejected.strip().isdecimal()
    flags: dict[str, Any] = options.keywords(command) | {
        "reread_below": options.share("--reread-below", reread_below),
        "min_confidence": options.share("--min-confidence", min_confidence),
        "min_accuracy": options.share("--min-accuracy", min_accuracy),
        "max_drop": options.share("--max-drop", max_drop),
        "max_rejected": int(max_rejected or 0) if counted else options.share("--max-rejected", max_rejected),
        "nightly": command.info_name == "nightly",
    }

    def show(metrics: console.Document) -> None:
        print_metrics(metrics)
        print_report({"report": f"{output.rstrip('/')}/report.html"})

    console.run(lambda: jobs.score(**flags), print_plan if dry_run else show, as_json, verbose, resumes=True)


def rollback(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The output of score, data shard or data generate.")],
    as_json: options.Json = False,
) -> None:
    """Undo the last run that replaced or removed anything: an overwrite, a prune, a changed shard.

    Example: recam rollback s3://corpus/results
    """
    console.run(lambda: jobs.rollback(folder), print_rollback, as_json, verbose=False)
