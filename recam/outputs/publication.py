"""This module turns what a run has scored into the state that it commits. Only workers read and write rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recam.core.errors import RecamError, ShardError, UsageError
from recam.core.metrics import Counts
from recam.inputs.kept import InexactColumn
from recam.outputs.arrivals import RunTasks, match_arrivals
from recam.outputs.departures import DepartureTask, Remainder, departure_task, find_remainders
from recam.outputs.facts import HELD_IN, PASSED, PUBLISHED_BY
from recam.outputs.kept_types import KeptTypes
from recam.outputs.log import REACH
from recam.outputs.matching import LOST, Arrival, Matched, group_of
from recam.outputs.parts import LEFT_OUT, Statuses, Writer, WriteTask, Written, files_of, rewrite, write_version
from recam.outputs.results import ResultsFolder
from recam.outputs.row_keys import Keys, are_in, concat_keys, decode_keys, may_be_mostly_in
from recam.outputs.slices.columns import decode_schema
from recam.outputs.state import (
    PUBLISHED,
    WAITING,
    Entries,
    Entry,
    Refusal,
    VersionId,
    describe_results,
    differently_published,
    now,
    published_counts,
)
from recam.outputs.verdict import Placement, Rules, Verdict, judge, judge_overwrite, place


class _Placed(NamedTuple):
    arrival: Arrival
    matched: Matched
    placement: Placement


class Publication:
    """A `Publication` judges what a run has scored, has it written as versions, and commits the new state.

    Call `prepare`, which changes nothing that a reader sees, and then `commit`.
    """

    verdict: Verdict

    def __init__(self, results: ResultsFolder, rules: Rules, run: str, run_tasks: RunTasks) -> None:
        self._results, self._rules, self._run, self._run_tasks = results, rules, run, run_tasks
        self._log, self._types = results.log, KeptTypes(results.row_format.keep_columns)
        self._arrivals: list[Arrival] = []
        self._found: list[Matched] = []
        self._answered = 0
        self.entries: Entries = {}
        self.unreadable: dict[str, ShardError] = {}  # by shard id
        self.added: list[str] = []  # the URIs of the shards that get new published rows
        self.lost: dict[str, int] = {}  # by URI, the published rows that each shard loses
        self.moved: dict[str, int] = {}  # by URI, the published rows that leave each shard for their copies
        self.pruned: list[str] = []  # the URIs of the shards that are pruned
        self.without_passages: list[str] = []  # the URIs of the arriving shards in which no row has a passage
        self.mixed_columns: list[str] = []  # kept columns that are text because the shards disagree

    def prepare(self, unreadable: dict[str, ShardError]) -> None:
        """Prepare the publication of a run's scored shards, without changing anything that a reader sees.

        It matches their rows with the stored ones, applies the quality gates, writes the new data files, drops the rows
        that have moved or are pruned, and works out the shards' records for the next commit.
        """
        results, rules, self.unreadable = self._results, self._rules, dict(unreadable)
        before, holds = published_counts(results.entries), self._log.state.holds
        newly_gone = results.look_for_gone()
        has_cause = bool(newly_gone) or rules.accept or rules.gates.max_lost is not None
        arrivals, found = match_arrivals(results, self.unreadable, has_cause, self._run_tasks)
        if results.overwrites:
            self._require_whole(found)
            self.verdict = judge_overwrite(arrivals, found, holds, before, results.refusal, rules)
        elif arrivals or newly_gone:
            self.verdict = judge(found, holds, before, rules)
        else:
            self.verdict = Verdict(Counts(), before, holds)
        self._arrivals, self._found = arrivals, found
        self.without_passages = [
            arrival.uri
            for arrival, matched in zip(arrivals, found, strict=True)
            if not arrival.has_waited and 0 < matched.total.without_passage == matched.total.scored.total()
        ]
        if self.verdict.refusal:
            self.entries = results.entries
            return
        while True:
            try:
                copied = self._write()
                break
            except InexactColumn as column:
                if column.args[0] in self._types.inexact:
                    raise
                self._types.inexact.add(column.args[0])
        awaiting = self._depart(set(self.entries) if self._may_prune else copied | newly_gone)
        self._prune(self._prunable() - awaiting)

    def commit(self, hardware: list[dict[str, Any]], seconds: dict[str, float]) -> None:
        """Publish the prepared results by committing them to the folder's log, and delete the finished work files.

        If the quality gates refused an overwrite, only that refusal is committed.
        """
        log, results, state = self._log, self._results, self._log.state
        if hold := self.verdict.refusal:
            pairs = zip(self._arrivals, self._found, strict=True)
            rows = {arrival.uri: matched.total.rows for arrival, matched in pairs}
            versions = {arrival.shard_id: arrival.input_version for arrival in self._arrivals}
            refusal = Refusal(hold, rows, versions, results.refusal.pages if results.refusal else ())
            log.commit(state=replace(state, refusals=state.refusals | {results.fingerprint: refusal}))
            return
        clears_others = results.overwrites or self._may_prune
        description = results.description | {"hardware": hardware or state.description.get("hardware", [])}
        new = replace(state, description=description, holds=self.verdict.holds)
        if clears_others:
            new = replace(new, refusals={})
        earlier = log.head.earlier
        if differently_published(self.entries, log.entries()):
            new, earlier = replace(new, run=self._run, time=now()), log.head.states[:REACH]
        metrics = describe_results(results.folder, new, self.entries, self._answered)
        if self.unreadable:
            errors = self.unreadable.values()
            metrics["unreadable"] = [{"source": error.source, "reason": error.reason} for error in errors]
        unlisted = self.entries.keys() - results.shards.keys()
        if vanished := sum(1 for shard_id in unlisted if self.entries[shard_id].published):
            metrics["vanished"] = vanished
        if seconds := seconds or (log.head.metrics or {}).get("seconds", {}):
            metrics["seconds"] = seconds
        log.commit_state(new, self.entries, earlier=earlier, metrics=metrics)
        results.delete_slices(self.entries, clears_others)

    def _require_whole(self, found: Sequence[Matched]) -> None:
        """Raise UsageError to stop an --overwrite if an input shard is unreadable, or if no row could be scored."""
        why = next(map(str, self.unreadable.values()), None)
        if not why and not any(matched.total.scored for matched in found):
            reasons = (matched.first_rejection.reason for matched in found if matched.first_rejection)
            why = f"No row could be scored: {next(reasons, 'none')}."
        if why:
            raise UsageError(f"{why}\nThe earlier results in {self._results.folder} were not overwritten.")

    def _write(self) -> set[str]:
        """Write the incoming shards' results as data files, and update the shards' records for the next commit.

        Stored files are rewritten where needed, so that all published ones have the same columns. Return the ids of the
        shards whose rows may now be in other shards too.
        """
        results = self._results
        self.entries = results.carried_over() if results.overwrites else dict(results.entries)
        self.added, self.lost = [], {}
        placed = self._place_arrivals()
        columns = self._choose_columns(placed)
        tasks: dict[VersionId, WriteTask] = {}
        for arrival, matched, placement in placed:
            tasks |= self._enter(arrival, matched, placement, columns)
        tasks |= self._column_changes(columns)
        samples = self._samples_by_shard()
        written = self._write_all(tasks, np.unique(decode_keys(*chain.from_iterable(samples.values()))))
        self._answered = sum(result.answered for (_, role), result in written.items() if role == PUBLISHED)
        return self._mark_copied(placed, samples, written)

    def _place_arrivals(self) -> list[_Placed]:
        """Return each incoming shard with the decision whether its results are published now or held back."""
        columns, placed = self._published_columns(self.entries.values()), []
        for arrival, matched in zip(self._arrivals, self._found, strict=True):
            if self._results.overwrites:
                placement = Placement(is_published=True, wait=None, held={}, lost=matched.fates[LOST])
            else:
                text_column = self._types.turned_to_text(columns, matched.schemas)
                placement = place(arrival, matched, self.verdict, self._rules, text_column)
            placed.append(_Placed(arrival, matched, placement))
        return placed

    def _choose_columns(self, placed: Sequence[_Placed]) -> pa.Schema:
        """Return the schema of the copied input columns that all published files are to share.

        The columns that become text because the shards disagree on their type are noted in `mixed_columns`.
        """
        published = {arrival.shard_id: matched for arrival, matched, placement in placed if placement.is_published}
        staying = (entry for shard_id, entry in self.entries.items() if shard_id not in published)
        schemas = [schema for matched in published.values() for schema in matched.schemas]
        columns = self._types.common([self._published_columns(staying), *schemas])
        turned = {self._types.turned_to_text(schema, [columns]) for schema in schemas}
        self.mixed_columns = sorted(filter(None, turned))
        return columns

    def _published_columns(self, entries: Iterable[Entry]) -> pa.Schema:
        encoded = dict.fromkeys(entry.published.columns for entry in entries if entry.published)
        return self._types.common(map(decode_schema, encoded))

    def _enter(
        self, arrival: Arrival, matched: Matched, placement: Placement, columns: pa.Schema
    ) -> dict[VersionId, WriteTask]:
        """Update an incoming shard's record for the commit log, and return the tasks that write its data files.

        There is a task for the rows to publish, one for the version that is held back, both or neither. The shard is
        also noted in `added` or `lost` if it gains or loses published rows.
        """
        shard_id, held, overwrites = arrival.shard_id, self.verdict.held, self._results.overwrites

        def task(columns: pa.Schema, leaves_held_out: bool) -> WriteTask:
            def final_status(status: str) -> str:
                if (group := group_of(status)) in held:
                    return LEFT_OUT if leaves_held_out else HELD_IN + held[group]
                if status.startswith(PUBLISHED_BY) and not overwrites:
                    return status
                return PUBLISHED_BY + self._run if placement.is_published else PASSED

            statuses = Statuses(tuple(map(final_status, matched.statuses.names)), matched.statuses.codes)
            reusable = arrival.earlier.latest.reusable if arrival.has_waited and arrival.earlier else True
            return WriteTask(arrival.uri, arrival.input_version, arrival.files, columns, statuses, reusable)

        entry = self.entries.get(shard_id) or Entry(arrival.uri)
        holds_are_as_stored = all(group == PASSED or group in held for group in matched.counts)
        if arrival.has_waited and not placement.is_published and holds_are_as_stored:
            self.entries[shard_id] = replace(entry, held=placement.held, wait=placement.wait)
            return {}
        entry = replace(entry, waiting=None, held=placement.held, wait=placement.wait, arrived=self._log.writer)
        tasks = {}
        if placement.held or not placement.is_published:
            tasks[shard_id, WAITING] = task(self._types.common(matched.schemas), leaves_held_out=False)
        if placement.is_published:
            entry = replace(entry, published=None)
            tasks[shard_id, PUBLISHED] = task(columns, leaves_held_out=True)
            if overwrites or any(group != PASSED and group not in held for group in matched.counts):
                self.added.append(arrival.uri)
            if placement.lost:
                self.lost[arrival.uri] = placement.lost
        self.entries[shard_id] = entry
        return tasks

    def _column_changes(self, columns: pa.Schema) -> dict[VersionId, WriteTask]:
        """Return tasks that rewrite the stored results whose copied input columns differ from those now wanted."""
        tasks = {}
        for shard_id, entry in self.entries.items():
            for role, version in entry.by_role.items():
                stored = decode_schema(version.columns)
                wanted = columns if role == PUBLISHED else self._types.common([stored])
                if stored != wanted and shard_id not in self._results.damaged:
                    tasks[shard_id, role] = rewrite(self._log.data, entry.uri, version, wanted)
        return tasks

    def _samples_by_shard(self) -> dict[str, list[str]]:
        """Return for each shard id the encoded samples of row hashes, from its stored and its incoming results."""
        samples = {shard_id: [version.sample for version in entry.versions] for shard_id, entry in self.entries.items()}
        for arrival, matched in zip(self._arrivals, self._found, strict=True):
            samples[arrival.shard_id].append(matched.sample)
        return samples

    def _write_all(self, tasks: dict[VersionId, WriteTask], samples: Keys | None = None) -> dict[VersionId, Written]:
        """Have workers write shards' results as data files, and enter the written versions in the shards' records.

        Return each task's outcome, which also says which of the row hashes `samples` it has. A published version whose
        rows are unchanged keeps its old files.
        """
        log, results = self._log, self._results
        undoable = {self._run, *(state.run for state in log.head.states if state.run)}
        writer = Writer(log.data, log.writer, undoable, self._run, results.row_format.keep_columns)
        if samples is not None:
            writer = replace(writer, samples=samples)
        stored = [file for task in tasks.values() for file in task.files]
        outcomes = _raising(self._run_tasks(write_version, list(tasks.values()), writer, stored))
        written = dict(zip(tasks, outcomes, strict=True))
        for (shard_id, role), result in written.items():
            version = result.version
            before = results.entries[shard_id].published if shard_id in results.entries else None
            if role == PUBLISHED and before and before.content == version.content and shard_id not in results.damaged:
                # The same rows again are no publication, which a rollback would undo in place of the last real one.
                version = replace(before, input_version=version.input_version, reusable=version.reusable)
            self.entries[shard_id] = replace(self.entries[shard_id], **{role: version})
        return written

    def _mark_copied(
        self, placed: Sequence[_Placed], samples: Mapping[str, list[str]], written: Mapping[VersionId, Written]
    ) -> set[str]:
        """Mark the shards whose rows may now be in other shards too, and return their ids.

        The mark is `copied_since` in a shard's record, which has the commit from which on copies may have arrived.
        """
        copied = self._sampled_in_arrivals(samples, written)
        for arrival, matched, placement in placed:
            if matched.moved_out and not placement.is_published:
                copied.add(arrival.shard_id)
        copied |= self._dropped_by_tables()
        for shard_id in copied:
            if self.entries[shard_id].copied_since is None:
                self.entries[shard_id] = replace(self.entries[shard_id], copied_since=self._log.writer)
        return copied

    def _sampled_in_arrivals(self, samples: Mapping[str, list[str]], written: Mapping[VersionId, Written]) -> set[str]:
        """Return the ids of the shards whose rows seem to recur in other, incoming shards, going by sampled hashes."""
        arrived = {arrival.shard_id for arrival in self._arrivals}
        # WAITING sorts after PUBLISHED, so a shard's latest version wins.
        hits = {
            shard_id: written[shard_id, role].sample_hits for shard_id, role in sorted(written) if shard_id in arrived
        }
        if not hits:
            return set()
        keys, holders = np.unique(concat_keys(hits.values()), return_counts=True)
        copied = set()
        for shard_id, shard_samples in samples.items():
            in_others = keys[holders > 1] if shard_id in hits else keys
            was_copied = self.entries[shard_id].copied_since is not None
            if any(may_be_mostly_in(sample, in_others) for sample in shard_samples):
                copied.add(shard_id)
            elif was_copied and are_in(decode_keys(*shard_samples), in_others).any():
                copied.add(shard_id)  # more of a copied shard may have come
        return copied

    def _dropped_by_tables(self) -> set[str]:
        return {shard_id for shard_id, entry in self.entries.items() if entry.uri in self._results.removed}

    def _depart(self, suspects: set[str]) -> set[str]:
        """Remove from the results of the shards `suspects` the rows that have moved to other shards.

        Those are rows that the shard's input file no longer has and another shard does. They are counted in `moved`, or
        in `lost` if a table deleted them. Return the ids of the shards that keep published rows because the copies of
        those are not published yet.
        """
        if not (task := self._departure_task(suspects)):
            return set()
        data = self._log.data
        stored = [file for entry in (*task.originals.values(), *task.copies) for file in files_of(data, entry.latest)]
        [departures] = _raising(self._run_tasks(find_remainders, [task], data, stored))
        self._write_remainders(departures.remainders)
        for shard_id, original in task.originals.items():
            if deleted := departures.deleted[shard_id]:
                self.lost[original.uri] = deleted
            if moved := original.published_rows - self.entries[shard_id].published_rows - deleted:
                self.moved[original.uri] = moved
            if original.gone and not self.entries[shard_id].versions:
                del self.entries[shard_id]
        return departures.awaiting

    def _departure_task(self, suspects: set[str]) -> DepartureTask | None:
        """Return the task that finds which rows of the shards `suspects` have moved to other shards, or None.

        Only shards that are known to have copies count. Those whose input files have vanished are marked as gone.
        """
        entries, results = self.entries, self._results
        intact = entries.keys() - results.damaged
        copied = {shard_id for shard_id in suspects & intact if entries[shard_id].copied_since is not None}
        gone = results.gone_among(copied)
        for shard_id in gone:
            entries[shard_id] = replace(entries[shard_id], gone=True)
        usable = {shard_id: entry for shard_id, entry in entries.items() if shard_id in intact}
        return departure_task(usable, copied, gone, results.removed)

    def _write_remainders(self, remainders: Mapping[VersionId, Remainder]) -> None:
        """Rewrite the stored results of shards whose rows have moved elsewhere, with only the rows that remain.

        A stored version in which no row remains is dropped from its shard's record.
        """
        tasks = {}
        for (shard_id, role), remainder in remainders.items():
            entry = self.entries[shard_id]
            if remainder.statuses:
                version = entry.by_role[role]
                task = rewrite(self._log.data, entry.uri, version, decode_schema(version.columns), remainder.statuses)
                tasks[shard_id, role] = replace(task, input_version="")
            if role == WAITING:
                held, wait = remainder.rows_by_hold(self.verdict.holds), entry.wait if remainder.statuses else None
                self.entries[shard_id] = replace(entry, waiting=None, held=held, wait=wait)
            else:
                self.entries[shard_id] = replace(entry, published=None)
        self._write_all(tasks)

    @property
    def _may_prune(self) -> bool:
        """Return whether the run may remove the results of vanished input shards, as --prune asks.

        It may not while a shard is unreadable, since that may be a renamed one.
        """
        return self._rules.prune and not self.unreadable

    def _prunable(self) -> set[str]:
        """Return the ids of the shards whose results may be removed if their input files have vanished.

        With --prune that is all of them. Otherwise it is the files that a table has dropped, unless a shard that may
        replace them is held back or unreadable.
        """
        if self._may_prune:
            return set(self.entries)
        dropped = self._dropped_by_tables()
        others = (entry for shard_id, entry in self.entries.items() if shard_id not in dropped)
        # What is held or unreadable may be meant to take the place of the dropped rows.
        if self.unreadable or any(entry.waiting and not entry.gone for entry in others):
            return set()
        return dropped

    def _prune(self, prunable: set[str]) -> None:
        """Drop from the next commit the results of those `prunable` shards whose input files have vanished.

        Each that had published rows is noted in `pruned`, or in `lost` if a table dropped it.
        """
        results = self._results
        if results.overwrites:
            left_out = (entry for shard_id, entry in results.entries.items() if shard_id not in self.entries)
            self.pruned = [entry.uri for entry in left_out if entry.published]
        for shard_id in results.gone_among(prunable & self.entries.keys()):
            entry = self.entries.pop(shard_id)
            if entry.published and entry.uri in results.removed:
                self.lost[entry.uri] = self.lost.get(entry.uri, 0) + entry.published_rows
            elif entry.published:
                self.pruned.append(entry.uri)


def _raising(outcomes: list[Any]) -> list[Any]:
    """Raise the first error among the outcomes of tasks, or return them all if there is none."""
    for outcome in outcomes:
        if isinstance(outcome, RecamError):
            raise outcome
    return outcomes
