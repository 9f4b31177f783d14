"""The end of a scoring run: carrying out the verdict, and saying what it was."""

import logging
from collections import Counter
from typing import Any

from recam.core import gates, metrics
from recam.core.breakdown import grouped
from recam.core.errors import GateError, NoInput, RecamError, UsageError
from recam.core.formats import RunDocument
from recam.core.metrics import summarize_counts
from recam.core.options import ShardJobOptions
from recam.outputs import holds
from recam.outputs.fast_plan import describe_plan
from recam.outputs.inventory import PUBLISHED
from recam.outputs.publication import Publication
from recam.outputs.results import REFUSAL, RUN, ResultsFolder, stored_metrics
from recam.outputs.runs import FinishedRun
from recam.outputs.verdict import Verdict
from recam.storage import files, swap
from recam.storage.documents import read_document
from recam.systems import STAGES

_NAMED_SHARDS = 20
_MANY_TRUNCATED = 0.1

log = logging.getLogger(__name__)


def publish(
    results: ResultsFolder,
    verdict: Verdict,
    hardware: list[dict[str, Any]],
    seconds: dict[str, float],
    overwrite: bool,
    guard: swap.LeaseCheck,
) -> FinishedRun:
    """Returns what the folder then holds."""
    folder, inventory = results.folder, results.inventory
    earlier_run = read_document(files.join(folder, RUN), RunDocument) or {}
    if not verdict.layout:
        guard()
        files.write(files.join(folder, REFUSAL), holds.holds_bytes(verdict.holds))
        return FinishedRun(folder, earlier_run, _earlier_metrics(results), [])

    publication = Publication(inventory, verdict.layout, guard)
    summary = summarize_counts(publication.counts, publication.reused(results.unpublished_at_start), results.settings)
    if verdict.unreadable:
        summary["unreadable"] = [{"source": error.source, "reason": error.reason} for error in verdict.unreadable]
    if vanished := {name.origin.source for name in publication.published} - results.shards.keys():
        summary["vanished"] = len(vanished)
    if verdict.holds:
        summary["held"] = [hold.describe() for hold in verdict.holds]
    if seconds := seconds or stored_metrics(folder).get("seconds", {}):
        summary["seconds"] = seconds
    if results.settings.agreement:
        summary |= describe_plan(folder, results.fingerprint)
    run = results.description(hardware, earlier_run)
    change = publication.change(run, summary, results.unpublished_at_start)
    if results.overwrites:
        held = [files.relative(file.uri, folder) for file in inventory.held.values()]
        held += [holds.NAME] * bool(inventory.holds)
        change.replaced += [name for name in held if name in change.discarded]
        change.discarded = sorted(set(change.discarded) - set(held))
    waiting = {name.origin.fingerprint for name in verdict.layout.staged}
    change.discarded += [REFUSAL for refused in results.refusal if refused.fingerprint not in waiting]
    if change.replaced:
        change.note = {
            "run": earlier_run or (None if results.overwrites else run),
            "origins": sorted(map(str, results.published)),
            "vanished": _earlier_metrics(results).get("vanished", 0) or len(verdict.removed),
        }
    swap.publish(folder, change, results.conflicts, overwrite, guard)
    publication.note_versions(change)
    return FinishedRun(folder, run, summary, list(publication.scored_shards.values()))


def _earlier_metrics(results: ResultsFolder) -> dict[str, Any]:
    stored = stored_metrics(results.folder)
    counts = metrics.Counts.total(scored.counts for scored in results.published.values())
    return stored or summarize_counts(counts, counts.scored.total(), results.settings)


def warn(options: ShardJobOptions, results: ResultsFolder, verdict: Verdict, run: FinishedRun) -> None:
    if not verdict.layout:
        return
    still_there = set(run.sources)
    kept = sorted({scored.source for scored in results.vanished()} & still_there)
    for sources, fate in ((verdict.removed, "are removed"), (kept, "stay and count until --prune")):
        for source in sources[:_NAMED_SHARDS]:
            log.warning("Not among the inputs; its earlier results %s: %s", fate, source)
        if len(sources) > _NAMED_SHARDS:
            log.warning("So it is for %d more shards.", len(sources) - _NAMED_SHARDS)
    for source, count in list(verdict.shortened.items())[:_NAMED_SHARDS]:
        log.warning("%s has lost %d rows, and their results are removed. `recam rollback` undoes that.", source, count)
    if options.prune and kept and verdict.unreadable:
        log.warning("Nothing was pruned, since not every input could be read.")
    rows = run.metrics["rows"]
    if first := next(filter(None, (shard.summary.total.first_rejection for shard in run.shards)), None):
        listed = f"{rows['rejected']} of {rows['read']} rows were rejected, and are listed in {run.folder}/rejected"
        log.warning("%s. One is row %d of %s: %s.", listed, first.row, first.source, first.reason)
    # --fast cuts passages on purpose, and says how often that changes an answer.
    if verdict.new.truncated > _MANY_TRUNCATED * verdict.new.scored.total() and not results.settings.agreement:
        log.warning("%s", _many_truncated(results, verdict.new))
    if seen := verdict.new.seen.total():
        log.warning("The system was trained on %d of the new rows. They are left out of accuracy and gates.", seen)
    if options.gates.min_accuracy is not None and verdict.new.scored and not verdict.new.labelled:
        log.warning(
            "--min-accuracy has nothing to judge, since no new row %shas a label.", "that is unseen " * bool(seen)
        )


