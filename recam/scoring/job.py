"""The scoring job: list shards, score what is missing, judge the new rows, and publish those that pass."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from recam.cluster.supervision import Supervisor, supervised
from recam.core.errors import DeadlineError, ForeignFolder, RecamError, ShardError, first_line
from recam.core.provenance import library_versions
from recam.core.settings import Caches, ScoreJob, ScoreSettings
from recam.inference.choose import choose_systems, trained_rows_by_subtask, without_vector_digests
from recam.inputs.shards import Listing, list_inputs
from recam.outputs.history import RunRecord
from recam.outputs.locations import cache_folders, forbid_cloud_lookups, output_folder, written_folders
from recam.outputs.results import OWN_FILES, ResultsFolder, foreign_files, stored_settings
from recam.outputs.rollback import roll_back
from recam.outputs.runs import FinishedRun
from recam.outputs.verdict import judge
from recam.report.page import write_report
from recam.scoring.publish import conclude, publish, warn
from recam.scoring.slice_tasks import SharedConfig
from recam.storage import s3, swap
from recam.storage.cache_files import merge_small_files
from recam.storage.lease import leased

if TYPE_CHECKING:
    from recam.experiments.timed_run import TimedRun

log = logging.getLogger(__name__)


def score(job: ScoreJob, timed: "TimedRun | None" = None) -> dict[str, Any]:
    """Returns the content of metrics.json, and for a nightly run its record too, as `night`."""
    forbid_cloud_lookups()
    with s3.short_retries():
        output = output_folder(job.output)
        swap.settle(output)
        swap.require_replaceable(output, swap.Conflicts(foreign_files(output)), job.overwrite)
        record = RunRecord(output)
    try:
        with supervised(job.hardware) as supervisor:
            with s3.short_retries():
                listing, caches = _inputs_and_caches(job, output)
                if job.nightly:
                    record.write("unfinished")  # which is all that a killed run can leave
            return _score(job, output, listing, caches, record, timed, supervisor)
    except BaseException as error:
        is_recorded = isinstance(error, DeadlineError) or (job.nightly and not isinstance(error, ForeignFolder))
        if is_recorded and getattr(error, "result", None) is None:
            with suppress(RecamError), s3.short_retries():
                record.write("failed", error=first_line(error) if isinstance(error, Exception) else "interrupted")
        raise


def score_as_step(job: ScoreJob, timed: "TimedRun | None" = None) -> dict[str, Any]:
    """For another job, whose command could not show a failed run's metrics as its own result."""
    try:
        return score(job, timed)
    except RecamError as error:
        error.result = None
        raise


def plan(job: ScoreJob) -> dict[str, Any]:
    """What `score` would do. It scores nothing, and changes nothing that a run has not committed to."""
    forbid_cloud_lookups()
    with s3.short_retries():
        output = output_folder(job.output)
        swap.settle(output)
        swap.require_replaceable(output, swap.Conflicts(foreign_files(output)), job.overwrite)
        results = _open(job, output, _settings(job, output)[0], _inputs_and_caches(job, output)[0])
    to_read, moved = [work.shard for work in results.work(job.retry_rejected)], results.moved()
    vanished = sorted({scored.source for scored in results.vanished()} - moved.keys())
    removed = job.prune or results.overwrites
    return {
        "shards": {state: [shard.uri for shard in found] for state, found in results.shards_by_state().items()},
        "to_read": {"shards": len(to_read), "bytes": sum(shard.size for shard in to_read)},
        "overwrites": results.overwrites,
        "vanished": {"kept": [] if removed else vanished, "removed": vanished if removed else []},
        "moved": moved,
        "held": [hold.describe() for hold in results.inventory.holds],
    }


def rollback(location: str) -> dict[str, Any]:
    forbid_cloud_lookups()
    with s3.short_retries():
        output = output_folder(location)
        swap.read_previous(output)  # a server that is away shows now
    result = roll_back(output)
    if "metrics" in result:
        RunRecord(output).write("rolled_back", error=None)
        _report(lambda: FinishedRun.open(output))
    return result


def _score(
    job: ScoreJob,
    output: str,
    listing: Listing,
    caches: Caches,
    record: RunRecord,
    timed: "TimedRun | None",
    supervisor: Supervisor,
) -> dict[str, Any]:
    with leased(output) as lease:
        swap.finish(output, lease.require)
        settings, trained_rows = (timed.settings, dict) if timed and timed.settings else _settings(job, output)
        results = _open(job, output, settings, listing)
        results.versions.save()
        hardware: list[dict[str, Any]] = []
        unreadable: list[ShardError] = []
        if results.work(job.retry_rejected):
            from recam.scoring.pool import score_shards  # Ray takes seconds to import

            shared = SharedConfig(settings, trained_rows(), job.retry_rejected, lease.token)
            hardware, unreadable = score_shards(job, results, shared, caches, timed)
        supervisor.let_finish()
        verdict = judge(results, job.gates, job.prune, job.accept, unreadable)
        run = publish(results, verdict, hardware, job.overwrite, lease.require)
        metrics = run.metrics | ({} if verdict.layout else {"held": [hold.describe() for hold in verdict.holds]})
        warn(job, results, verdict, run)
        error = conclude(results, verdict, metrics, record)
        _report(lambda: run if verdict.layout else replace(FinishedRun.open(output), metrics=metrics))
    if hardware:
        merge_small_files(caches)
    result = {**metrics, "night": record.content} if job.nightly else metrics
    if error:
        error.result = result
        raise error
    return result


def _open(job: ScoreJob, output: str, settings: ScoreSettings, listing: Listing) -> ResultsFolder:
    results = ResultsFolder(output, settings, listing, {"versions": library_versions()})
    swap.require_replaceable(output, results.contents, job.overwrite)
    results.require_complete_listing(job.prune)
    return results


def _report(run: Callable[[], FinishedRun]) -> None:
    try:
        write_report(run())
    except Exception as error:  # whatever it is, it must not cost a night's results
        log.debug("", exc_info=True)
        log.warning("The report was not written: %s. `recam report` tries again.", first_line(error))


def _inputs_and_caches(job: ScoreJob, output: str) -> tuple[Listing, Caches]:
    caches = cache_folders(output, job.summary_cache, job.embedding_cache)
    return list_inputs(job.inputs, *written_folders(output, OWN_FILES, caches)), caches


def _settings(job: ScoreJob, output: str) -> tuple[ScoreSettings, Callable[[], dict[str, set[str]]]]:
    """With a function for the keys of the rows that each system was trained on, which only new work needs."""
    stored = stored_settings(output)
    # A rerun keeps its hub revisions, so that a model's new commit cannot stop a nightly job.
    known = [model for model in stored.models if not (job.overwrite and model.on_hub)] if stored else []
    settings = ScoreSettings(
        systems=choose_systems(job.systems, job.choices, known),
        subtask=job.subtask,
        precision=job.hardware.precision,
        min_confidence=job.min_confidence or None,
    )
    if stored and not job.overwrite and without_vector_digests(settings).fingerprint == stored.fingerprint:
        settings = without_vector_digests(settings)
    return settings, partial(trained_rows_by_subtask, job.systems, settings.systems)
