"""`recam train`."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from recam.api import jobs
from recam.cli import console, options
from recam.core.settings import ASK_BELOW, Device, Loss, Precision, Similarity, TrainingPreset
from recam.report.training import print_ensemble, print_training
from recam.systems import ENSEMBLE, TRAINABLE


def train(
    command: typer.Context,
    train: Annotated[list[str], Option(metavar="INPUT", help="Labelled rows. May be repeated.")],
    output: options.Output,
    system: Annotated[
        str | None,
        Argument(metavar="[SYSTEM]", help=f"One of {', '.join(TRAINABLE)}, {ENSEMBLE}. None with --preset best."),
    ] = None,
    dev: Annotated[
        list[str] | None,
        Option(metavar="INPUT", help="Rows to report on, and to keep out of training. May be repeated."),
    ] = None,
    preset: Annotated[
        TrainingPreset, Option(help=f"{options.PRESET_HELP} best: the most accurate ensemble.")
    ] = TrainingPreset.PAPER,
    model: options.Model = None,
    context: options.Context = None,
    summarizer: options.Summarizer = None,
    summary_cache: options.SummaryCache = None,
    embedding_cache: options.EmbeddingCache = None,
    similarity: Annotated[Similarity | None, Option(help="For bert-s. By default dot.")] = None,
    loss: Annotated[
        Loss | None, Option(help="For mlm: what the right word competes with. By default the vocabulary.")
    ] = None,
    member: Annotated[
        list[str] | None,
        Option(metavar="NAME[=M]|DIR", help="For ensemble: a system to combine, the cheapest first. May be repeated."),
    ] = None,
    ask_below: Annotated[
        str | None,
        Option(metavar="SHARE", help=f"For ensemble: run later members only below this confidence ({ASK_BELOW})."),
    ] = None,
    in_passage: Annotated[
        bool | None, Option(help="For ensemble: also learn from whether the passage holds an option, as best does.")
    ] = None,
    rarity: Annotated[bool | None, Option(help="Likewise from how rare an option is in English.")] = None,
    temperature: Annotated[
        float | None,
        Option(metavar="X", help="For ensemble: above 1, be less sure than the training rows suggest. best: 1.5."),
    ] = None,
    vectors: options.Vectors = None,
    max_tokens: options.MaxTokens = None,
    subtask: options.Subtask = None,
    epochs: options.Epochs = None,
    learning_rate: Annotated[
        float | None, Option(metavar="X", help="It stays constant. Each system has its own.")
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(min=1, metavar="N", help="For all workers together. Each system has its own."),
    ] = None,
    top_layers: options.TopLayers = None,
    dropout: Annotated[bool | None, Option(help="Without it, any number of workers reach the same weights.")] = None,
    holdout: Annotated[
        float | None,
        Option(metavar="X", help="The share of training rows that picks the checkpoint (0.1), or joins best (0.15)."),
    ] = None,
    evaluations_per_epoch: Annotated[
        int | None, Option(min=1, metavar="N", help="Each also writes a checkpoint.")
    ] = None,
    dev_rows: Annotated[
        int | None, Option(min=0, metavar="N", help="Report on a sample of --dev. By default all; best: none.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="Fixes the split, the order and dropout.")] = 0,
    workers: options.Workers = None,
    device: options.Device = Device.AUTO,
    precision: options.Precision = Precision.AUTO,
    tuned_gpu: options.TunedGpu = True,
    max_wait: options.MaxWait = options.MAX_WAIT,
    deadline: options.Deadline = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Fine-tune a system, and leave a folder that `recam score --system` takes.

    Example: recam train --preset best --train train.jsonl --dev dev.jsonl --output runs/best
    """
    flags: dict[str, Any] = options.keywords(command) | {
        "ask_below": options.share("--ask-below", ask_below),
        "top_layers": options.top_layers(top_layers),
    }
    show = print_ensemble if member or preset is TrainingPreset.BEST else print_training
    console.run(lambda: jobs.train(**flags), show, as_json, verbose, resumes=True)
