"""The scoring job: list shards, score what is missing, judge the new rows, and publish those that pass."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from recam.cluster.job_context import JobContext, open_job
from recam.core.environment import library_versions
from recam.core.errors import DeadlineError, ForeignFolder, RecamError, ShardError, UsageError, first_line
from recam.core.formats import ScoreSettings
from recam.core.options import ScoreOptions
from recam.inference.choose import choose_settings, trained_rows_by_subtask, without_vector_digests
from recam.inputs.shards import Listing, list_inputs
from recam.outputs.history import RunRecord
from recam.outputs.locations import cache_folders, written_folders
from recam.outputs.results import OWN_FILES, ResultsFolder, foreign_files, stored_settings
from recam.outputs.rollback import roll_back
from recam.outputs.runs import FinishedRun
from recam.outputs.verdict import judge
from recam.report.page import write_report
from recam.scoring.publish import conclude, publish, warn
from recam.scoring.slice_tasks import Overrides, SharedConfig
from recam.storage import s3, swap
from recam.storage.cache_files import Caches, merge_small_files

log = logging.getLogger(__name__)


def run(job: ScoreOptions) -> dict[str, Any]:
    if not job.inputs:
        raise UsageError("There is no input. Give a file, folder or glob.")
    return plan(job) if job.dry_run else score(job)


def score(job: ScoreOptions, overrides: Overrides | None = None) -> dict[str, Any]:
    """Returns the content of metrics.json, and for a nightly run its record too, as `night`."""
    record = None
    try:
        with open_job(job.output, job) as context:
            swap.require_replaceable(context.output, swap.Conflicts(foreign_files(context.output)), job.overwrite)
            record = RunRecord(context.output)
            return _score(job, context, record, overrides)
    except BaseException as error:
        is_recorded = isinstance(error, DeadlineError) or (job.nightly and not isinstance(error, ForeignFolder))
        if record and is_recorded and getattr(error, "result", None) is None:
            with suppress(RecamError), s3.short_retries():
                record.write("failed", error=first_line(error) if isinstance(error, Exception) else "interrupted")
        raise


def score_as_step(job: ScoreOptions, overrides: Overrides | None = None) -> dict[str, Any]:
    """For another job, whose command could not show a failed run's metrics as its own result."""
    try:
        return score(job, overrides)
    except RecamError as error:
        error.result = None
        raise


def plan(job: ScoreOptions) -> dict[str, Any]:
    """What `score` would do. It scores nothing, and changes nothing that a run has not committed to."""
    with open_job(job.output, job) as context:
        output = context.output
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
    with open_job(location) as context:
        context.end_checks()
        result = roll_back(output := context.output)
    if "metrics" in result:
        RunRecord(output).write("rolled_back", error=None)
        _report(lambda: FinishedRun.open(output))
    return result


def _score(job: ScoreOptions, context: JobContext, record: RunRecord, overrides: Overrides | None) -> dict[str, Any]:
    output = context.output
    listing, caches = _inputs_and_caches(job, output)
    if job.nightly:
        record.write("unfinished")  # which is all that a killed run can leave
    lease = context.lock()
    settings, trained_rows = (overrides.settings, dict) if overrides else _settings(job, output)
    results = _open(job, output, settings, listing)
    results.versions.save()
    hardware: list[dict[str, Any]] = []
    unreadable: list[ShardError] = []
    if results.work(job.retry_rejected):
        from recam.scoring.pool import score_shards  # Ray takes seconds to import

        shared = SharedConfig(settings, trained_rows(), job.retry_rejected, lease.token)
        hardware, unreadable = score_shards(job, results, shared, caches, overrides)
    context.supervisor.let_finish()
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


def _open(job: ScoreOptions, output: str, settings: ScoreSettings, listing: Listing) -> ResultsFolder:
    results = ResultsFolder(output, settings, listing, {"versions": library_versions()})
    swap.require_replaceable(output, results.conflicts, job.overwrite)
    results.require_complete_listing(job.prune)
    return results


def _report(run: Callable[[], FinishedRun]) -> None:
    try:
        write_report(run())
    except Exception as error:  # whatever it is, it must not cost a night's results
        log.debug("", exc_info=True)
        log.warning("The report was not written: %s. `recam report` tries again.", first_line(error))


def _inputs_and_caches(job: ScoreOptions, output: str) -> tuple[Listing, Caches]:
    caches = cache_folders(output, job.summary_cache, job.embedding_cache)
    return list_inputs(job.inputs, *written_folders(output, OWN_FILES, caches)), caches


def _settings(job: ScoreOptions, output: str) -> tuple[ScoreSettings, Callable[[], dict[str, set[str]]]]:
    """With a function for the keys of the rows that each system was trained on, which only new work needs."""
    stored = stored_settings(output)
    # A rerun keeps its hub revisions, so that a model's new commit cannot stop a nightly job.
    known = [model for model in stored.models if not (job.overwrite and model.on_hub)] if stored else []
    settings = choose_settings(job, known)
    if stored and not job.overwrite and without_vector_digests(settings).fingerprint == stored.fingerprint:
        settings = without_vector_digests(settings)
    return settings, partial(trained_rows_by_subtask, job.system, settings.systems)
