"""The scoring job: list shards, score what is missing, publish, and judge the new rows."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from recam import gates
from recam.engine.choices import choose_systems
from recam.engine.locations import cache_folders, forbid_cloud_lookups, output_folder
from recam.engine.provenance import library_versions
from recam.errors import GateError, RecamError, ShardError, UsageError, first_line
from recam.report.page import write_report
from recam.settings import Caches, ScoreJob, ScoreSettings, differences
from recam.store import files, s3
from recam.store.files import File
from recam.store.history import RunRecord
from recam.store.lease import leased
from recam.store.results import Publication, Results, stored_settings
from recam.store.runs import Run
from recam.store.shards import list_shards

if TYPE_CHECKING:
    from recam.engine.trial import Trial

_NAMED_SHARDS = 20

log = logging.getLogger(__name__)


@dataclass
class Work:
    """What came of the workers' part."""

    hardware: list[dict[str, Any]] = field(default_factory=list)
    unreadable: list[ShardError] = field(default_factory=list)


def score(job: ScoreJob, trial: "Trial | None" = None) -> dict[str, Any]:
    """Returns the content of metrics.json, and for a nightly run its record too, as `night`."""
    forbid_cloud_lookups()
    with s3.impatiently():
        output = output_folder(job.output)
        record = RunRecord(output)
        if job.nightly:
            record.write("unfinished")  # which is all that a killed run can leave
    try:
        return _score(job, output, record, trial)
    except BaseException as error:
        if job.nightly and getattr(error, "result", None) is None:
            with suppress(RecamError), s3.impatiently():
                record.write("failed", error=first_line(error) if isinstance(error, Exception) else "interrupted")
        raise


def score_as_step(job: ScoreJob, trial: "Trial | None" = None) -> dict[str, Any]:
    """For another job, whose command could not show a failed run's metrics as its own result."""
    try:
        return score(job, trial)
    except RecamError as error:
        error.result = None
        raise


def plan(job: ScoreJob) -> dict[str, Any]:
    """What `score` would do. It reads no shard and writes nothing."""
    forbid_cloud_lookups()
    with s3.impatiently():
        output = output_folder(job.output)
        shards, _ = _shards_and_cache(job, output)
        results = Results(output, _settings(job, output), shards, {})
    to_read, vanished = results.shards_to_read(job.retry_rejected), results.vanished_sources()
    removed = job.prune or results.overwrites
    return {
        "shards": {state: [shard.uri for shard in found] for state, found in results.shards_by_state().items()},
        "to_read": {"shards": len(to_read), "bytes": sum(shard.size for shard in to_read)},
        "overwrites": results.overwrites,
        "vanished": {"kept": [] if removed else vanished, "removed": vanished if removed else []},
    }


def _score(job: ScoreJob, output: str, record: RunRecord, trial: "Trial | None") -> dict[str, Any]:
    with s3.impatiently():
        shards, caches = _shards_and_cache(job, output)
    with leased(output) as lease:
        settings = (trial and trial.settings) or _settings(job, output)
        results = Results(output, settings, shards, {"versions": library_versions()}, lease.require)
        work = Work()
        if results.shards_to_read(job.retry_rejected):
            from recam.engine.score_pool import score_shards  # Ray takes seconds to import

            work = Work(*score_shards(job, settings, results, output, caches, lease.claim, trial))
        publication = results.publish(job.prune, work.unreadable)
        _warn(job, output, results, publication, work)
        error = _judge(job, publication, work, record, settings)
        _report(Run(output, results.description(work.hardware), publication.metrics, publication.ledger))
        # After the record, so that rows never stop being new before they have been judged.
        results.complete(publication, work.hardware)
    result = {**publication.metrics, "night": record.content} if job.nightly else publication.metrics
    if error:
        error.result = result
        raise error
    return result


def _report(run: Run) -> None:
    try:
        write_report(run)
    except Exception as error:  # whatever it is, it must not cost a night's results
        log.debug("", exc_info=True)
        log.warning("The report was not written: %s. `recam report` tries again.", first_line(error))


def _shards_and_cache(job: ScoreJob, output: str) -> tuple[list[File], Caches]:
    caches = cache_folders(output, job.summary_cache, job.embedding_cache)
    return list_shards(job.inputs, output, *caches.folders), caches


def _settings(job: ScoreJob, output: str) -> ScoreSettings:
    stored = stored_settings(output)
    # A rerun keeps its hub revisions, so that a model's new commit cannot stop a nightly job.
    known = stored.models if stored and not job.overwrite else []
    settings = ScoreSettings(
        systems=choose_systems(job.systems, job.choices, known),
        subtask=job.subtask,
        precision=job.hardware.precision,
        min_confidence=job.min_confidence or None,
    )
    if stored and stored.fingerprint != settings.fingerprint and not job.overwrite:
        raise UsageError(
            f"{output} holds results with other settings: {differences(stored.model_dump(), settings.model_dump())}.\n"
            "Choose another --output, or pass --overwrite to replace them."
        )
    return settings


def _warn(job: ScoreJob, output: str, results: Results, publication: Publication, work: Work) -> None:
    vanished = results.vanished_sources()
    fate = "are removed" if job.prune or results.overwrites else "stay and count until --prune"
    for source in vanished[:_NAMED_SHARDS]:
        log.warning("Not among the inputs; its earlier results %s: %s", fate, source)
    if len(vanished) > _NAMED_SHARDS:
        log.warning("So it is for %d more shards.", len(vanished) - _NAMED_SHARDS)
    if first := publication.first_rejection:
        rows = publication.metrics["rows"]
        log.warning(
            "%d of %d rows were rejected, and are listed in %s. One is row %d of %s: %s.",
            *(rows["rejected"], rows["read"], files.join(output, "rejected"), first.row, first.source, first.reason),
        )
    for error in work.unreadable[1:]:
        log.warning("%s", error)
    if job.gates.min_accuracy is not None and publication.new.scored and not publication.new.labelled:
        log.warning("--min-accuracy has nothing to judge, since no new row has a label.")


def _judge(
    job: ScoreJob, publication: Publication, work: Work, record: RunRecord, settings: ScoreSettings
) -> RecamError | None:
    """Write the run's record, and give what it should end with."""
    rows = publication.metrics["rows"]
    failures = list(gates.failed_gates(job.gates, publication.new, publication.before))
    problems = [f"{error} Mend or remove it, and run again." for error in work.unreadable[:1]]
    if not problems and (not rows["scored"] or (publication.new.rejected and not publication.new.scored)):
        problems.append(
            f"No {'new ' * bool(rows['scored'])}row could be scored." if rows["read"] else "The input holds no rows."
        )
    error: RecamError | None = UsageError(*problems) if problems else None
    # A gate goes first, since its rows are judged only this once.
    if failures and rows["scored"]:
        verdict = f"The results are written, but the new rows failed a gate: {'; '.join(failures)}."
        error = GateError("\n".join([verdict, *problems]))
    record.write(
        "done" if not error else "gate_failed" if isinstance(error, GateError) else "failed",
        error=first_line(error) if error else None,
        fingerprint=settings.fingerprint,
        rows=rows,
        new=gates.describe(publication.new),
        before=gates.describe(publication.before),
        failed_gates=failures,
    )
    return error
