"""Define the subcommands of `recam data`."""

from typing import Annotated, Any

from recam.cli.command import command
from recam.core.flags import Count, Flag, Positive
from recam.core.options import CheckOptions, GenerateOptions, Inputs, OutputDir, Overwrite, RowOptions
from recam.report.data import print_check, print_fetch, print_generation, print_sharding


@command(print_fetch)
def fetch(
    output: OutputDir = "data",
    source: Annotated[str | None, Flag("A mirror of the organisers' data folder.", "URL")] = None,
    overwrite: Annotated[bool, Flag("Replace files that differ from the official ones.")] = False,
) -> dict[str, Any]:
    """Download the organisers' files from GitHub, and check them.

    Example: recam data fetch --output data
    """
    from recam.preparation import corpus

    return corpus.fetch(output, source, overwrite)


@command(print_check)
def check(
    inputs: Inputs, reading: CheckOptions, show: Annotated[Count, Flag("How many bad rows to list.", "N")] = 20
) -> dict[str, Any]:
    """Read every row as a run would, without a model, and say what is wrong.

    Example: recam data check s3://corpus/shards
    """
    from recam.preparation import corpus

    return corpus.check(inputs, reading.row_format, show, reading.passages)


@command(print_sharding)
def shard(
    inputs: Inputs,
    output: OutputDir,
    reading: RowOptions,
    rows: Annotated[Positive, Flag("The most rows in a shard.", "N")] = 65_536,
    overwrite: Overwrite = False,
) -> dict[str, Any]:
    """Turn files of any size and format into Parquet shards of even size.

    Example: recam data shard export.csv.gz --output s3://corpus/shards/december
    """
    from recam.preparation import corpus

    return corpus.shard(inputs, reading.row_format, output, rows, overwrite)


@command(print_generation, resumes=True, omit="context summarizer prompt vectors max_tokens")
def generate(options: GenerateOptions) -> dict[str, Any]:
    """Make labelled questions from your own passages, with or without summaries.

    Example: recam data generate articles.csv --dev dev.jsonl --output s3://corpus/generated
    """
    from recam.preparation.generate import generate

    return generate(options)