def _many_truncated(results: ResultsFolder, new: metrics.Counts) -> str:
    systems = results.settings.systems.values()
    stages = [stage for system in systems for stage in system.stages]
    could_read_all = stages and all(
        stage.context == "passage" and not stage.reread_below and STAGES[stage.name].takes_likeliest for stage in stages
    )
    share = f"{new.truncated:,} of the {new.scored.total():,} new passages ({new.truncated / new.scored.total():.0%})"
    remedy = " --context windows reads all." if could_read_all else ""
    return f"{share} were truncated, so only their start was read.{remedy}"


def conclude(results: ResultsFolder, verdict: Verdict, rows: dict[str, int]) -> RecamError | None:
    """What the run should end with."""
    problems, new = _problems(results, verdict), verdict.new
    for problem in problems[1:]:
        log.warning("%s", problem)
    if verdict.holds:
        return GateError("\n".join([*_why_held(results, verdict), *problems[:1]]))
    if problems:
        return UsageError(problems[0])
    if not rows["read"]:
        return NoInput("The input holds no rows.")
    if not rows["scored"] or (new.rejected and not new.scored):
        return UsageError(f"No {'new ' * bool(rows['scored'])}row could be scored.")
    return None


def describe_run(results: ResultsFolder, verdict: Verdict, summary: dict[str, Any]) -> dict[str, Any]:
    """For its record."""
    return {
        "fingerprint": results.fingerprint,
        "rows": summary["rows"],
        "added": verdict.added,
        "new": gates.describe(verdict.new),
        "before": gates.describe(verdict.before),
        "failed_gates": [failure for hold in verdict.holds for failure in hold.failed_gates],
        "held": summary.get("held", []),
    }


def _problems(results: ResultsFolder, verdict: Verdict) -> list[str]:
    problems = []
    for reason, (first, *others) in grouped((error.reason, error) for error in verdict.unreadable).items():
        more = f" So it is for {len(others):,} more, which metrics.json lists." * bool(others)
        problems.append(f"{first}{more}" + " Mend or remove it, and run again." * ("pass --" not in reason.lower()))
    problems += [
        f"{uri} is not recam's, and readers would take it for results. Move it away."
        for uri in results.inventory.strays
    ]
    if verdict.layout:
        problems += [
            f"{file.uri} is damaged, and its shard is not there to be scored again. Restore either, or delete the file."
            for file in verdict.layout.damaged.values()
        ]
        origins = {name.origin: file for name, file in verdict.layout.published.items()}
        problems += [
            f"{results.folder}/{PUBLISHED}/{name} is lost, and its shard is not there to be scored again."
            for name in results.inventory.lost()
            if name.origin in origins and name not in verdict.layout.published and name not in verdict.layout.held
        ]
        versions = Counter(origin.source for origin in origins)
        problems += [
            f"{file.uri} is of one of two versions of a vanished shard. Delete the slices of the other."
            for origin, file in origins.items()
            if versions[origin.source] > 1
        ]
    return problems


def _why_held(results: ResultsFolder, verdict: Verdict) -> list[str]:
    newest = verdict.holds[-1].describe()
    failures, rows = "; ".join(newest["failed_gates"]), sum(hold.describe()["rows"] for hold in verdict.holds)
    if not verdict.layout:
        return [
            f"The earlier results in {results.folder} stay, since the new system failed a gate: {failures}.",
            "Add --accept to publish it all the same.",
        ]
    first, *others = newest["shards"]
    shards = first + f" and {len(others):,} more shards" * bool(others)
    earlier = f" So are {rows - newest['rows']:,} earlier ones." * (len(verdict.holds) > 1)
    return [
        f"{newest['rows']:,} rows of {shards} are held back, since they failed a gate: {failures}.{earlier}",
        "Mend or remove that input, or add --accept to publish them.",
    ]
