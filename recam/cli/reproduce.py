"""`recam reproduce`."""

from typing import Annotated

from typer import Option

from recam.api.jobs import recipe_fields
from recam.cli import console, options
from recam.core.papers import ROW_NAMES
from recam.core.settings import Device, Hardware, ModelChoices, Precision, Preset, ReproduceJob
from recam.report.reproduction import print_reproduction


def reproduce(
    output: options.Output,
    data: Annotated[str, Option(metavar="DIR", help="Where `recam data fetch` put the official files.")] = "data",
    only: Annotated[
        list[str] | None, Option(metavar="ROW,...", help=f"Only these of the rows: {', '.join(ROW_NAMES)}.")
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="DIR|ZIP", help="The test files' labels. Without them, dev stands in for test.")
    ] = None,
    preset: options.Preset = Preset.PAPER,
    model: Annotated[str | None, Option(metavar="M", help="A masked LM in place of the preset's RoBERTa.")] = None,
    t5_model: Annotated[str | None, Option(metavar="M", help="In place of its T5.")] = None,
    bert_model: Annotated[str | None, Option(metavar="M", help="In place of its BERT.")] = None,
    summarizer: options.Summarizer = None,
    vectors: options.Vectors = None,
    max_tokens: options.MaxTokens = None,
    epochs: options.Epochs = None,
    top_layers: options.TopLayers = None,
    workers: options.Workers = None,
    device: options.Device = Device.AUTO,
    precision: options.Precision = Precision.AUTO,
    tuned_gpu: options.TunedGpu = True,
    max_wait: options.MaxWait = options.MAX_WAIT,
    deadline: options.Deadline = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Train again, whatever the output holds.")] = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Train and score the rows of both papers' tables, and print our figures beside theirs.

    Example: recam reproduce --data data --preset small --output runs/papers
    """
    job = ReproduceJob(
        data,
        output,
        " ".join(only or []).replace(",", " ").split(),
        labels,
        ModelChoices(preset, summarizer=summarizer, max_tokens=max_tokens, vectors=vectors),
        {role: name for role, name in {"model": model, "t5": t5_model, "bert": bert_model}.items() if name},
        recipe_fields({"top_layers": options.top_layers(top_layers), "epochs": epochs}),
        Hardware(workers, device, precision, verbose, tuned_gpu, max_wait, deadline),
        overwrite,
    )

    def work() -> console.Document:
        from recam.experiments.reproduce import reproduce

        return reproduce(job)

    console.run(work, print_reproduction, as_json, verbose, resumes=True)
