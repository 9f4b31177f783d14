"""`recam score`."""

from typing import Annotated

from typer import Argument, Option

from recam.cli import console, options
from recam.report.terminal import print_metrics
from recam.settings import Device, Hardware, ModelChoices, Precision, Preset, ScoreJob


def score(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or globs, local or s3://.")],
    output: options.Output,
    system: Annotated[
        list[str] | None,
        Option(
            metavar="NAME|DIR",
            help="mlm (the default), top5, or a folder from `recam train`. Repeat as 1=DIR, 2=DIR for one each.",
        ),
    ] = None,
    preset: options.Preset = Preset.PAPER,
    model: options.Model = None,
    context: options.Context = None,
    summarizer: options.Summarizer = None,
    max_tokens: options.MaxTokens = None,
    subtask: options.Subtask = None,
    workers: options.Workers = None,
    device: options.Device = Device.AUTO,
    precision: options.Precision = Precision.AUTO,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Answer every question, and give the accuracy per subtask.

    Example: recam score s3://corpus/shards --output s3://corpus/results
    """
    job = ScoreJob(
        inputs,
        output,
        system or [],
        ModelChoices(preset, model, context, summarizer, max_tokens),
        Hardware(workers, device, precision, verbose),
        subtask,
        overwrite,
    )

    def work() -> console.Document:
        from recam.engine.score import score

        return score(job)

    console.run(work, print_metrics, as_json, verbose)
