"""The scaling experiment repeats the same job at several numbers of workers, and reuses nothing between runs."""

import logging
import math
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from recam.cluster.job_context import JobContext, open_job
from recam.cluster.placement import place
from recam.core.environment import library_versions
from recam.core.errors import RecamError, UsageError
from recam.core.formats import FORMAT_VERSION, RowFormat
from recam.experiments.bench.workload import made_up_rows
from recam.experiments.options import ScaleOptions
from recam.experiments.scale_figures import ScalingRun, figures_by_count
from recam.experiments.scale_scoring import ScoringRuns
from recam.experiments.timed_run import SimulatedPlacement
from recam.inputs.question_files import write_questions
from recam.inputs.shards import OutputFolder, list_shards
from recam.inputs.slices import usable_rows
from recam.report.scaling import plot
from recam.storage import files, s3, swap
from recam.storage.documents import document_bytes, read_document

_RESULT, _PLOT = "scale.json", "scale.png"
# The made-up rows for each worker at the highest count. Only scoring on a GPU, or a simulation of it, is fast.
_SLOW_WORKER_ROWS, _FAST_WORKER_ROWS = 256, 65_536
_SHORT_RUN_SECONDS = 10

log = logging.getLogger(__name__)


def scale(options: ScaleOptions) -> dict[str, Any]:
    """Time a job at each number of workers, and return the content of scale.json.

    That file is rewritten after every run.
    """
    with open_job(options.output) as context:
        swap.require_replaceable(context.output, _conflicts(context.output), options.overwrite)
        return _scale(options, context)


def _scale(options: ScaleOptions, context: JobContext) -> dict[str, Any]:
    output = context.output
    scratch = files.join(output, f"scratch-{uuid.uuid4().hex[:8]}")
    runs: list[ScalingRun] = []
    try:
        runner = _runner(options, scratch)
        with context.connected():
            # A worker has the same threads at every count, or fewer workers would only be wider ones.
            largest = replace(options.execution, workers=max(options.counts))
            placement = SimulatedPlacement(max(options.counts)) if options.simulate else place(largest)
            is_fast = bool(options.simulate or (placement.use_gpu and not options.train))
            shards = _corpus(options, output, scratch, _FAST_WORKER_ROWS if is_fast else _SLOW_WORKER_ROWS)
            # The counts go up and down, so that a drift in the machine's speed does not pass for scaling.
            there_and_back = cycle([*options.counts, *reversed(options.counts)])
            total = options.repeats * len(options.counts)
            for workers in islice(there_and_back, total):
                runs.append(
                    runner.run(replace(placement, workers=workers), shards[:workers] if options.grow else shards)
                )
                log.info("Run %d of %d: %s", len(runs), total, runs[-1])
                result = _describe(options, runner.describe(), runs)
                _publish(output, result, is_first=len(runs) == 1)
    finally:
        with suppress(RecamError), s3.short_retries():
            files.delete_matching(scratch, ".*")
    if (shortest := min(run.seconds for run in runs)) < _SHORT_RUN_SECONDS:
        log.warning("A run took only %.1f s, so fixed costs weigh heavily. Use more rows.", shortest)
    files.write(files.join(output, _PLOT), plot(result))
    return result


def _conflicts(output: str) -> swap.Conflicts:
    """Return what a new scaling experiment would overwrite in its folder: an earlier one, or a stray scale.png."""
    if read_document(files.join(output, _RESULT)):
        return swap.Conflicts(conflict="an experiment already")
    stray_plot = files.stat(files.join(output, _PLOT))
    return swap.Conflicts([stray_plot.uri] if stray_plot else [])


def _publish(output: str, result: dict[str, Any], is_first: bool) -> None:
    """Write a scaling experiment's results so far to scale.json in the output folder.

    The first run sets any earlier experiment aside, so that a rollback can bring it back.
    """
    replaced = [name for name in (_RESULT, _PLOT) if is_first and files.stat(files.join(output, name))]
    change = swap.Change(_RESULT, documents={_RESULT: document_bytes(result)}, replaced=replaced)
    swap.publish(output, change, _conflicts(output), overwrite=True, guard=lambda: None)


def _runner(options: ScaleOptions, scratch: str) -> Any:
    """Return the object that times a scaling experiment's runs, which are either scoring or training jobs."""
    if not options.train:
        return ScoringRuns(options, scratch)
    from recam.experiments.scale_training import TrainingRuns  # it imports torch

    return TrainingRuns(options, scratch)


def _corpus(options: ScaleOptions, output: str, scratch: str, made_up_per_worker: int) -> list[str]:
    """Return the URIs of the data files that a scaling experiment runs on, writing them first if need be.

    The inputs serve as they are if no option changes their rows. Otherwise their rows, or made-up ones, are written to
    new Parquet files, one for each worker at the highest count.
    """
    shards = list_shards(
        options.inputs, OutputFolder(output, r"scale\.json|scratch-[0-9a-f]{8}/.*"), form=options.row_format
    )
    max_workers = max(options.counts)
    if shards and not options.rows and not options.grow and options.row_format == RowFormat():
        return [shard.uri for shard in shards]

    usable = partial(usable_rows, shards, options.row_format)
    if options.rows:
        total = options.rows * max_workers if options.grow else options.rows
    elif shards:
        total = sum(1 for _ in usable()) // max_workers * max_workers
    else:
        total = made_up_per_worker * max_workers
    needed = max(total, max_workers)
    found = sum(1 for _ in islice(usable(), needed)) if shards else total
    if found < needed:
        raise UsageError(
            f"The experiment needs {needed:,} usable rows, and has {found:,}. A row that came twice would be reused. "
            "Change --rows or --workers, or leave out the input to use made-up rows."
        )
    rows = usable() if shards else made_up_rows()
    uris = [files.join(scratch, "corpus", f"{number:04}.parquet") for number in range(max_workers)]
    for number, uri in enumerate(uris):
        write_questions(uri, rows, math.ceil((total - number) / max_workers))
    return uris


def _describe(options: ScaleOptions, setup: dict[str, Any], runs: list[ScalingRun]) -> dict[str, Any]:
    """Return a scaling experiment's settings and its figures for the runs so far, as scale.json stores them."""
    return {
        "format_version": FORMAT_VERSION,
        "work": "training" if options.train else "scoring",
        "simulated": bool(options.simulate),
        "corpus": "growing" if options.grow else "fixed",
        "made_up_rows": not options.inputs,
        "complete": len(runs) == options.repeats * len(options.counts),
        "hourly_price": options.hourly_price,
        **setup,
        "versions": library_versions(),
        "counts": figures_by_count(runs, options.hourly_price),
        "runs": [vars(run) for run in runs],
    }
