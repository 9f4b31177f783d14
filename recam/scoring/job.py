"""The scoring job: list shards, score what is missing, judge the new rows, and publish those that pass.

`recam summarize` is the same job, with a system that only summarizes.
"""

from contextlib import suppress
from functools import partial
from typing import Any

from recam.cluster.job_context import JobContext, open_job
from recam.core.digests import digest
from recam.core.errors import DeadlineError, ForeignFolder, NoInput, RecamError, ShardError, UsageError
from recam.core.formats import RESULTS_FORMAT_VERSION, ScoreSettings
from recam.core.imports import importing
from recam.core.options import ScoreOptions, ShardJobOptions
from recam.inputs.shards import normalize_input
from recam.inputs.survey import with_doubted_siblings
from recam.outputs.copies import Copies
from recam.outputs.fast_plan import FAST_PLANS, describe_plan
from recam.outputs.folder import SAMPLE, SLICE_FILES, conflicts, foreign_files, overview, read_log, take_over
from recam.outputs.history import RunRecord
from recam.outputs.locations import output_folder
from recam.outputs.log import Log
from recam.outputs.publication import Publication
from recam.outputs.results import ResultsFolder, describe_run
from recam.outputs.runs import FinishedRun
from recam.outputs.state import Overview, State, describe_hold, describe_results
from recam.outputs.verdict import Rules
from recam.scoring.estimate import estimate, lost_rows
from recam.scoring.maintenance import report_quietly
from recam.scoring.notices import conclude, facts_of_run, warn
from recam.scoring.run_progress import RunProgress
from recam.scoring.setup import choose, find_corpus
from recam.scoring.slice_tasks import Overrides, SharedConfig
from recam.scoring.workers import Workers
from recam.storage import files, s3, swap
from recam.storage.cache_files import merge_small_files


def run(options: ShardJobOptions) -> dict[str, Any]:
    if not options.inputs:
        raise UsageError("There is no input. Give a file, folder or glob.")
    return plan(options) if options.dry_run else score(options)


def score(options: ShardJobOptions, overrides: Overrides | None = None, is_step: bool = False) -> dict[str, Any]:
    """Returns the content of metrics.json, and for a nightly run its record too, as `night`."""
    record = None
    try:
        with open_job(files.join(options.output, SAMPLE) if options.limit else options.output, options) as context:
            stored = _checked_overview(context.output)
            record = RunRecord(context.output, inputs=list(map(normalize_input, options.inputs)))
            return _score(options, context, stored, record, overrides, is_step)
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
        return score(options, overrides, is_step=True)
    except RecamError as error:
        error.result = None
        raise


def plan(options: ShardJobOptions) -> dict[str, Any]:
    """Return what `score` would do. It scores nothing, and changes nothing that a run has not committed to."""
    with open_job(options.output, options) as context:
        output, stored = context.output, _checked_overview(context.output)
        corpus, (settings, _) = find_corpus(options, output, stored), choose(options, stored)
        _require_same_settings(options, output, settings, stored)
        description = describe_run(settings, corpus.columns.format)
        results = ResultsFolder(
            output, read_log(output, description), description, corpus.listing, options.retry_rejected
        )
        results.require_complete_listing(options.prune)
        expected = estimate(results, corpus.columns, options.workers, options.hourly_price)
        lost = lost_rows(results, corpus.columns)
    to_read, moved = [work.shard for work in results.work()], results.moved()
    vanished = [uri for uri in results.vanished() if uri not in moved]
    removed = [uri for uri in vanished if options.prune or corpus.listing.is_removed(uri)]
    return {
        "format_version": RESULTS_FORMAT_VERSION,
        "shards": {state: [shard.uri for shard in found] for state, found in results.shards_by_state().items()},
        "to_read": {"shards": len(to_read), "bytes": sum(shard.size for shard in to_read)},
        "estimate": expected,
        "overwrites": results.overwrites,
        "vanished": {"kept": sorted(set(vanished).difference(removed)), "removed": removed},
        "moved": moved,
        "lost": lost,
        "held": stored.held,
    }


