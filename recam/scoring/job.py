"""The scoring job lists shards, scores what is missing, judges the new rows, and publishes those that pass.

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
    """Run the scoring job, and return the content of metrics.json. A nightly run adds its record, as `night`."""
    record = None
    try:
        with open_job(files.join(options.output, SAMPLE) if options.limit else options.output, options) as context:
            stored = _checked_overview(context.output)
            record = RunRecord(context.output, inputs=list(map(normalize_input, options.inputs)))
            return _Run(options, context, record, overrides).run(stored, is_step)
    except BaseException as error:
        _mark_night_without_input(options, error)
        is_recorded = isinstance(error, DeadlineError) or (options.nightly and not isinstance(error, ForeignFolder))
        if record and (is_recorded or record.is_written) and getattr(error, "result", None) is None:
            with suppress(RecamError), s3.short_retries():
                record.end(error)
        raise


def score_as_step(options: ScoreOptions, overrides: Overrides | None = None) -> dict[str, Any]:
    """Run a scoring job as one step of another job, and return its metrics.

    If it fails, the metrics are taken off its error, since the outer job's command must not show them.
    """
    try:
        return score(options, overrides, is_step=True)
    except RecamError as error:
        error.result = None
        raise


def plan(options: ShardJobOptions) -> dict[str, Any]:
    """Return what a scoring run would do, for --dry-run. It scores nothing."""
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


class _Run:
    """This is one scoring run. `run` lists its steps, and each step leaves in attributes what the later ones need."""

    def __init__(
        self, options: ShardJobOptions, context: JobContext, record: RunRecord, overrides: Overrides | None
    ) -> None:
        self._options, self._context, self._record, self._overrides = options, context, record, overrides
        self._hardware: list[dict[str, Any]] = []  # the kinds that have scored anything

    def run(self, stored: Overview, is_step: bool) -> dict[str, Any]:
        self._find_inputs_and_system(stored)
        self._take_folder()
        with Workers(self._options.execution, self._lease.token.uri) as workers:
            unreadable = self._score_missing(workers)
            publication = self._judge(unreadable, workers)
        finished = self._publish(publication)
        if not is_step:  # the notices would name flags and folders that are not the user's
            warn(self._options, self._results, publication, finished)
        error = self._record_outcome(publication, finished)
        report_quietly(finished)
        if self._hardware:
            merge_small_files(self._corpus.caches)
        result = {**finished.metrics, "night": self._record.content} if self._options.nightly else finished.metrics
        if error:
            raise error.with_result(result)
        return result

    def _find_inputs_and_system(self, stored: Overview) -> None:
        options, record, full_run_folder = self._options, self._record, output_folder(self._options.output)
        if options.limit:  # a sample reads with the flags and revisions of the full run
            stored = overview(full_run_folder)
        self._corpus = find_corpus(options, full_run_folder, stored)
        if tables := {table.snapshot.folder: table.snapshot.describe() for table in self._corpus.listing.tables}:
            record.content["tables"] = list(tables.values())
        if options.nightly:
            record.write("unfinished")  # which is all that a killed run can leave
        self._settings, self._trained_rows = (
            (self._overrides.settings, dict) if self._overrides else choose(options, stored)
        )
        record.content["system"] = {subtask: system.describe() for subtask, system in self._settings.systems.items()}

    def _take_folder(self) -> None:
        options, output, corpus = self._options, self._context.output, self._corpus
        self._lease = self._context.lock()
        self._progress = RunProgress(self._lease, self._record.id)
        description = describe_run(self._settings, corpus.columns.format)
        require_same_settings = partial(_require_same_settings, options, output, self._settings)
        log, self._copies = take_over(output, self._lease.renew, description, require_same_settings)
        if options.limit:
            _forget_sample(log, self._copies, description)
        self._results = results = ResultsFolder(
            output, log, description, corpus.listing, options.retry_rejected, self._copies.damaged
        )
        if not (results.shards or results.removed):
            raise NoInput(f"There is no input at {options.inputs[0]}: the table has no rows there.")
        results.require_complete_listing(options.prune)
        results.versions.save()

    def _score_missing(self, workers: Workers) -> list[ShardError]:
        """Score on Ray the parts of the input files that have no results yet.

        It returns an error for each file that could not be read.
        """
        options, corpus = self._options, self._corpus
        if not self._results.work():
            return []
        self._record.write("unfinished")
        with importing():
            from recam.scoring.pool import score_shards  # Ray takes seconds to import

        shared = SharedConfig(
            self._settings,
            self._trained_rows(),
            options.retry_rejected,
            self._lease.token,
            corpus.columns,
            self._record.id,
        )
        self._hardware, unreadable = score_shards(
            options, self._results, shared, corpus.caches, self._progress, self._overrides, workers
        )
        return with_doubted_siblings(unreadable, self._results.outdated, corpus.columns)

    def _judge(self, unreadable: list[ShardError], workers: Workers) -> Publication:
        """Check the newly scored rows against the run's quality limits, and write the files that are to be published.

        It returns the prepared `Publication`, which says what passed and what is held back.
        """
        self._progress.show("publishing")
        rules = Rules(self._options.gates, self._options.prune, self._options.accept)
        publication = Publication(self._results, rules, self._record.id, workers.run_tasks)
        publication.prepare({digest(error.source): error for error in unreadable})
        return publication

    def _publish(self, publication: Publication) -> FinishedRun:
        output, results, log = self._context.output, self._results, self._results.log
        self._context.supervisor.let_finish()
        publication.commit(self._hardware, self._progress.seconds)
        self._copies.update()
        metrics = log.head.metrics or describe_results(output, log.state, results.entries)
        if publication.verdict.refusal:
            refusal = log.state.refusals[results.fingerprint]
            metrics = metrics | {"held": [describe_hold(refusal.hold, refusal.rows)]}
        return FinishedRun(output, log, metrics)

    def _record_outcome(self, publication: Publication, finished: FinishedRun) -> RecamError | None:
        """Write a scoring run's entry in its folder's history, and return the error that the run ends with, if any."""
        error = conclude(publication, self._copies, finished)
        _mark_night_without_input(self._options, error)
        facts = facts_of_run(self._results, publication, finished.metrics)
        if self._hardware:
            facts["work"] = self._progress.work(max(kind["workers"] for kind in self._hardware))
            if self._settings.agreement:
                facts |= describe_plan(self._context.output, self._results.fingerprint)
        self._record.end(error, **facts)
        return error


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
