"""Judging what a run has staged: which rows are published, which are held, and what they replace.

It follows from the stored slices and the flags alone, so it does not matter which run scored a row, or what has died.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np

from recam.core import gates
from recam.core.breakdown import grouped
from recam.core.digests import digest
from recam.core.errors import ShardError, UsageError
from recam.core.formats import Gates
from recam.core.metrics import Counts
from recam.outputs.holds import HeldRows, Hold
from recam.outputs.inventory import ScoredShard
from recam.outputs.lineage import ShardHistory, continues, damage, find_moves
from recam.outputs.publication import Layout
from recam.outputs.results import ResultsFolder
from recam.outputs.row_keys import RowRanges, length_of
from recam.outputs.row_status import NEW, RowStatus, on_same_rows, slices_of, status_of
from recam.outputs.slices.names import Origin, SliceName
from recam.storage import files
from recam.storage.files import File

_AS_IT_WAS, _PASSED, _HELD = range(3)


@dataclass
class Verdict:
    layout: Layout | None  # None: an overwrite has failed, and the earlier results stay
    new: Counts  # the rows that this run has judged
    before: Counts  # what they were judged against
    holds: list[Hold]
    failed_gates: list[str] = field(default_factory=list)  # by this run's rows
    unreadable: list[ShardError] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)  # vanished shards whose results go
    added: list[str] = field(default_factory=list)  # the shards of which it publishes new rows
    shortened: dict[str, int] = field(default_factory=dict)  # changed shards, with the published rows that they lose


def judge(
    results: ResultsFolder, limits: Gates, prune: bool, accept: bool, unreadable: Sequence[ShardError]
) -> Verdict:
    """`accept` is for the rows that were held before this run. Nobody has seen the verdict on any others."""
    case = _Candidates(results, unreadable)
    return _overwrite(case, limits, accept) if results.overwrites else _incremental(case, limits, prune, accept)


class _Candidates:
    """The shards that await a verdict, and what each would replace. They are known by the digests of their URIs."""

    def __init__(self, results: ResultsFolder, unreadable: Sequence[ShardError]) -> None:
        self.results, self.inventory = results, results.inventory
        self.inventory.list_staged()
        self.scored_shards = results.scored_shards()
        self.unreadable = {digest(error.source): error for error in unreadable}
        self.histories = self._histories()
        self.current = {origin.source: origin for origin in results.origins.values()}
        self.usable = {
            source: self.scored_shards[origin]
            for source, origin in self.current.items()
            if origin in self.scored_shards and self.scored_shards[origin].is_finished and source not in self.unreadable
        }
        changed = {source for source in self.usable if self._has_changed(source)}
        movable = {source: one for source, one in self.usable.items() if source in changed or self._is_unsettled(one)}
        self.moves = find_moves(movable, self._outdated(), lambda one: results.versions.all_of(results.shards[one]))
        self.taken = set(self.moves.values())
        for source in sorted(changed, key=lambda source: source not in self.moves):  # a check may undo a move
            self._check(source)

    def histories_of(self, source: str) -> list[ShardHistory]:
        own = [source] if source not in self.taken else []
        return [self.histories[one] for one in (*own, self.moves.get(source)) if one in self.histories]

    def is_reread(self, source: str) -> bool:
        """Whether its file is the one that it was, whatever the flags make of it."""
        shard, histories = self.results.shards.get(source), self.histories_of(source)
        return bool(shard and histories and self.results.is_same_file(histories[-1].scored_shards[0], shard))

    def _histories(self) -> dict[str, ShardHistory]:
        histories: dict[str, ShardHistory] = defaultdict(ShardHistory)
        for origin, scored in self.results.published.items():
            histories[origin.source].published.append(scored)
        on_hold = {origin for hold in self.inventory.holds for origin in hold.shards}
        for origin, scored in self.results.held.items():
            if str(origin) in on_hold:
                published = self.results.published.get(origin)
                slices = (published.slices if published else {}) | scored.slices
                histories[origin.source].held.append(self.inventory.scored_shards(slices)[origin])
        return dict(histories)

    def _has_changed(self, source: str) -> bool:
        """Or is new, or gone."""
        now, history = self.current.get(source), self.histories.get(source)
        return not (now and history and any(old.origin.version == now.version for old in history.scored_shards))

    def _outdated(self) -> dict[str, ShardHistory]:
        """The scored shards of versions that their shards have no longer."""
        versions = {(origin.source, origin.version) for origin in self.current.values()}

        def outdated(scored_shards: list[ScoredShard]) -> list[ScoredShard]:
            return [old for old in scored_shards if (old.origin.source, old.origin.version) not in versions]

        histories = {
            source: ShardHistory(outdated(history.published), outdated(history.held))
            for source, history in self.histories.items()
        }
        return {source: history for source, history in histories.items() if history.scored_shards}

    def _is_unsettled(self, scored: ScoredShard) -> bool:
        """Whether rows of a held version stand under another origin, as when its move has been rolled back."""
        if scored.origin in self.results.published:
            return False
        held = (hold.shards.get(str(scored.origin)) for hold in self.inventory.holds)
        return sum(length_of(own.rows) for own in held if own) < scored.counts.rows

    def _check(self, source: str) -> None:
        shard = self.results.shards[source]
        try:
            histories = self.histories_of(source)
            if histories and (
                reason := damage(self.usable[source], histories[-1].scored_shards, shard, self.is_reread(source))
            ):
                raise ShardError(shard.uri, reason)
        except ShardError as error:
            self.unreadable[source] = error
            del self.usable[source]
            self.taken.discard(self.moves.pop(source, ""))


def _incremental(case: _Candidates, limits: Gates, prune: bool, accept: bool) -> Verdict:
    results, holds = case.results, case.inventory.holds
    candidates = {
        source: scored for source, scored in case.usable.items() if scored is not results.published.get(scored.origin)
    }
    waiting = _held_without_input(case)
    statuses = {
        source: status_of(scored, case.histories_of(source), case.inventory)
        for source, scored in (candidates | waiting).items()
    }
    reopened = _reopened(case, statuses)
    before = Counts.total(scored.counts for scored in results.published.values())
    verdict = Verdict(None, Counts(), before, [], unreadable=list(case.unreadable.values()))
    still_held: dict[str, RowRanges] = defaultdict(list)
    for code, sources in _groups(statuses).items():
        counts = Counts.total(statuses[source].counts[code] for source in sources)
        hold = holds[code] if code != NEW else Hold(_now(), limits, [], {})
        if code == NEW or code in reopened or accept:
            own = limits.over(hold.gates)
            failures = [] if accept and code != NEW else gates.failed_gates(own, counts, before)
            hold = replace(hold, gates=own, failed_gates=failures)
            verdict.new = Counts.total([verdict.new, counts])
            verdict.failed_gates += failures
        if hold.failed_gates:
            shards = {}
            for source in sources:
                scored, rows = statuses[source].scored, statuses[source].rows[code]
                shards[str(scored.origin)] = HeldRows(scored.source, rows)
                still_held[source] += rows
            verdict.holds.append(replace(hold, shards=shards))

    layout = Layout(dict(case.inventory.published), holds=verdict.holds)
    for source, status in statuses.items():
        _place(layout, case, status, still_held.get(source, []))
    _remove_outdated(layout, case)
    placed = {name.origin for name in (*layout.published, *layout.parts)} if statuses else set()
    verdict.shortened = {
        one.scored.source: one.dropped
        for source, one in statuses.items()
        if one.dropped and one.scored.origin in placed and not case.is_reread(source)
    }
    verdict.added = sorted(
        one.scored.source
        for source, one in statuses.items()
        if sum(map(length_of, one.rows.values())) > length_of(still_held.get(source, []))
    )
    if prune and not case.unreadable:  # an unreadable file may be a vanished one under its new name
        vanished = [scored for scored in results.vanished() if scored.origin.source not in case.taken | waiting.keys()]
        left_out = set(results.left_out(vanished))
        pruned = [scored for scored in vanished if scored.source not in left_out]
        verdict.removed = sorted(scored.source for scored in pruned)
        layout.withdraw(name for scored in pruned for name in scored.slices)
    _keep_for_later(layout, case, prune and not case.unreadable)
    return replace(verdict, layout=layout)


def _held_without_input(case: _Candidates) -> dict[str, ScoredShard]:
    """Rows stay held while their shard cannot be read, or is only missing from this run's inputs."""
    held = {
        source: history.held[0]
        for source, history in case.histories.items()
        if history.held and history.held[0].is_finished and source not in case.usable and source not in case.taken
    }
    left_out = set(case.results.left_out([scored for source, scored in held.items() if source not in case.current]))
    return {source: scored for source, scored in held.items() if source in case.current or scored.source in left_out}


