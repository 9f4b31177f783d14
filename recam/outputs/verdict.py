"""Judging what has arrived: which rows are held, and which versions wait. It follows from counts and flags alone."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from recam.core import gates
from recam.core.breakdown import grouped
from recam.core.formats import Gates
from recam.core.metrics import Counts
from recam.outputs.matching import LOST, Arrival, Matched
from recam.outputs.predictions import HELD_IN, NEW, PASSED
from recam.outputs.state import Hold, Refusal, Wait, now

WITHDRAWN = "a rollback has withdrawn them"


@dataclass(frozen=True)
class Rules:
    gates: Gates
    prune: bool = False
    accept: bool = False  # for what was held before this run. Nobody has seen the verdict on anything else.


@dataclass
class Verdict:
    new: Counts  # the rows that this run has judged
    before: Counts  # what they were judged against
    holds: dict[str, Hold] = field(default_factory=dict)
    held: dict[str, str] = field(default_factory=dict)  # the hold of each group of rows that has not passed
    refusal: Hold | None = None  # why an overwrite is not published


@dataclass(frozen=True)
class Placement:
    """What becomes of one arrival."""

    is_published: bool  # without its held rows
    wait: Wait | None
    held: dict[str, int]  # its rows in each hold
    lost: int  # the rows that publishing it takes away


def judge(found: Sequence[Matched], holds: dict[str, Hold], before: Counts, rules: Rules) -> Verdict:
    """Judge the new rows together, and again each hold of which rows were removed or relabelled."""
    groups = _counts_by_group(found)
    relabelled = grouped(item for matched in found for item in matched.relabelled.items())
    verdict, judged = Verdict(Counts(), before), []
    for name, hold in holds.items():
        counts = groups.get(HELD_IN + name, Counts())
        failures, lost_labels = list(hold.failed_gates), sum(relabelled.get(HELD_IN + name, ()))
        if counts.rows:
            hold = replace(hold, unlabelled=min(hold.unlabelled, _unlabelled(counts) - lost_labels))
        if counts.rows and (rules.accept or counts.rows < hold.rows or HELD_IN + name in relabelled):
            hold = replace(hold, gates=rules.gates.over(hold.gates))
            failures = [] if rules.accept else _failures_of_hold(hold, counts, before)
            judged.append(counts)
        # It may live on in shards that are gone.
        verdict.holds[name] = replace(hold, rows=counts.rows, failed_gates=tuple(failures) or hold.failed_gates)
        if failures:
            verdict.held[HELD_IN + name] = name
    if new := groups.get(NEW):
        judged.append(new)
        if failures := gates.failed_gates(rules.gates, new, before):
            verdict.held[NEW] = name = uuid.uuid4().hex[:8]
            verdict.holds[name] = Hold(now(), rules.gates, tuple(failures), new.rows, _unlabelled(new))
    verdict.new = Counts.total(judged)
    return verdict


def place(arrival: Arrival, matched: Matched, verdict: Verdict, rules: Rules, text_column: str | None) -> Placement:
    """A version is published without its held rows, unless that gains nothing or it has a reason to wait."""
    entry = arrival.earlier
    held = {verdict.held[group]: counts.rows for group, counts in matched.counts.items() if group in verdict.held}
    gained = matched.total.rows - sum(held.values()) - matched.unchanged
    lost = matched.fates[LOST]
    displaced = lost + sum(matched.fates[group] for group in verdict.held if gained)
    earlier = entry.wait if entry else None
    is_as_it_was = bool(entry and arrival.input_version == entry.latest.input_version)
    limits, reasons = rules.gates.over(Gates(max_lost=earlier.max_lost if earlier else None)), []
    if earlier and earlier.undone and (displaced or is_as_it_was or earlier.whatever_changes):
        reasons.append(WITHDRAWN)
    elif entry and entry.published:
        reasons += gates.too_many_lost(limits, displaced, entry.published.counts.scored.total())
    else:
        displaced = matched.spoiled
        reasons += gates.too_many_spoiled(limits, displaced, matched.total.rows)
    if text_column:
        reasons.append(f"a shard would turn the kept column {text_column!r} into text")
    is_no_worse = earlier and displaced <= earlier.lost and text_column in (None, earlier.text_column)
    if not reasons or (rules.accept and earlier and (is_no_worse or (earlier.undone and is_as_it_was))):
        return Placement(bool(gained or not held), None, held, lost)
    wait = replace(earlier or Wait(now(), ()), reasons=tuple(reasons), rows=gained, lost=displaced)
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
    """Judge another system's results as a whole, since a folder holds those of one system."""
    new, limits = Counts.total(matched.total for matched in found), rules.gates
    compared = [Counts.total(matched.compared[side] for matched in found if matched.compared) for side in (0, 1)]
    ours, theirs = compared if compared[0].scored else (new, before)
    pairs, failures = list(zip(arrivals, found, strict=True)), list[str]()
    if refused:
        limits = limits.over(refused.hold.gates)
    if refused and rules.accept:
        pairs = [pair for pair in pairs if refused.input_versions.get(pair[0].shard_id) != pair[0].input_version]
    elif refused and refused.hold.undone_run:
        failures = [WITHDRAWN]
    else:
        failures = gates.failed_by_overwrite(limits, new, (ours, theirs))
    failures = failures or _failures_as_on_any_night(pairs, holds, limits, before)
    verdict = Verdict(new, theirs if limits.max_drop is not None else before)
    if failures:
        hold = refused.hold if refused and not rules.accept else Hold(now(), limits, ())
        verdict.refusal = replace(hold, gates=limits, failed_gates=tuple(failures))
    return verdict


def _failures_as_on_any_night(
    pairs: Collection[tuple[Arrival, Matched]], holds: dict[str, Hold], limits: Gates, before: Counts
) -> list[str]:
    """New rows, held rows and losses must pass by themselves, or an overwrite would be a way round the gates."""
    failures = []
    for group, counts in _counts_by_group([matched for _, matched in pairs]).items():
        if group == NEW:
            failures += [f"among the new rows, {failure}" for failure in gates.failed_gates(limits, counts, before)]
        elif group != PASSED:
            hold = holds[group.removeprefix(HELD_IN)]
            failed = _failures_of_hold(replace(hold, gates=limits.over(hold.gates)), counts, before)
            failures += [f"among the held rows, {failure}" for failure in failed]
    for arrival, matched in pairs:
        if arrival.earlier and arrival.earlier.published:
            failures += gates.too_many_lost(
                limits, matched.fates[LOST], arrival.earlier.published.counts.scored.total()
            )
        else:
            failures += gates.too_many_spoiled(limits, matched.spoiled, matched.total.rows)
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
