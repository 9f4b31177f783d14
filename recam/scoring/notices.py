"""A scoring run says how it ended, in its warnings, its error and its record."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from recam.core import gates
from recam.core.breakdown import grouped
from recam.core.errors import GateError, NoInput, RecamError, UsageError
from recam.core.metrics import Counts
from recam.core.options import ShardJobOptions
from recam.core.records import Rejection, row_name
from recam.core.text import UNKNOWN_LETTER
from recam.core.wording import counted
from recam.outputs.copies import Copies
from recam.outputs.publication import Publication
from recam.outputs.results import ResultsFolder
from recam.outputs.runs import FinishedRun
from recam.outputs.verdict import WITHDRAWN
from recam.systems import STAGES

_NAMED_SHARDS = 20
_MANY_TRUNCATED = 0.1

log = logging.getLogger(__name__)


def warn(options: ShardJobOptions, results: ResultsFolder, publication: Publication, run: FinishedRun) -> None:
    if publication.verdict.refusal:
        return
    new, kept = publication.verdict.new, [uri for uri in results.vanished() if uri in run.shards]
    _warn_of_each("Not among the inputs; its earlier results are removed: %s", sorted(publication.pruned))
    _warn_of_each(
        "Not among the inputs; its earlier results stay and count until --prune: %s",
        [uri for uri in kept if uri not in results.removed],
    )
    if not results.removed.isdisjoint(kept):
        log.warning("Rows that a table has dropped stay published while others are held or unreadable.")
    moves = [
        f"{counted(rows, 'row')} of {uri} now {'counts' if rows == 1 else 'count'}"
        for uri, rows in sorted(publication.moved.items())
    ]
    _warn_of_each("%s only as a copy in other shards.", moves)
    losses = [f"{uri} has lost {counted(rows, 'row')}" for uri, rows in publication.lost.items()]
    _warn_of_each("%s, whose results are removed. `recam rollback` undoes that.", losses)
    if results.row_format.column.get("article") != ():
        _warn_of_each("No row has a passage, so each question was read alone: %s", publication.without_passages)
    for name in publication.mixed_columns:
        log.warning(
            "The shards give the column %r several types, so the results have it as text. For its type back, mend the "
            "input, run once with --keep-columns '' and then as before. No row is scored again.",
            name,
        )
    if options.prune and kept:
        log.warning("Not all was pruned, since a shard could not be read, or a copy of these rows is held.")
    rows = run.metrics["rows"]
    if first := _first_rejection(run):
        listed = f"{rows['rejected']} of {rows['read']} rows were rejected, and are listed in {run.folder}/rejected"
        log.warning("%s. One is row %s of %s: %s.", listed, row_name(first.describe()), first.source, first.reason)
    # --fast cuts passages on purpose, and says how often that changes an answer.
    if new.truncated > _MANY_TRUNCATED * new.scored.total() and not results.settings.agreement:
        log.warning("%s", _many_truncated(results, new))
    if new.garbled:
        log.warning(
            "%s %s in place of letters that the summarizer's vocabulary lacks.",
            counted(new.garbled, "new summary has", "new summaries have"),
            UNKNOWN_LETTER,
        )
    if seen := new.seen.total():
        log.warning("The system was trained on %d of the new rows. They are left out of accuracy and gates.", seen)
    if options.gates.min_accuracy is not None and new.scored and not new.labelled:
        row = "new row that is unseen" if seen else "new row"
        log.warning("--min-accuracy has nothing to judge, since no %s has a label.", row)


def conclude(publication: Publication, copies: Copies, run: FinishedRun) -> RecamError | None:
    """Return the error that a scoring run should end with, if any, and warn of its other problems."""
    folder, metrics = run.folder, run.metrics
    problems, new, rows = _problems(publication, copies), publication.verdict.new, metrics["rows"]
    for problem in problems[1:]:
        log.warning("%s", problem)
    if refusal := publication.verdict.refusal:
        failures = "; ".join(refusal.failed_gates)
        stay = f"The earlier results in {folder} stay, since the new system's are held back: {failures}."
        return GateError(f"{stay}\nAdd --accept to publish them all the same.")
    if held := metrics.get("held"):
        return GateError("\n".join([*_why_held(held), *problems[:1]]))
    if problems:
        return UsageError(problems[0])
    if not rows["read"]:
        return NoInput("The input holds no rows.")
    if not rows["scored"]:
        return UsageError(f"No row could be scored: {first.reason if (first := _first_rejection(run)) else 'none'}.")
    return UsageError("No new row could be scored.") if new.rejected and not new.scored else None


def _first_rejection(run: FinishedRun) -> Rejection | None:
    return next(filter(None, (version.first_rejection for version in run.shards.values())), None)


def facts_of_run(results: ResultsFolder, publication: Publication, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a scoring run's history entry says about its published results.

    That includes the counts of rows, what was added, lost or moved, the figures of the new and the earlier rows, and
    any quality checks that failed.
    """
    held = metrics.get("held", [])
    return {
        "fingerprint": results.fingerprint,
        "rows": metrics["rows"],
        "added": sorted(publication.added),
        "lost": dict(sorted(publication.lost.items())),
        "moved": dict(sorted(publication.moved.items())),
        "new": gates.describe(publication.verdict.new),
        "before": gates.describe(publication.verdict.before),
        "failed_gates": [failure for hold in held for failure in hold["failed_gates"]],
        "held": held,
    }


