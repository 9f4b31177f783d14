"""`recam scale`."""

import math
from typing import Annotated

from typer import Option

from recam.cli import console, options
from recam.core.errors import UsageError
from recam.core.settings import Device, Hardware, ModelChoices, Precision, Preset, ScaleJob
from recam.report.speed import print_scaling


def scale(
    output: options.Output,
    inputs: options.OptionalInputs = None,
    workers: Annotated[str, Option(metavar="N,N,...", help="The numbers of workers to compare.")] = "1,2,4,8",
    repeats: Annotated[int, Option(min=1, metavar="N", help="Runs at each number.")] = 3,
    rows: Annotated[
        int | None, Option(min=1, metavar="N", help="Use this many rows; with --grow, this many for each worker.")
    ] = None,
    grow: Annotated[bool, Option("--grow", help="Let the corpus grow with the workers.")] = False,
    train: Annotated[bool, Option("--train", help="Time training, not scoring.")] = False,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="For --train. By default the system's own times the most workers.")
    ] = None,
    simulate: Annotated[
        float | None,
        Option(metavar="RATE", help="In place of the models, wait as if each worker scored RATE rows a second."),
    ] = None,
    hourly_price: Annotated[
        float | None, Option(metavar="X", help="Of one worker, for the cost of a million rows.")
    ] = None,
    system: options.Systems = None,
    preset: options.Preset = Preset.PAPER,
    model: options.Model = None,
    context: options.Context = None,
    summarizer: options.Summarizer = None,
    max_tokens: options.MaxTokens = None,
    device: options.Device = Device.AUTO,
    precision: options.Precision = Precision.AUTO,
    tuned_gpu: options.TunedGpu = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the experiment that the output holds.")] = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Run scoring or training with several numbers of workers, and plot how it scales.

    Example: recam scale s3://corpus/shards --workers 1,2,4,8 --hourly-price 4.5 --output s3://corpus/scaling
    """
    for flag, value in {"--simulate": simulate, "--hourly-price": hourly_price}.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{flag} must be above 0, not {value}.")
    of_models: dict[str, object] = {"--train": train, "--system": system, "--model": model, "--context": context}
    of_models |= {"--summarizer": summarizer, "--max-tokens": max_tokens, "--no-tuned-gpu": not tuned_gpu}
    if simulate and (given := [flag for flag, value in of_models.items() if value]):
        raise UsageError(f"--simulate runs no model. Leave out {given[0]}.")
    counts = _counts(workers)
    if rows and not grow and rows < counts[-1]:
        raise UsageError(f"{counts[-1]} workers need at least as many rows. Raise --rows.")
    if batch_size and not train:
        raise UsageError("--batch-size is for training, since scoring sizes its own batches. Add --train.")
    job = ScaleJob(
        inputs or [],
        output,
        counts,
        system or [],
        ModelChoices(preset, model, context, summarizer, max_tokens),
        Hardware(None, device, precision, verbose, tuned_gpu),
        repeats=repeats,
        rows=rows,
        grow=grow,
        train=train,
        batch_size=batch_size,
        simulate=simulate,
        hourly_price=hourly_price,
        overwrite=overwrite,
    )

    def work() -> console.Document:
        from recam.experiments.scale import scale

        return scale(job)

    console.run(work, print_scaling, as_json, verbose)


def _counts(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise UsageError(f"--workers takes numbers from 1 with commas between, such as 1,2,4,8, not '{text}'.")
    return sorted(set(map(int, parts)))