def _reopened(case: _Candidates, statuses: dict[str, RowStatus]) -> set[int]:
    """The holds that have lost a row, since it was mended or removed. What is left of them is judged again."""
    carried = {str(status.scored.origin) for status in statuses.values()}
    carried |= {str(old.origin) for source in statuses for history in case.histories_of(source) for old in history.held}
    mended = {number for status in statuses.values() for number in status.mended}
    return mended | {number for number, hold in enumerate(case.inventory.holds) if hold.shards.keys() - carried}


def _groups(statuses: dict[str, RowStatus]) -> dict[int, list[str]]:
    """By code, the shards that have such rows. Those of one code are judged together."""
    groups = grouped((code, source) for source, status in statuses.items() for code in status.rows)
    return {code: groups[code] for code in sorted(groups, key=lambda code: (code == NEW, code))}


def _place(layout: Layout, case: _Candidates, status: RowStatus, held: RowRanges) -> None:
    scored, inventory = status.scored, case.inventory
    fates = np.full(scored.counts.rows, _AS_IT_WAS, np.int8)
    for fate, runs in ((_PASSED, [run for own in status.rows.values() for run in own]), (_HELD, held)):
        for start, stop in runs:
            fates[start:stop] = fate
    # A version that brings only failed rows must not cost the shard its results.
    is_moved_or_published = scored.origin.source in case.moves or scored.origin in case.results.published
    if held and not (fates == _PASSED).any() and not is_moved_or_published:
        layout.held |= scored.slices
        return
    for history in case.histories_of(scored.origin.source):
        layout.withdraw(name for old in history.published if old.origin != scored.origin for name in old.slices)
    if not held and scored.origin not in case.results.published:
        layout.published |= scored.slices
        return
    for name, file, own in slices_of(scored, fates):
        earlier, withheld = inventory.published.get(name), int((own == _HELD).sum())
        if withheld:
            layout.held[name] = file
        if earlier and not (own == _PASSED).any() and inventory.entry(earlier).counts.rows == len(own) - withheld:
            continue
        layout.withdraw([name])
        if not withheld:
            layout.published[name] = file
        elif withheld < len(own):
            layout.parts[name] = held