def _score(
    options: ShardJobOptions,
    context: JobContext,
    stored: Overview,
    record: RunRecord,
    overrides: Overrides | None,
    is_step: bool,
) -> dict[str, Any]:
    # Find the inputs and the system. A sample reads with the flags and revisions of the full run.
    output, of_full_run = context.output, output_folder(options.output)
    stored = overview(of_full_run) if options.limit else stored
    corpus = find_corpus(options, of_full_run, stored)
    if tables := {table.snapshot.folder: table.snapshot.describe() for table in corpus.listing.tables}:
        record.content["tables"] = list(tables.values())
    if options.nightly:
        record.write("unfinished")  # which is all that a killed run can leave
    settings, trained_rows = (overrides.settings, dict) if overrides else choose(options, stored)
    record.content["system"] = {subtask: system.describe() for subtask, system in settings.systems.items()}

    # Take the folder.
    lease = context.lock()
    progress, description = RunProgress(lease, record.id), describe_run(settings, corpus.columns.format)
    log, copies = take_over(
        output, lease.renew, description, partial(_require_same_settings, options, output, settings)
    )
    if options.limit:
        _forget_sample(log, copies, description)
    results = ResultsFolder(output, log, description, corpus.listing, options.retry_rejected, copies.damaged)
    if not (results.shards or results.removed):
        raise NoInput(f"There is no input at {options.inputs[0]}: the table has no rows there.")
    results.require_complete_listing(options.prune)
    results.versions.save()

    # Score what is missing, and judge it.
    hardware: list[dict[str, Any]] = []
    unreadable: list[ShardError] = []
    with Workers(options.execution, lease.token.uri) as workers:
        if results.work():
            record.write("unfinished")
            with importing():
                from recam.scoring.pool import score_shards  # Ray takes seconds to import

            shared = SharedConfig(
                settings, trained_rows(), options.retry_rejected, lease.token, corpus.columns, record.id
            )
            hardware, unreadable = score_shards(options, results, shared, corpus.caches, progress, overrides, workers)
            unreadable = with_doubted_siblings(unreadable, results.outdated, corpus.columns)
        progress.show("publishing")
        publication = Publication(
            results, Rules(options.gates, options.prune, options.accept), record.id, workers.run_tasks
        )
        publication.prepare({digest(error.source): error for error in unreadable})

    # Publish.
    context.supervisor.let_finish()
    publication.commit(hardware, progress.seconds)
    copies.update()

    # Say what has happened.
    metrics = log.head.metrics or describe_results(output, log.state, results.entries)
    if publication.verdict.refusal:
        refusal = log.state.refusals[results.fingerprint]
        metrics = metrics | {"held": [describe_hold(refusal.hold, refusal.rows)]}
    finished = FinishedRun(output, log, metrics)
    if not is_step:  # its notices would name flags and folders that are not the user's
        warn(options, results, publication, finished)
    error = conclude(publication, copies, finished)
    _mark_night_without_input(options, error)
    work: dict[str, Any] = {"work": progress.work(max(kind["workers"] for kind in hardware))} if hardware else {}
    if hardware and settings.agreement:
        work |= describe_plan(output, results.fingerprint)
    record.end(error, **facts_of_run(results, publication, metrics), **work)
    report_quietly(finished)
    if hardware:
        merge_small_files(corpus.caches)
    result = {**metrics, "night": record.content} if options.nightly else metrics
    if error:
        raise error.with_result(result)
    return result


def _checked_overview(output: str) -> Overview:
    stored = overview(output)
    swap.require_replaceable(output, swap.Conflicts(foreign_files(output, stored)), overwrite=False)
    return stored


def _require_same_settings(options: ShardJobOptions, output: str, settings: ScoreSettings, stored: Overview) -> None:
    swap.require_replaceable(output, conflicts(stored, settings), options.overwrite or bool(options.limit))


def _forget_sample(log: Log, copies: Copies, description: dict[str, Any]) -> None:
    log.commit(state=State(description), earlier=(), metrics=None)
    copies.update()
    files.delete_matching(log.folder, f"{SLICE_FILES}|{FAST_PLANS}")


def _mark_night_without_input(options: ShardJobOptions, error: BaseException | None) -> None:
    if options.nightly and isinstance(error, NoInput):
        error.exit_code = 4
