"""The scoring job: list shards, cut the unfinished ones into slices, score those on Ray Data, and publish."""

import logging
import pickle
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
import ray.data

from recam.engine import cluster
from recam.engine.capacity import Placement, place
from recam.engine.choices import choose_systems
from recam.engine.failures import worker_errors
from recam.engine.paths import output_folder, require_visible, shared_paths
from recam.engine.provenance import library_versions
from recam.engine.score_actor import SLICES_AT_ONCE, Order, Receipt, ScoreActor
from recam.errors import RecamError, UsageError
from recam.settings import Hardware, ScoreJob, ScoreSettings, differences
from recam.store import files
from recam.store.files import File
from recam.store.results import Results, stored_settings
from recam.store.shards import list_shards
from recam.store.slices import Slice, cut

_PROGRESS_SECONDS = 10
_RETRIES = 5  # of a slice whose worker died; Ray's default would repeat a crash for ever

log = logging.getLogger(__name__)


def score(job: ScoreJob) -> dict[str, Any]:
    """Returns the content of metrics.json."""
    cluster.forbid_cloud_lookups()
    output = output_folder(job.output)
    shards = list_shards(job.inputs, output)
    settings = _settings(job, output)
    results = Results(output, settings, shards, {"versions": library_versions()})
    hardware = []
    if unfinished := results.unfinished_shards():
        with cluster.connected(job.hardware.verbose), worker_errors():
            hardware = _score_shards(unfinished, settings, job.hardware, output, results)
    metrics = results.publish(hardware)

    rows, rejected = metrics["rows"], files.join(output, "rejected")
    if first := results.first_rejection() if rows["rejected"] else None:
        log.warning(
            "%d of %d rows were rejected, and are listed in %s. One is row %d of %s: %s.",
            *(rows["rejected"], rows["read"], rejected, first.row, first.source, first.reason),
        )
    if not rows["scored"]:
        raise UsageError("No row could be scored." if rows["read"] else "The input holds no rows.")
    return metrics


def _settings(job: ScoreJob, output: str) -> ScoreSettings:
    stored = stored_settings(output)
    # A rerun keeps its hub revisions, so that a model's new commit cannot stop a nightly job.
    known = stored.models if stored and not job.overwrite else []
    settings = ScoreSettings(
        systems=choose_systems(job.systems, job.choices, known),
        subtask=job.subtask,
        precision=job.hardware.precision,
    )
    if stored and stored.fingerprint != settings.fingerprint and not job.overwrite:
        raise UsageError(
            f"{output} holds results with other settings: {differences(stored.model_dump(), settings.model_dump())}.\n"
            "Choose another --output, or pass --overwrite to replace them."
        )
    return settings


def _score_shards(
    shards: list[File], settings: ScoreSettings, hardware: Hardware, output: str, results: Results
) -> list[dict[str, Any]]:
    """Returns the kinds of hardware that did the work."""
    placement = place(hardware)  # an impossible request fails here, before any shard is read
    inputs = [shard.uri for shard in shards] + [model.name for model in settings.models if not model.on_hub]
    with shared_paths(output, inputs) as paths:
        log.info("Shards to cut into slices: %d.", len(shards))
        cuts = ray.get([_cut.remote(shard) for shard in shards])
        orders = [Order(part, results.destination(part)) for parts in cuts for part in parts if not results.has(part)]
        # The largest first, so that no worker ends the job alone on a long one.
        orders.sort(key=lambda order: order.part.start - order.part.stop)
        if placement.workers > len(orders):
            placement = place(replace(hardware, workers=len(orders)))
        total, done = sum(order.part.rows for order in orders), 0
        log.info("Scoring %d rows on %s.", total, placement)

        results.begin()
        kinds: list[dict[str, Any]] = []
        started = logged = time.monotonic()
        for receipt in _run(orders, settings, hardware, placement, paths):
            done += receipt.rows
            if receipt.hardware not in kinds:
                kinds.append(receipt.hardware)
            if (now := time.monotonic()) - logged >= _PROGRESS_SECONDS:
                log.info("%d of %d rows, %.1f a second", done, total, done / (now - started))
                logged = now
    return [{**kind, "workers": placement.workers} for kind in kinds]


@ray.remote
def _cut(shard: File) -> list[Slice]:
    require_visible([shard.uri])
    return cut(shard)


def _run(
    orders: list[Order], settings: ScoreSettings, hardware: Hardware, placement: Placement, paths: list[str]
) -> Iterator[Receipt]:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = hardware.verbose
    logging.getLogger("ray.data").setLevel(logging.INFO if hardware.verbose else logging.ERROR)
    context.execution_no_progress_timeout_s = -1  # a slice on a CPU, or the wait for a GPU node, can take hours
    # Of a fixed size: work starts with the first actor, and those that wait make the autoscaler add nodes.
    pool = ray.data.ActorPoolStrategy(
        size=placement.workers,
        max_concurrent_calls_per_actor=SLICES_AT_ONCE,
        max_tasks_in_flight_per_actor=SLICES_AT_ONCE,
        enable_true_multi_threading=True,
    )
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_task_retries has no other way in yet
    dataset = ray.data.from_items([{"order": pickle.dumps(order)} for order in orders], override_num_blocks=len(orders))
    outcomes = dataset.map_batches(
        ScoreActor,
        fn_constructor_args=(settings, hardware, placement, paths),
        batch_size=1,
        compute=pool,
        num_cpus=placement.threads,
        num_gpus=int(placement.use_gpu),
        max_task_retries=_RETRIES,
    )
    # Without prefetching, which would hold each outcome back until the next.
    for batch in outcomes.iter_batches(batch_size=None, prefetch_batches=0):
        for outcome in map(pickle.loads, batch["outcome"]):
            if isinstance(outcome, RecamError):
                raise outcome
            yield outcome
