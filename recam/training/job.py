"""The training job reads and splits the rows, fine-tunes on Ray Train, and publishes a self-describing folder."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import ray.train

from recam.cluster.failures import find_own, last_line
from recam.cluster.job_context import open_job
from recam.cluster.paths import shared_paths
from recam.cluster.placement import Placement, place
from recam.core.digests import digest
from recam.core.errors import RecamError, TunedPathError, UsageError
from recam.core.formats import SystemSpec
from recam.core.text_keys import keys_of
from recam.core.wording import counted
from recam.inference.choose import named_system
from recam.outputs import trained
from recam.outputs.locations import output_folder
from recam.storage import files
from recam.storage.cache_files import merge_small_files
from recam.storage.lease import Lease, LeaseToken
from recam.systems import STAGES
from recam.training import checkpoints
from recam.training.config import FineTuneOptions, FinishedTraining, TrainingConfig, TrainingResult
from recam.training.embed import embed
from recam.training.extension import last_steps, obstacle_to_extending, training_to_extend
from recam.training.progress import logged_progress
from recam.training.publish import judged, provenance, publish
from recam.training.ray_train import Result, run_on_workers, train_system
from recam.training.row_file import RowFile
from recam.training.rows import TrainingRows, content_digest, read_training_rows
from recam.training.splits import Splits, split, without_seen_rows

_RESTARTS = 3

log = logging.getLogger(__name__)


def train(options: FineTuneOptions, read: TrainingRows | None = None) -> dict[str, Any]:
    """Fine-tune one system, publish it to the output folder, and return the content of its system.json.

    An unfinished run resumes, and a finished one is not repeated. A caller that has read the training rows already
    passes them as `read`.
    """
    with open_job(options.output, options) as context:
        output = context.output
        known_models = trained.starting_models(output, options.overwrite)
        system = named_system(options.system, options.choices, known_models, preset_reading=True)
        check_workers(options)
        trained.require_free(output, system.models)
        read = read or read_training_rows(options)
        if options.many_gaps_recipe and any(len(row.gaps) > 1 for row in read.labelled):
            options = replace(options, recipe=options.many_gaps_recipe)
        splits = split(read.labelled, read.dev, options.recipe)
        system = system.model_copy(update={"trained_on": tuple(sorted({row.subtask for row in splits.train}))})

        settings: dict[str, Any] = {
            "system": system.model_dump(mode="json"),
            "recipe": options.recipe.model_dump(mode="json"),
            "precision": options.precision,
            "data": content_digest(*vars(splits).values()),
        }
        seen_keys = trained.rows_seen(system.models)
        splits, seen_dev_rows = _leave_out_seen_rows(splits, seen_keys)
        _require_rows_to_judge(options, splits)
        lease = context.lock()
        stored = None if options.overwrite else trained.read_training(output)
        earlier = training_to_extend(output, stored, settings) if stored and options.extend else None
        if stored and not earlier:
            hint = "" if obstacle_to_extending(stored, settings) else " (--extend trains it on)"
            trained.read_if_same_settings(output, settings, hint)  # raises if the settings differ
            return judged(stored, options.min_accuracy, output)
        # A run resumes from the checkpoints under its name, so the name stands for all that shapes the weights.
        name = digest([settings, earlier.system.fingerprint] if earlier else settings)
        workspace = files.join(trained.checkpoints(output), name)
        with context.connected():
            attempt = partial(fit, train_system, options, system, splits, workspace, lease.token, earlier=earlier)
            outcome = _with_restarts(attempt, options, lease, workspace)
        if earlier and last_steps(outcome.stages) == last_steps(earlier.stages):
            files.delete_matching(workspace, ".*")
            raise UsageError(f"--extend leaves {output} no step to take. Raise both --epochs and --max-steps.")
        if reason := outcome.hardware.get("fallback"):
            log.warning("Training left the tuned path, since %s.", reason)
        rejections = read.rejections + outcome.rejections
        seconds = outcome.seconds
        if earlier:
            settings["extended"] = earlier.record
            seconds += earlier.seconds
        record = {
            **settings,
            **provenance(options, read, settings, seconds),
            "accuracy": outcome.accuracy,
            "rows": {
                **outcome.rows,
                "also_in_dev": read.also_in_dev,
                "seen": seen_dev_rows,
                "rejected": len(rejections),
            },
            "stages": outcome.stages,
            "hardware": outcome.hardware,
        }
        draft = files.join(workspace, "draft")
        trained_keys = keys_of(splits.train) | seen_keys
        for stage in system.stages:
            trained.write_row_keys(trained.stage_folder(draft, system, stage.name), trained_keys)
        context.supervisor.let_finish()
        description = publish(options, draft, output, record, rejections, lease.require)
    merge_small_files(options.caches)
    return description


def _leave_out_seen_rows(splits: Splits, seen_keys: set[str]) -> tuple[Splits, int]:
    """Take the rows that the starting model was already trained on out of the held-out and dev rows.

    It returns the new splits and the number of dev rows that were dropped, and warns if there are any.
    """
    unseen = without_seen_rows(splits, seen_keys)
    lost = len(splits.dev) - len(unseen.dev)
    if lost:
        log.warning("The starting model was trained on %s of --dev, which the figures leave out.", counted(lost, "row"))
    return unseen, lost


def _with_restarts(
    attempt: Callable[[Placement], TrainingResult], options: FineTuneOptions, lease: Lease, workspace: str
) -> TrainingResult:
    """Run the training `attempt` and return its result, restarting from the last checkpoint when a worker fails.

    It gives up once a few tries in a row have saved no checkpoint. If recam's own GPU code fails, the restart uses
    plain Transformers. Ray's `max_failures` would not do: it would repeat a mistake of the user's too, and end a long
    run on spot nodes.
    """
    restarts, fallback, placement = 0, None, place(options, options.smallest_batch)
    while True:
        lease.require()
        checkpoint = checkpoints.latest(workspace)
        with suppress(UsageError):  # a cluster that had room may get its lost node back, within --max-wait
            placement = place(options, options.smallest_batch)
        placement = replace(placement, fallback=fallback)
        is_tuned = options.tuned_gpu and not fallback
        log.info("Training %s on %s.", options.system, placement)
        try:
            return attempt(placement)
        except Exception as error:
            recam_error = find_own(error)
            if isinstance(recam_error, TunedPathError) and is_tuned:
                fallback = recam_error.reason
                continue
            if recam_error or not isinstance(error, ray.train.TrainingFailedError):
                raise
            log.debug("%s", error)
            if checkpoints.latest(workspace) != checkpoint:
                restarts = 0
            if restarts == _RESTARTS and is_tuned and placement.use_gpu:
                fallback = f"workers on the tuned path kept failing: {last_line(error).rstrip('.')}"
            elif restarts >= _RESTARTS:
                raise RecamError(
                    f"Training failed {restarts + 1} times: {last_line(error)}\n"
                    "Run the command again to go on from the last checkpoint, with --verbose to see more."
                ) from error
            restarts += 1
            log.warning("A worker failed. Going on from the last checkpoint.")


def _require_rows_to_judge(options: FineTuneOptions, splits: Splits) -> None:
    if options.recipe.patience and not splits.held_out:
        raise UsageError("--patience judges by held-out rows, and there are none. Give a --holdout above 0.")
    if options.min_accuracy is not None and not (splits.held_out or splits.dev):
        raise UsageError("--min-accuracy has no rows to judge by. Give --dev, or a --holdout above 0.")


def check_workers(options: FineTuneOptions) -> None:
    """Raise a `UsageError` if `--workers` exceeds the batch size, which would leave a worker without examples."""
    workers, batch = options.workers, options.smallest_batch
    if workers and workers > batch:
        raise UsageError(
            f"{workers} workers cannot share a batch of {batch}, and the batch does not grow with them. "
            f"Pass --batch-size {workers} or more, or --workers {batch}."
        )


def fit(
    loop: Callable[[TrainingConfig], Result],
    options: FineTuneOptions,
    system: SystemSpec,
    splits: Splits,
    workspace: str,
    token: LeaseToken,
    placement: Placement,
    earlier: FinishedTraining | None = None,
) -> Result:
    """Hand the training rows to Ray Train's workers, run the function `loop` on them once, and return its result.

    For stages that train on a frozen encoder's vectors, those are computed and cached first. `workspace` is the folder
    for the checkpoints.
    """
    caches, output = options.caches, output_folder(options.output)
    with shared_paths([output, *caches.folders], system.models) as paths, logged_progress(output) as progress:
        rows = ray.put(replace(splits, train=RowFile.write(files.join(workspace, "train.rows"), splits.train)))
        config = TrainingConfig(
            system,
            options.recipe,
            options.execution,
            placement,
            rows,
            paths,
            workspace,
            caches,
            token,
            progress,
            earlier,
        )
        for spec in system.stages:
            if STAGES[spec.name].embeds:
                questions = [row for part in vars(splits).values() for row in part]
                log.info("%s: embedding %d rows, unless they are in the cache", spec.name, len(questions))
                # The batch size does not limit how many workers can embed.
                all_workers = replace(place(options), fallback=placement.fallback)
                embed(replace(config, placement=all_workers), spec, questions)
        return run_on_workers(loop, config)
