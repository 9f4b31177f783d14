"""This module decides, from counts and flags alone, which arriving rows are held and which versions wait."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from recam.core import gates
from recam.core.breakdown import grouped
from recam.core.formats import Gates
from recam.core.metrics import Counts
from recam.outputs.facts import HELD_IN, NEW, PASSED
from recam.outputs.matching import LOST, Arrival, Matched
from recam.outputs.state import Hold, Refusal, Wait, now

WITHDRAWN = "a rollback has withdrawn them"


@dataclass(frozen=True)
class Rules:
    gates: Gates
    prune: bool = False
    accept: bool = False  # it covers only what earlier runs held, since nobody has seen any other verdict


@dataclass
class Verdict:
    new: Counts  # the rows that this run has judged
    before: Counts  # what they were judged against
    holds: dict[str, Hold] = field(default_factory=dict)
    held: dict[str, str] = field(default_factory=dict)  # the hold of each group of rows that has not passed
    refusal: Hold | None = None  # why an overwrite is not published


@dataclass(frozen=True)
class Placement:
    """A `Placement` says whether an arriving shard is published or waits, and how many of its rows are held."""

    is_published: bool  # without its held rows
    wait: Wait | None
    held: dict[str, int]  # its rows in each hold
    lost: int  # the rows that publishing it takes away


def judge(found: Sequence[Matched], holds: dict[str, Hold], before: Counts, rules: Rules) -> Verdict:
    """Apply the quality gates to a run's rows, and return a verdict that says which are held back.

    The new rows are judged together. A group that an earlier run held back is judged again if it has lost rows or been
    relabelled, and passes with --accept.
    """
    groups = _counts_by_group(found)
    relabelled = grouped(item for matched in found for item in matched.relabelled.items())
    verdict, judged = Verdict(Counts(), before), []
    for hold_id, hold in holds.items():
        group = HELD_IN + hold_id
        counts, failures = groups.get(group, Counts()), list(hold.failed_gates)
        if counts.rows:
            lost_labels = sum(relabelled.get(group, ()))
            hold = replace(hold, unlabelled=min(hold.unlabelled, _unlabelled(counts) - lost_labels))
            if rules.accept or counts.rows < hold.rows or group in relabelled:
                hold = replace(hold, gates=rules.gates.with_fallback(hold.gates))
                failures = [] if rules.accept else _failures_of_hold(hold, counts, before)
                judged.append(counts)
        # Even a hold that has passed may live on in shards that are gone.
        verdict.holds[hold_id] = replace(hold, rows=counts.rows, failed_gates=tuple(failures) or hold.failed_gates)
        if failures:
            verdict.held[group] = hold_id
    if new := groups.get(NEW):
        judged.append(new)
        if failures := gates.failed_gates(rules.gates, new, before):
            verdict.held[NEW] = hold_id = uuid.uuid4().hex[:8]
            verdict.holds[hold_id] = Hold(now(), rules.gates, tuple(failures), new.rows, _unlabelled(new))
    verdict.new = Counts.total(judged)
    return verdict


def place(arrival: Arrival, matched: Matched, verdict: Verdict, rules: Rules, text_column: str | None) -> Placement:
    """Decide whether an incoming shard's results are published, less any held-back rows, or wait as a whole.

    The shard waits if it has held rows and nothing else to add, loses too many rows, was withdrawn by a rollback, or
    would turn `text_column` into text.
    """
    entry = arrival.earlier
    held = {verdict.held[group]: counts.rows for group, counts in matched.counts.items() if group in verdict.held}
    gained = matched.total.rows - sum(held.values()) - matched.unchanged
    lost = matched.fates[LOST]
    displaced = lost
    if gained:  # publishing the gain also takes away the published rows whose successors are held
        displaced += sum(matched.fates[group] for group in verdict.held)
    earlier_wait = entry.wait if entry else None
    is_as_it_was = bool(entry and arrival.input_version == entry.latest.input_version)
    limits, reasons = rules.gates.with_fallback(Gates(max_lost=earlier_wait.max_lost if earlier_wait else None)), []
    if earlier_wait and earlier_wait.undone and (displaced or is_as_it_was or earlier_wait.whatever_changes):
        reasons.append(WITHDRAWN)
    elif entry and entry.published:
        reasons += gates.too_many_lost(limits, displaced, entry.published_rows)
    else:
        displaced = min(matched.spoiled.rows, matched.spoiled.rejected_here)
        reasons += gates.too_many_spoiled(limits, matched.spoiled.rows, matched.spoiled.published)
    if text_column:
        reasons.append(f"a shard would turn the kept column {text_column!r} into text")
    is_no_worse = earlier_wait and displaced <= earlier_wait.lost and text_column in (None, earlier_wait.text_column)
    is_accepted = rules.accept and earlier_wait and (is_no_worse or (earlier_wait.undone and is_as_it_was))
    if not reasons or is_accepted:
        return Placement(bool(gained or not held), None, held, lost)
    wait = replace(earlier_wait or Wait(now(), ()), reasons=tuple(reasons), rows=gained, lost=displaced)
    wait = replace(wait, max_lost=limits.max_lost, text_column=text_column, undone=WITHDRAWN in reasons)
    return Placement(False, wait, held, lost)


def judge_overwrite(
    arrivals: Sequence[Arrival],
    found: Sequence[Matched],
    holds: dict[str, Hold],
    before: Counts,
    refused: Refusal | None,
    rules: Rules,
) -> Verdict:
    """Apply the quality gates to the results of an --overwrite, and return the verdict.

    The results pass or are refused as a whole.
    """
    new, limits = Counts.total(matched.total for matched in found), rules.gates
    compared = [Counts.total(matched.compared[side] for matched in found if matched.compared) for side in (0, 1)]
    new_system, old_system = compared if compared[0].scored else (new, before)
    pairs, failures = list(zip(arrivals, found, strict=True)), list[str]()
    if refused:
        limits = limits.with_fallback(refused.hold.gates)
    if refused and rules.accept:
        pairs = [pair for pair in pairs if refused.input_versions.get(pair[0].shard_id) != pair[0].input_version]
    elif refused and refused.hold.undone_run:
        failures = [WITHDRAWN]
    else:
        failures = gates.failed_by_overwrite(limits, new, (new_system, old_system))
    failures = failures or _failures_as_on_any_night(pairs, holds, limits, before)
    verdict = Verdict(new, old_system if limits.max_drop is not None else before)
    if failures:
        hold = refused.hold if refused and not rules.accept else Hold(now(), limits, ())
        verdict.refusal = replace(hold, gates=limits, failed_gates=tuple(failures))
    return verdict


def _failures_as_on_any_night(
    pairs: Collection[tuple[Arrival, Matched]], holds: dict[str, Hold], limits: Gates, before: Counts
) -> list[str]:
    """Return a message for each quality gate that an --overwrite would fail if it were an ordinary run.

    Its new rows, its held-back rows and the rows that it loses are each judged by themselves. Without this check an
    overwrite would be a way round the gates.
    """
    failures = []
    for group, counts in _counts_by_group([matched for _, matched in pairs]).items():
        if group == NEW:
            failures += [f"among the new rows, {failure}" for failure in gates.failed_gates(limits, counts, before)]
        elif group != PASSED:
            hold = holds[group.removeprefix(HELD_IN)]
            failed = _failures_of_hold(replace(hold, gates=limits.with_fallback(hold.gates)), counts, before)
            failures += [f"among the held rows, {failure}" for failure in failed]
    for arrival, matched in pairs:
        if arrival.earlier and arrival.earlier.published:
            failures += gates.too_many_lost(limits, matched.fates[LOST], arrival.earlier.published_rows)
        else:
            failures += gates.too_many_spoiled(limits, matched.spoiled.rows, matched.spoiled.published)
    return list(dict.fromkeys(failures))


def _failures_of_hold(hold: Hold, counts: Counts, before: Counts) -> list[str]:
    if hold.undone_run:
        return [WITHDRAWN]
    if _unlabelled(counts) > hold.unlabelled:
        return ["rows that failed have lost their labels"]
    return gates.failed_gates(hold.gates, counts, before)


def _unlabelled(counts: Counts) -> int:
    return counts.rows - counts.labelled.total()


def _counts_by_group(found: Sequence[Matched]) -> dict[str, Counts]:
    groups = grouped(item for matched in found for item in matched.counts.items())
    return {group: Counts.total(counts) for group, counts in groups.items()}
