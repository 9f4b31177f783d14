"""Define the commands that demonstrate or measure the jobs."""

from typing import Any

from recam.cli.command import command
from recam.core.options import OutputDir, WorkerOptions
from recam.experiments.options import BenchOptions, ReproduceOptions, ScaleOptions
from recam.report.demo import print_demo
from recam.report.reproduction import print_reproduction
from recam.report.speed import print_bench, print_scaling


@command(print_demo)
def demo(options: WorkerOptions, output: OutputDir = "runs/demo") -> dict[str, Any]:
    """Train a small model on a bundled sample, then show answers, a held night and a rollback.

    Example: recam demo --output runs/demo
    """
    from recam.experiments.demo import demo

    return demo(output, options.execution)


@command(print_reproduction, resumes=True, omit="context")
def reproduce(options: ReproduceOptions) -> dict[str, Any]:
    """Train and score the rows of both papers' tables, and print our figures beside theirs.

    Example: recam reproduce --data data --preset small --output runs/papers
    """
    from recam.experiments.reproduce import reproduce

    return reproduce(options)


@command(print_bench, omit="context prompt vectors max_tokens")
def bench(options: BenchOptions) -> dict[str, Any]:
    """Time scoring, summaries, the cascade, training and host work against their peers, on this machine.

    Example: recam bench --only scoring
    """
    from recam.experiments.bench.job import bench

    return bench(options)


@command(print_scaling, omit="vectors")
def scale(options: ScaleOptions) -> dict[str, Any]:
    """Run scoring or training with several numbers of workers, and plot how it scales.

    Example: recam scale s3://corpus/shards --workers 1,2,4,8 --hourly-price 4.5 --output s3://corpus/scaling
    """
    from recam.experiments.scale import scale

    return scale(options)