def _remove_outdated(layout: Layout, case: _Candidates) -> None:
    """Copies that were put back by hand, and what 0.1.0 published a second time because a link led to it."""
    results = case.results
    final = {name.origin for name in layout.published}
    whole = {source for source, origin in case.current.items() if origin in final}
    on_disk = (one for one in results.vanished() if one.source.startswith("/"))  # and not in an earlier job's folder
    behind_links = [one for one in on_disk if files.normalize(one.source) != one.source]
    twins = defaultdict(list)
    for source in whole if behind_links else ():
        for old in (old for history in case.histories_of(source) for old in history.published):
            twins[old.origin.version].append(old)
    for scored in behind_links:
        if any(twin is not scored and continues(twin, scored, True) for twin in twins[scored.origin.version]):
            layout.withdraw(scored.slices)
    outdated = {origin for origin in final if origin.source in whole and origin != case.current[origin.source]}
    layout.withdraw(name for name in layout.published if name.origin in outdated)
    layout.damaged = {
        name: file for name, file in case.inventory.damaged.items() if name.origin.source not in whole | case.taken
    }


def _keep_for_later(layout: Layout, case: _Candidates, prune: bool) -> None:
    """What is paid for, and that a later run may finish or reuse."""

    def is_placed(name: SliceName, file: File) -> bool:
        published = layout.published.get(name)
        return name in layout.held or published == file or bool(published and case.inventory.entry(published).whole)

    def is_worth_keeping(origin: Origin) -> bool:
        if origin.fingerprint != case.results.fingerprint:
            return not prune
        if origin == case.current.get(origin.source):
            return True
        if origin.source in case.taken or origin.source in case.usable:
            return False
        return origin.source in case.current or not prune

    unpublished = case.inventory.held | case.inventory.staged
    layout.staged = {
        name: file for name, file in unpublished.items() if not is_placed(name, file) and is_worth_keeping(name.origin)
    }
    if prune:
        layout.damaged = {name: file for name, file in layout.damaged.items() if name.origin.source in case.current}


