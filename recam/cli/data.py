"""`recam data`."""

from typing import Annotated

from typer import Option, Typer

from recam.cli import console, options
from recam.core.settings import Device, GenerateJob, Hardware, Precision, Preset
from recam.report.terminal import print_check, print_fetch, print_generation, print_sharding

data = Typer(
    help="Fetch the official files, check input files, turn them into even shards, or make questions.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@data.command()
def fetch(
    output: options.Output = "data",
    source: Annotated[str | None, Option(metavar="URL", help="A mirror of the organisers' data folder.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that differ from the official ones.")] = False,
    as_json: options.Json = False,
) -> None:
    """Download the organisers' files from GitHub, and check them.

    Example: recam data fetch --output data
    """

    def work() -> console.Document:
        from recam.preparation.corpus import fetch

        return fetch(output, source, overwrite)

    console.run(work, print_fetch, as_json, verbose=False)


@data.command()
def check(
    inputs: options.Inputs,
    show: Annotated[int, Option(min=0, metavar="N", help="How many bad rows to list.")] = 20,
    as_json: options.Json = False,
) -> None:
    """Read every row as a run would, without a model, and say what is wrong.

    Example: recam data check s3://corpus/shards
    """

    def work() -> console.Document:
        from recam.preparation.corpus import check

        return check(inputs, show)

    console.run(work, print_check, as_json, verbose=False)


@data.command()
def shard(
    inputs: options.Inputs,
    output: options.Output,
    rows: Annotated[int, Option(min=1, metavar="N", help="The most rows in a shard.")] = 65_536,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the shards that the output holds.")] = False,
    as_json: options.Json = False,
) -> None:
    """Turn files of any size and format into Parquet shards of even size.

    Example: recam data shard export.csv.gz --output s3://corpus/shards/december
    """

    def work() -> console.Document:
        from recam.preparation.corpus import shard

        return shard(inputs, output, rows, overwrite)

    console.run(work, print_sharding, as_json, verbose=False)


@data.command()
def generate(
    inputs: options.Inputs,
    output: options.Output,
    dev: Annotated[
        list[str] | None, Option(metavar="INPUT", help="Evaluation rows, whose passages are left out. May be repeated.")
    ] = None,
    per_passage: Annotated[int, Option(min=1, metavar="N", help="The most questions from one passage.")] = 1,
    preset: options.Preset = Preset.PAPER,
    model: options.Model = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Fixes the gaps and the order of the options.")] = 0,
    workers: options.Workers = None,
    device: options.Device = Device.AUTO,
    precision: options.Precision = Precision.AUTO,
    max_wait: options.MaxWait = options.MAX_WAIT,
    deadline: options.Deadline = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Make labelled questions from your own passages, with or without summaries.

    Example: recam data generate articles.csv --dev dev.jsonl --output s3://corpus/generated
    """
    hardware = Hardware(workers, device, precision, verbose, max_wait=max_wait, deadline=deadline)
    job = GenerateJob(inputs, output, dev or [], preset, model, per_passage, seed, hardware, overwrite)

    def work() -> console.Document:
        from recam.preparation.generate import generate

        return generate(job)

    console.run(work, print_generation, as_json, verbose, resumes=True)