def _warn_of_each(message: str, subjects: Sequence[str]) -> None:
    for subject in subjects[:_NAMED_SHARDS]:
        log.warning(message, subject)
    if len(subjects) > _NAMED_SHARDS:
        log.warning("So it is for %s.", counted(len(subjects) - _NAMED_SHARDS, "more shard"))


def _many_truncated(results: ResultsFolder, new: Counts) -> str:
    systems = results.settings.systems.values()
    stages = [stage for system in systems for stage in system.stages]
    could_read_all = stages and all(
        stage.context == "passage" and not stage.reread_below and STAGES[stage.name].takes_likeliest for stage in stages
    )
    share = f"{new.truncated:,} of the {new.scored.total():,} new passages ({new.truncated / new.scored.total():.0%})"
    remedy = " --context windows reads all." if could_read_all else ""
    return f"{share} were truncated, so only their start was read.{remedy}"


def _problems(publication: Publication, copies: Copies) -> list[str]:
    problems = []
    for first, *others in grouped((error.reason, error) for error in publication.unreadable.values()).values():
        more = f" So it is for {len(others):,} more, which metrics.json lists." if others else ""
        problems.append(f"{first}{more} Run again once that is mended, or remove the file.")
    for uri in copies.strays:
        problems.append(f"{uri} is not recam's, and readers would take it for results. Move it away.")
    for uri in copies.damaged.values():
        problems.append(f"{uri} is lost, and its shard is not there to be scored again. Restore either, or --prune.")
    return problems


def _why_held(held: Sequence[Mapping[str, Any]]) -> list[str]:
    newest, (first, *others) = held[-1], held[-1]["shards"]
    shards = f"{first} and {counted(len(others), 'more shard')}" if others else first
    rows = f"{counted(newest['rows'], 'row')} of {shards} {'is' if newest['rows'] == 1 else 'are'}"
    what = rows if newest["rows"] else f"A change to {shards} is"
    lost = f" It would take {counted(newest['lost'], 'published row')} away." if newest["lost"] else ""
    earlier = sum(hold["rows"] for hold in held[:-1])
    also = (
        f" {counted(earlier, 'other row is', 'other rows are')} held too; `recam status` says why." if earlier else ""
    )
    remedy = "Restore or remove" if WITHDRAWN in newest["failed_gates"] else "Mend or remove"
    return [
        f"{what} held back: {'; '.join(newest['failed_gates'])}.{lost}{also}",
        f"{remedy} that input, or add --accept to publish it.",
    ]
