"""The training job: read and split the rows, fine-tune on Ray Train, and publish a folder that describes itself."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
import ray.train
from ray.util.queue import Queue

from recam.engine import cluster
from recam.engine.capacity import place
from recam.engine.choices import named_system
from recam.engine.embed import embed
from recam.engine.failures import find_own, last_line, worker_errors
from recam.engine.locations import cache_folders, forbid_cloud_lookups, output_folder
from recam.engine.paths import shared_paths
from recam.engine.provenance import library_versions
from recam.engine.train_worker import Assignment, Outcome, train_system
from recam.engine.trainer import run_on_workers
from recam.errors import RecamError, UsageError
from recam.records import Question, Rejection
from recam.settings import Caches, Recipe, SystemSpec, TrainJob, differences, digest
from recam.store import files, s3, trained
from recam.store.lease import Claim, Lease, leased
from recam.store.shards import list_shards
from recam.store.slices import read_shard
from recam.systems import STAGES, stages_of
from recam.systems.splits import Splits, split, without_dev_rows

_RESTARTS = 3

log = logging.getLogger(__name__)


def train(job: TrainJob) -> dict[str, Any]:
    """Returns the content of system.json."""
    forbid_cloud_lookups()
    with s3.impatiently():
        output = output_folder(job.output)
        caches = cache_folders(output, job.summary_cache, job.embedding_cache or files.join(output, "embeddings"))
        stored = None if job.overwrite else trained.read_description(output)
        system = named_system(job.system, job.choices, SystemSpec(**stored["system"]).models if stored else [])
        _check_job(job, system, output)
        splits, rejections, also_in_dev = _read_rows(job, output, *caches.folders)
    system = system.model_copy(update={"trained_on": tuple(sorted({row.subtask for row in splits.train}))})

    settings = {
        "system": system.model_dump(mode="json"),
        "recipe": job.recipe.model_dump(mode="json"),
        "precision": job.hardware.precision.value,
        "data": digest([[_content(row) for row in rows] for rows in vars(splits).values()]),
    }
    with leased(output) as lease:
        if not job.overwrite and (finished := _already_trained(output, settings)):
            return finished
        # Ray Train resumes any run of the same name, so the name stands for all that shapes the weights.
        run = files.join(trained.checkpoints(output), digest(settings))
        with cluster.connected(job.hardware.verbose), worker_errors():
            outcome = _with_restarts(lambda: _fit(job, system, splits, output, caches, run, lease.claim), lease)
        rejections += outcome.rejections
        if rejections:
            log.warning("%d rows were not used. %s gives the reasons.", len(rejections), files.join(output, "rejected"))
        record = {
            **settings,
            "rows": {**outcome.rows, "also_in_dev": also_in_dev, "rejected": len(rejections)},
            "stages": outcome.stages,
            "hardware": outcome.hardware,
            "versions": library_versions(),
        }
        lease.require()
        return trained.publish(files.join(run, "draft"), output, record, rejections)


def _already_trained(output: str, settings: dict[str, Any]) -> dict[str, Any] | None:
    stored = trained.read_description(output)
    if stored:
        # Through the models, which fill in the settings that an earlier recam did not have.
        completed = {"system": SystemSpec(**stored["system"]), "recipe": Recipe(**stored["recipe"])}
        before = stored | {name: value.model_dump(mode="json") for name, value in completed.items()}
        if changes := differences({name: before[name] for name in settings}, settings):
            raise UsageError(
                f"{output} holds a system that was trained otherwise: {changes}.\n"
                "Choose another --output, or pass --overwrite to replace it."
            )
        log.info("%s is already trained on these rows with these settings.", output)
    return stored


def _with_restarts(fit: Callable[[], Outcome], lease: Lease) -> Outcome:
    """Not Ray's `max_failures`, which would repeat a mistake of the user's too."""
    restarts = 0
    while True:
        lease.require()
        try:
            return fit()
        except ray.train.TrainingFailedError as error:
            if own := find_own(error):
                raise own from None
            log.debug("%s", error)
            if restarts == _RESTARTS:
                raise RecamError(
                    f"Training failed {restarts + 1} times: {last_line(error)}\n"
                    "Run the command again to go on from the last checkpoint, with --verbose to see more."
                ) from error
            restarts += 1
            log.warning("A worker failed. Going on from the last checkpoint.")


def smallest_batch(job: TrainJob) -> int:
    return job.recipe.batch_size or min(stage.stage_class.batch_size for stage in stages_of(job.system))


def _check_job(job: TrainJob, system: SystemSpec, output: str) -> None:
    workers, batch = job.hardware.workers, smallest_batch(job)
    if workers and workers > batch:
        raise UsageError(
            f"{workers} workers cannot share a batch of {batch}, and the batch does not grow with them. "
            f"Pass --batch-size {workers} or more, or --workers {batch}."
        )
    if any(model.name == output for model in system.models):
        raise UsageError(f"{output} holds the model that training starts from. Choose another --output.")
    if not job.overwrite and files.stat(files.join(output, "config.json")) and not trained.is_ours(output):
        raise UsageError(f"{output} already holds a model. Choose another --output, or pass --overwrite.")


def _read_rows(job: TrainJob, *outputs: str) -> tuple[Splits, list[Rejection], int]:
    """The splits, the rows that cannot be used, and how many training rows were also in the dev data."""
    rejections: list[Rejection] = []

    def read(inputs: list[str]) -> list[Question]:
        rows = [row for shard in list_shards(inputs, *outputs) for row in read_shard(shard, job.subtask)]
        rejections.extend(row for row in rows if isinstance(row, Rejection))
        return [row for row in rows if isinstance(row, Question)]

    rows = read(job.train)
    rejections += [row.rejected("the row has no label to train on") for row in rows if row.label is None]
    labelled = [row for row in rows if row.label is not None]
    if not labelled:
        cause = (
            f"In row {rejections[0].row} of {rejections[0].source}, {rejections[0].reason}"
            if rejections
            else "It is empty"
        )
        raise UsageError(f"The training data has no usable row. {cause}.")
    dev = read(job.dev)
    if job.dev and not dev:
        raise UsageError("The dev data has no usable row. Check the files, or leave out --dev.")
    kept = without_dev_rows(labelled, dev)
    if not kept:
        raise UsageError("Every training row also occurs in --dev. Give separate data for the two.")
    if dropped := len(labelled) - len(kept):
        log.info("Dropped %d training rows whose question or passage also occurs in --dev.", dropped)
    return split(kept, dev, job.recipe), rejections, dropped


def _content(row: Question) -> tuple[object, ...]:
    return row.passage, row.text, row.options, row.label


def _fit(
    job: TrainJob, system: SystemSpec, splits: Splits, output: str, caches: Caches, run: str, claim: Claim
) -> Outcome:
    placement = place(job.hardware, smallest_batch(job))
    log.info("Training %s on %s.", system.name, placement)
    with (
        shared_paths([output, *caches.folders], [model.name for model in system.models if not model.on_hub]) as paths,
        _logged_progress() as progress,
    ):
        assignment = Assignment(
            system,
            job.recipe,
            job.hardware,
            placement,
            ray.put(splits),
            paths,
            files.join(run, "draft"),
            caches,
            claim,
            progress,
        )
        for spec in system.stages:
            if STAGES[spec.name].embeds:
                rows = [row for part in vars(splits).values() for row in part]
                log.info("%s: embedding %d rows, unless they are in the cache", spec.name, len(rows))
                embed(assignment, spec, rows)
        return run_on_workers(train_system, assignment, placement, run, job.hardware.verbose)


@contextmanager
def _logged_progress() -> Iterator[Queue]:
    """Workers' own output stays in Ray's logs, so their news comes through a queue."""
    queue = Queue(actor_options=cluster.beside_driver())

    def relay() -> None:
        for news in iter(queue.get, None):
            log.info("%s", news)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield queue
    finally:
        queue.put(None)
        thread.join()
        queue.shutdown()
