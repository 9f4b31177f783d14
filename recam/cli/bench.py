"""`recam bench`."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from recam.cli import console, options
from recam.core.errors import UsageError
from recam.core.settings import BenchJob, Device, Hardware, ModelChoices, Precision, Preset, Work
from recam.report.speed import print_bench


def bench(
    inputs: options.OptionalInputs = None,
    only: Annotated[list[Work] | None, Option(help="Time this work alone. May be repeated.")] = None,
    preset: options.Preset = Preset.PAPER,
    model: options.Model = None,
    summarizer: options.Summarizer = None,
    random_weights: Annotated[
        bool,
        Option("--random-weights", help="Build the models from their configs, as without INPUT. That needs no hub."),
    ] = False,
    random_summarizer: Annotated[
        bool, Option("--random-summarizer", help="The same for the summarizer alone.")
    ] = False,
    reread_below: options.RereadBelow = None,
    rows: Annotated[
        int | None, Option(min=1, metavar="N", help="In each round. By default it suits the device.")
    ] = None,
    rounds: Annotated[int, Option(min=1, metavar="N", help="The turns that each contender takes.")] = 2,
    ray: Annotated[bool, Option(help="Run the cascade through Ray, if that is installed.")] = True,
    compile_peers: Annotated[
        bool, Option(help="For scoring, try torch.compile and OpenVINO, which take a minute each to prepare.")
    ] = True,
    device: options.Device = Device.AUTO,
    precision: options.Precision = Precision.AUTO,
    tuned_gpu: Annotated[bool, Option(help="On a GPU, time the tuned path beside Transformers' layers.")] = True,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Time scoring, summaries, the cascade, training and host work against their peers, on this machine.

    Example: recam bench --only scoring
    """
    if reread_below and ((only and Work.SCORING not in only) or random_weights or not inputs):
        raise UsageError("--reread-below needs scoring among the works, real weights, and real rows as INPUT.")
    # Real models would treat made-up rows unlike real ones: few answers among the top five, and odd summaries.
    random_weights = random_weights or not inputs
    job = BenchJob(
        inputs or [],
        only or list(Work),
        ModelChoices(preset, model, summarizer=summarizer, reread_below=options.share("--reread-below", reread_below)),
        Hardware(device=device, precision=precision, verbose=verbose, tuned_gpu=tuned_gpu),
        random_model=random_weights,
        random_summarizer=random_weights or random_summarizer,
        rows=rows,
        rounds=rounds,
        through_ray=ray and find_spec("ray") is not None,
        compile_peers=compile_peers,
    )

    def work() -> console.Document:
        from recam.experiments.bench.job import bench

        return bench(job)

    console.run(work, print_bench, as_json, verbose)
