"""The scoring job: list shards, score what is missing, judge the new rows, and publish those that pass.

`recam summarize` is the same job, with a system that only summarizes.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from recam.cluster.job_context import JobContext, open_job
from recam.core.errors import DeadlineError, ForeignFolder, NoInput, RecamError, ShardError, UsageError, first_line
from recam.core.formats import ScoreSettings
from recam.core.imports import importing
from recam.core.options import ScoreOptions, ShardJobOptions
from recam.inputs.survey import with_doubted_siblings
from recam.outputs.fast_plan import describe_plan
from recam.outputs.history import RunRecord
from recam.outputs.locations import output_folder
from recam.outputs.results import SAMPLE, ResultsFolder, clear_sample, foreign_files
from recam.outputs.rollback import roll_back
from recam.outputs.runs import FinishedRun
from recam.outputs.verdict import judge
from recam.report.page import write_report
from recam.scoring.estimate import estimate
from recam.scoring.publish import conclude, describe_run, publish, warn
from recam.scoring.run_progress import RunProgress
from recam.scoring.setup import Corpus, choose, find_corpus
from recam.scoring.slice_tasks import Overrides, SharedConfig
from recam.storage import files, s3, swap
from recam.storage.cache_files import merge_small_files

log = logging.getLogger(__name__)


def run(options: ShardJobOptions) -> dict[str, Any]:
    if not options.inputs:
        raise UsageError("There is no input. Give a file, folder or glob.")
    return plan(options) if options.dry_run else score(options)


def score(options: ShardJobOptions, overrides: Overrides | None = None) -> dict[str, Any]:
    """Returns the content of metrics.json, and for a nightly run its record too, as `night`."""
    record = None
    try:
        with open_job(files.join(options.output, SAMPLE) if options.limit else options.output, options) as context:
            swap.require_replaceable(context.output, swap.Conflicts(foreign_files(context.output)), options.overwrite)
            record = RunRecord(context.output, inputs=list(map(files.normalize, options.inputs)))
            return _score(options, context, record, overrides)
    except BaseException as error:
        _mark_night_without_input(options, error)
        is_recorded = isinstance(error, DeadlineError) or (options.nightly and not isinstance(error, ForeignFolder))
        if record and (is_recorded or record.is_written) and getattr(error, "result", None) is None:
            with suppress(RecamError), s3.short_retries():
                record.end(error)
        raise


def score_as_step(options: ScoreOptions, overrides: Overrides | None = None) -> dict[str, Any]:
    """For another job, whose command could not show a failed run's metrics as its own result."""
    try:
        return score(options, overrides)
    except RecamError as error:
        error.result = None
        raise


def plan(options: ShardJobOptions) -> dict[str, Any]:
    """What `score` would do. It scores nothing, and changes nothing that a run has not committed to."""
    with open_job(options.output, options) as context:
        output = context.output
        swap.require_replaceable(output, swap.Conflicts(foreign_files(output)), options.overwrite)
        corpus = find_corpus(options, output)
        results = _open(options, output, choose(options, output)[0], corpus)
        expected = estimate(results, corpus.columns, options.workers, options.hourly_price)
    to_read, moved = [work.shard for work in results.work()], results.moved()
    vanished = sorted({scored.source for scored in results.vanished()} - moved.keys())
    removed = options.prune or results.overwrites
    return {
        "shards": {state: [shard.uri for shard in found] for state, found in results.shards_by_state().items()},
        "to_read": {"shards": len(to_read), "bytes": sum(shard.size for shard in to_read)},
        "estimate": expected,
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
        RunRecord(output).write("rolled_back", error=None, exit_code=0)
        _report(lambda: FinishedRun.open(output))
    return result


def _score(
    options: ShardJobOptions, context: JobContext, record: RunRecord, overrides: Overrides | None
) -> dict[str, Any]:
    output, of_full_run = context.output, output_folder(options.output)
    corpus = find_corpus(options, of_full_run)
    if options.nightly:
        record.write("unfinished")  # which is all that a killed run can leave
    lease = context.lock()
    progress = RunProgress(lease, record.id)
    settings, trained_rows = (overrides.settings, dict) if overrides else choose(options, of_full_run)
    record.content["system"] = {subtask: system.describe() for subtask, system in settings.systems.items()}
    if options.limit:
        clear_sample(output)
    results = _open(options, output, settings, corpus)
    results.versions.save()
    hardware: list[dict[str, Any]] = []
    unreadable: list[ShardError] = []
    if results.work():
        record.write("unfinished")
        with importing():
            from recam.scoring.pool import score_shards  # Ray takes seconds to import

        shared = SharedConfig(settings, trained_rows(), options.retry_rejected, lease.token, corpus.columns, record.id)
        hardware, unreadable = score_shards(options, results, shared, corpus.caches, progress, overrides)
        judged = {*results.published, *results.held}
        waiting = (shard for shard, origin in results.origins.items() if origin not in judged)
        unreadable = with_doubted_siblings(unreadable, waiting, corpus.columns)
    context.supervisor.let_finish()
    progress.show("publishing")
    verdict = judge(results, options.gates, options.prune, options.accept, unreadable)
    run = publish(results, verdict, hardware, progress.seconds, options.overwrite, lease.require)
    metrics = run.metrics | ({} if verdict.layout else {"held": [hold.describe() for hold in verdict.holds]})
    warn(options, results, verdict, run)
    error = conclude(results, verdict, run.metrics["rows"])
    _mark_night_without_input(options, error)
    work: dict[str, Any] = {"work": progress.work(max(kind["workers"] for kind in hardware))} if hardware else {}
    if hardware and settings.agreement:
        work |= {"format_version": settings.format_version, **describe_plan(output, results.fingerprint)}
    record.end(error, **describe_run(results, verdict, metrics), **work)
    _report(lambda: run if verdict.layout else replace(FinishedRun.open(output), metrics=metrics))
    if hardware:
        merge_small_files(corpus.caches)
    result = {**metrics, "night": record.content} if options.nightly else metrics
    if error:
        raise error.with_result(result)
    return result


def _mark_night_without_input(options: ShardJobOptions, error: BaseException | None) -> None:
    if options.nightly and isinstance(error, NoInput):
        error.exit_code = 4


def _open(options: ShardJobOptions, output: str, settings: ScoreSettings, corpus: Corpus) -> ResultsFolder:
    results = ResultsFolder(output, settings, corpus.listing, corpus.columns.format, options.retry_rejected)
    swap.require_replaceable(output, results.conflicts, options.overwrite and not options.limit)
    results.require_complete_listing(options.prune)
    return results


def _report(run: Callable[[], FinishedRun]) -> None:
    try:
        write_report(run())
    except Exception as error:  # whatever it is, it must not cost a night's results
        log.debug("", exc_info=True)
        log.warning("The report was not written: %s. `recam report` tries again.", first_line(error))
