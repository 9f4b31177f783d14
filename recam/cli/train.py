"""`recam train`."""

import math
from collections.abc import Mapping
from typing import Annotated

from typer import Argument, Option

from recam.cli import console, options
from recam.errors import UsageError
from recam.report.training import print_ensemble, print_training
from recam.settings import (
    Device,
    EnsembleJob,
    Hardware,
    Loss,
    ModelChoices,
    Precision,
    Preset,
    Recipe,
    Similarity,
    TrainJob,
)
from recam.systems import ENSEMBLE, TRAINABLE, recipe_for

_DEFAULT = Recipe()
_ASK_BELOW = 0.95


def train(
    system: Annotated[str, Argument(metavar="SYSTEM", help=f"One of {', '.join(TRAINABLE)}, {ENSEMBLE}.")],
    train: Annotated[list[str], Option(metavar="INPUT", help="Labelled rows. May be repeated.")],
    output: options.Output,
    dev: Annotated[
        list[str] | None,
        Option(metavar="INPUT", help="Rows to report on, and to keep out of training. May be repeated."),
    ] = None,
    preset: options.Preset = Preset.PAPER,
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
        Option(metavar="SHARE", help=f"For ensemble: run later members only below this confidence ({_ASK_BELOW})."),
    ] = None,
    in_passage: Annotated[
        bool, Option("--in-passage", help="For ensemble: also learn from whether the passage holds an option.")
    ] = False,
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
    dropout: Annotated[bool, Option(help="Without it, any number of workers reach the same weights.")] = True,
    holdout: Annotated[
        float,
        Option(metavar="X", help="The share of training rows that picks the checkpoint. 0 keeps the last."),
    ] = _DEFAULT.holdout,
    evaluations_per_epoch: Annotated[
        int | None, Option(min=1, metavar="N", help="Each also writes a checkpoint.")
    ] = None,
    dev_rows: Annotated[
        int | None, Option(min=0, metavar="N", help="Report on a sample of --dev, to save time.")
    ] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, metavar="N", help="Fixes the split, the order and dropout.")
    ] = _DEFAULT.seed,
    workers: options.Workers = None,
    device: options.Device = Device.AUTO,
    precision: options.Precision = Precision.AUTO,
    tuned_gpu: options.TunedGpu = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Fine-tune a system, and leave a folder that `recam score --system` takes.

    Example: recam train cascade --train train.jsonl --dev dev.jsonl --output s3://models/cascade
    """
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise UsageError(f"--learning-rate must be above 0, not {learning_rate}.")
    if not 0 <= holdout < 1:
        raise UsageError(f"--holdout must be at least 0 and below 1, not {holdout}.")
    chosen = options.recipe(
        top_layers,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        dropout=dropout,
        holdout=holdout,
        evaluations_per_epoch=evaluations_per_epoch,
        dev_rows=dev_rows,
        seed=seed,
        loss=loss,
    )
    of_ensemble = {"member": member, "ask_below": ask_below, "in_passage": in_passage}
    if system == ENSEMBLE:
        recipe = Recipe(dev_rows=dev_rows, seed=seed)
        always_set = ("dropout", "holdout", "seed", "dev_rows")
        changed = {name: name not in always_set or value != getattr(recipe, name) for name, value in chosen.items()}
        _refuse({**changed, "model": model, "similarity": similarity}, "is for training a member, not the ensemble")
        if not member:
            raise UsageError("An ensemble needs its systems, such as --member mlm --member runs/classifier.")
    else:
        recipe = recipe_for(system, preset, **chosen)
        _refuse(of_ensemble, f"is for an ensemble, not for {system}")
    threshold = options.share("--ask-below", ask_below)
    choices = ModelChoices(preset, model, context, summarizer, max_tokens, similarity=similarity, vectors=vectors)
    hardware = Hardware(workers, device, precision, verbose, tuned_gpu)
    job = TrainJob(
        system, train, output, dev or [], choices, recipe, hardware, subtask, overwrite, summary_cache, embedding_cache
    )

    def work() -> console.Document:
        from recam.engine.train import train
        from recam.engine.train_ensemble import train_ensemble

        if member:
            return train_ensemble(EnsembleJob(job, member, _ASK_BELOW if threshold is None else threshold, in_passage))
        return train(job)

    console.run(work, print_ensemble if member else print_training, as_json, verbose)


def _refuse(flags: Mapping[str, object], why: str) -> None:
    for name in filter(flags.get, flags):
        raise UsageError(f"--{name.replace('_', '-')} {why}. Leave it out.")