def _overwrite(case: _Candidates, limits: Gates, accept: bool) -> Verdict:
    """All or nothing, since a folder holds one system's results."""
    results, scored_shards = case.results, case.usable.values()
    new = Counts.total(scored.counts for scored in scored_shards)
    if why := next(iter(case.unreadable.values()), None) or _why_nothing_was_scored(scored_shards):
        raise UsageError(f"{why}\nThe earlier results in {results.folder} were not overwritten.")
    before = Counts.total(scored.counts for scored in results.published.values())
    refused = next((one for one in results.refusal if one.fingerprint == results.fingerprint), None)
    limits = limits.over(refused.gates) if refused else limits
    compared = _same_rows(case) if limits.max_drop is not None else None
    shards = {str(one.origin): HeldRows(one.source, [(0, one.counts.rows)]) for one in scored_shards if one.counts.rows}
    if refused and refused.shards == shards and not accept:
        hold = refused
    elif refused and accept:
        later = [source for source, one in case.usable.items() if str(one.origin) not in refused.shards]
        hold = Hold(_now(), limits, _failed_by_unpublished(case, later, limits, before), shards)
    else:
        failures = gates.failed_by_overwrite(limits, new, compared or (new, before))
        hold = Hold(_now(), limits, failures or _failed_by_unpublished(case, case.usable, limits, before), shards)
    verdict = Verdict(
        None, new, compared[1] if compared else before, [hold] * bool(hold.failed_gates), hold.failed_gates
    )
    if not hold.failed_gates:
        verdict.layout = Layout({name: file for scored in scored_shards for name, file in scored.slices.items()})
        verdict.added = sorted(scored.source for scored in scored_shards)
        verdict.removed = sorted(one.source for one in results.vanished() if one.origin.source not in case.taken)
    return verdict


def _failed_by_unpublished(case: _Candidates, sources: Collection[str], limits: Gates, before: Counts) -> list[str]:
    """Rows that are new or held must pass as on any night, or an overwrite would be a way round the gates."""
    holds = case.inventory.holds
    if limits == Gates() and not holds:
        return []
    statuses = {one: status_of(case.usable[one], case.histories_of(one), case.inventory) for one in sources}
    failures = []
    for code, members in _groups(statuses).items():
        counts = Counts.total(statuses[source].counts[code] for source in members)
        own, kind = (limits, "new") if code == NEW else (limits.over(holds[code].gates), "held")
        failures += [f"among the {kind} rows, {failure}" for failure in gates.failed_gates(own, counts, before)]
    return failures


def _why_nothing_was_scored(scored_shards: Collection[ScoredShard]) -> str | None:
    if any(scored.counts.scored for scored in scored_shards):
        return None
    rejections = (scored.summary.total.first_rejection for scored in scored_shards)
    return f"No row could be scored: {next((first.reason for first in rejections if first), 'none')}."


def _same_rows(case: _Candidates) -> tuple[Counts, Counts] | None:
    """The new system's counts and the old one's. None if they have scored no row in common."""
    pairs = [
        on_same_rows(scored, old)
        for source, scored in case.usable.items()
        for history in case.histories_of(source)[-1:]
        for old in history.published
    ]
    new, old = (Counts.total(pair[side] for pair in pairs) for side in (0, 1))
    return (new, old) if new.scored else None


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
