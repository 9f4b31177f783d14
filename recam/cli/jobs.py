"""Define the commands that train, score, and maintain an output folder."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from recam.cli.command import Show, command
from recam.core.flags import Flag, Location, Name
from recam.core.options import ScoreOptions, ShardJobOptions, SummarizeOptions, TrainOptions
from recam.report.scores import print_metrics, print_plan, print_report, print_rollback, print_summaries, print_vacuum
from recam.report.training import print_system

ChangedDir = Annotated[
    Location, Flag("The output of score, summarize, train, data shard, data generate or scale.", "DIR", True)
]


def _show_system(options: TrainOptions) -> Show:
    def show(description: dict[str, Any]) -> None:
        print_system(description)
        if "report.html" in description.get("files", ()):
            print_report({"report": f"{options.output.rstrip('/')}/report.html"})

    return show


@command(show_for=_show_system, resumes=True)
def train(options: TrainOptions) -> dict[str, Any]:
    """Fine-tune a system, and leave a folder that `recam score --system` takes.

    Example: recam train --preset best --train train.jsonl --dev dev.jsonl --output runs/best
    """
    from recam.training import dispatch

    return dispatch.train(options)


def _show_scores(options: ShardJobOptions) -> Show:
    folder = options.output.rstrip("/")
    if options.limit:
        folder += "/sample"

    def show(metrics: dict[str, Any]) -> None:
        if isinstance(options, SummarizeOptions):
            print_summaries(metrics, folder)
        else:
            print_metrics(metrics)
        print_report({"report": f"{folder}/report.html"})

    if options.dry_run:
        return partial(print_plan, command="summarize" if isinstance(options, SummarizeOptions) else "score")
    return show


@command(show_for=_show_scores, resumes=True, omit="nightly")
def score(options: ScoreOptions) -> dict[str, Any]:
    """Answer every question, and give the accuracy per subtask.

    Example: recam score s3://corpus/shards --output s3://corpus/results
    """
    from recam.scoring import job

    return job.run(options)


@command(show_for=_show_scores, resumes=True, omit="nightly")
def summarize(options: SummarizeOptions) -> dict[str, Any]:
    """Summarize every passage. The rows need no question.

    Example: recam summarize s3://corpus/articles --column article=body --output s3://corpus/short
    """
    from recam.scoring import job

    return job.run(options)


@command(show_for=_show_scores, resumes=True, omit="nightly limit")
def nightly(options: ScoreOptions) -> dict[str, Any]:
    """Score new rows, compare them with earlier results, and record the run even if it fails.

    Example: recam nightly s3://corpus/shards --output s3://corpus/results --max-drop 5% --max-rejected 1%
    """
    from recam.scoring import job

    return job.run(replace(options, nightly=True))


@command(print_rollback)
def rollback(
    folder: ChangedDir,
    to: Annotated[Name | None, Flag("Restore what this run published. A prefix of its name will do.", "RUN")] = None,
    dry_run: Annotated[bool, Flag("Say what would be removed and restored, and stop.")] = False,
) -> dict[str, Any]:
    """Undo the last publication. Results can go back seven times, and other folders once.

    Example: recam rollback s3://corpus/results --dry-run
    """
    from recam.scoring import maintenance

    return maintenance.rollback(folder, to, dry_run)


@command(print_vacuum)
def vacuum(
    folder: ChangedDir,
    drop_caches: Annotated[bool, Flag("Also delete cached summaries, the sample and unfinished work.")] = False,
    drop_excerpts: Annotated[bool, Flag("Also drop the excerpts of rows that earlier releases stored.")] = False,
) -> dict[str, Any]:
    """Delete the files that only a rollback needs.

    Example: recam vacuum s3://corpus/results
    """
    from recam.scoring import maintenance

    return maintenance.vacuum(folder, drop_excerpts, drop_caches)
