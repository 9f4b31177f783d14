"""From what a run has scored to the state that it commits. Workers read and write the rows, and this holds counts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from recam.core.errors import RecamError, ShardError, UsageError
from recam.core.metrics import Counts
from recam.inputs.kept import InexactColumn
from recam.outputs.arrivals import RunTasks, match_arrivals
from recam.outputs.departures import departure_task, find_remainders
from recam.outputs.kept_types import KeptTypes
from recam.outputs.log import REACH
from recam.outputs.matching import LOST, Arrival, Matched, group_of
from recam.outputs.parts import LEFT_OUT, Statuses, Writer, WriteTask, Written, files_of, rewrite, write_version
from recam.outputs.predictions import HELD_IN, PASSED, PUBLISHED_BY
from recam.outputs.results import ResultsFolder
from recam.outputs.row_keys import KEY, Keys, are_in, decode_keys, may_be_mostly_in
from recam.outputs.slices.columns import decode_schema
from recam.outputs.state import (
    PUBLISHED,
    WAITING,
    Entries,
    Entry,
    Refusal,
    Version,
    VersionId,
    describe_results,
    now,
    published_counts,
)
from recam.outputs.verdict import Placement, Rules, Verdict, judge, judge_overwrite, place


class Publication:
    """Call `prepare`, which changes nothing that a reader sees, and then `commit`."""

    verdict: Verdict

    def __init__(self, results: ResultsFolder, rules: Rules, run: str, run_tasks: RunTasks) -> None:
        self._results, self._rules, self._run, self._run_tasks = results, rules, run, run_tasks
        self._log, self._types = results.log, KeptTypes(results.row_format.keep_columns)
        self._arrivals: list[Arrival] = []
        self._found: list[Matched] = []
        self._answered = 0
        self.entries: Entries = {}
        self.unreadable: dict[str, ShardError] = {}  # by shard id
        self.added: list[str] = []  # the shards of which it publishes new rows
        self.lost: dict[str, int] = {}  # the published rows that changed shards lose
        self.moved: dict[str, int] = {}  # the published rows that leave each shard for their copies
        self.removed: list[str] = []  # the shards that are pruned
        self.without_passages: list[str] = []  # arriving shards of which no row has one
        self.mixed_columns: list[str] = []  # kept columns that are text because the shards disagree

    def prepare(self, unreadable: dict[str, ShardError]) -> None:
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
        log, results, state = self._log, self._results, self._log.state
        if hold := self.verdict.refusal:
            rows = {one.uri: matched.total.rows for one, matched in zip(self._arrivals, self._found, strict=True)}
            versions = {arrival.shard_id: arrival.input_version for arrival in self._arrivals}
            refusal = Refusal(hold, rows, versions, results.refusal.pages if results.refusal else ())
            log.commit(state=replace(state, refusals=state.refusals | {results.fingerprint: refusal}))
            return
        clears_others = results.overwrites or self._may_prune
        description = results.description | {"hardware": hardware or state.description.get("hardware", [])}
        new = replace(state, description=description, holds=self.verdict.holds)
        new = replace(new, refusals={}) if clears_others else new
        earlier = log.head.earlier
        if _published(self.entries) != _published(log.entries()):
            new, earlier = replace(new, run=self._run, time=now()), (state, *earlier)[:REACH]
        metrics = describe_results(results.folder, new, self.entries, self._answered)
        if self.unreadable:
            metrics["unreadable"] = [{"source": one.source, "reason": one.reason} for one in self.unreadable.values()]
        if vanished := sum(1 for name, entry in self.entries.items() if entry.published and name not in results.shards):
            metrics["vanished"] = vanished
        if seconds := seconds or (log.head.metrics or {}).get("seconds", {}):
            metrics["seconds"] = seconds
        log.commit_state(new, self.entries, earlier=earlier, metrics=metrics)
        results.delete_slices(self.entries, clears_others)

    def _require_whole(self, found: Sequence[Matched]) -> None:
        why = next(map(str, self.unreadable.values()), None)
        if not why and not any(matched.total.scored for matched in found):
            reasons = (matched.first_rejection.reason for matched in found if matched.first_rejection)
            why = f"No row could be scored: {next(reasons, 'none')}."
        if why:
            raise UsageError(f"{why}\nThe earlier results in {self._results.folder} were not overwritten.")

    def _write(self) -> set[str]:
        """Write the arrivals, give all published versions the same columns, and return the shards that were copied."""
        results, number = self._results, self._log.writer
        self.entries = entries = results.carried_over() if results.overwrites else dict(results.entries)
        before = _columns_of([entry.published for entry in entries.values()], self._types)
        triples = [
            (arrival, matched, self._place(arrival, matched, before))
            for arrival, matched in zip(self._arrivals, self._found, strict=True)
        ]
        replaced = {arrival.shard_id for arrival, _, placement in triples if placement.is_published}
        staying = [entry.published for name, entry in entries.items() if name not in replaced]
        schemas = [schema for _, matched, placement in triples if placement.is_published for schema in matched.schemas]
        columns = self._types.common([_columns_of(staying, self._types), *schemas])
        self.mixed_columns = sorted({*filter(None, (self._types.turned_to_text(one, [columns]) for one in schemas))})

        tasks: dict[VersionId, WriteTask] = {}
        self.added, self.lost = [], {}
        for arrival, matched, placement in triples:
            tasks |= self._enter(arrival, matched, placement, columns)
        for name, entry in entries.items():
            for role, version in entry.by_role.items():
                if (name, role) not in tasks and name not in results.damaged:
                    stored = decode_schema(version.columns)
                    wanted = columns if role == PUBLISHED else self._types.common([stored])
                    if stored != wanted:
                        tasks[name, role] = rewrite(self._log.data, entry.uri, version, wanted)

        samples = {name: [version.sample for version in entry.versions] for name, entry in entries.items()}
        for arrival, matched, _ in triples:
            samples[arrival.shard_id].append(matched.sample)
        all_samples = np.unique(decode_keys(*(sample for group in samples.values() for sample in group)))
        written = self._write_all(tasks, all_samples)
        self._answered = sum(one.answered for (_, role), one in written.items() if role == PUBLISHED)

        arrived = {arrival.shard_id for arrival in self._arrivals}
        found = {name: one.found for (name, _), one in sorted(written.items()) if name in arrived}  # the latest wins
        keys, holders = np.unique(np.concatenate([np.empty(0, KEY), *found.values()]), return_counts=True)
        copied = {
            one.shard_id for one, matched, placement in triples if matched.moved_out and not placement.is_published
        }
        for name, group in samples.items() if found else ():
            in_others = keys[holders > 1] if name in found else keys
            if any(may_be_mostly_in(sample, in_others) for sample in group):
                copied.add(name)
            elif entries[name].copied_since is not None and are_in(decode_keys(*group), in_others).any():
                copied.add(name)  # more of it may have come
        copied |= {name for name, entry in entries.items() if entry.uri in results.removed}
        for name in (name for name in copied if entries[name].copied_since is None):
            entries[name] = replace(entries[name], copied_since=number)
        return copied

    def _place(self, arrival: Arrival, matched: Matched, columns: pa.Schema) -> Placement:
        if self._results.overwrites:
            return Placement(True, None, {}, matched.fates[LOST])
        return place(arrival, matched, self.verdict, self._rules, self._types.turned_to_text(columns, matched.schemas))

    def _enter(
        self, arrival: Arrival, matched: Matched, placement: Placement, columns: pa.Schema
    ) -> dict[VersionId, WriteTask]:
        """Enter an arrival without the versions that are still to be written, and return the tasks for those."""
        name, held, overwrites = arrival.shard_id, self.verdict.held, self._results.overwrites

        def task(columns: pa.Schema, leaves_held_out: bool) -> WriteTask:
            def final(status: str) -> str:
                if (group := group_of(status)) in held:
                    return LEFT_OUT if leaves_held_out else HELD_IN + held[group]
                if status.startswith(PUBLISHED_BY) and not overwrites:
                    return status
                return PUBLISHED_BY + self._run if placement.is_published else PASSED

            statuses = Statuses(tuple(map(final, matched.statuses.names)), matched.statuses.codes)
            reusable = not (arrival.has_waited and arrival.earlier) or arrival.earlier.latest.reusable
            return WriteTask(arrival.uri, arrival.input_version, arrival.files, columns, statuses, reusable)

        entry = self.entries.get(name) or Entry(arrival.uri)
        holds_are_as_stored = all(group == PASSED or group in held for group in matched.counts)
        if arrival.has_waited and not placement.is_published and holds_are_as_stored:
            self.entries[name] = replace(entry, held=placement.held, wait=placement.wait)
            return {}
        entry = replace(entry, waiting=None, held=placement.held, wait=placement.wait, arrived=self._log.writer)
        tasks = {}
        if placement.held or not placement.is_published:
            tasks[name, WAITING] = task(self._types.common(matched.schemas), leaves_held_out=False)
        if placement.is_published:
            entry, tasks[name, PUBLISHED] = replace(entry, published=None), task(columns, leaves_held_out=True)
            if overwrites or any(group != PASSED and group not in held for group in matched.counts):
                self.added.append(arrival.uri)
            if placement.lost:
                self.lost[arrival.uri] = placement.lost
        self.entries[name] = entry
        return tasks

    def _write_all(self, tasks: dict[VersionId, WriteTask], samples: Keys | None = None) -> dict[VersionId, Written]:
        """Have the versions written, and enter them."""
        log, keep_columns = self._log, self._results.row_format.keep_columns
        undoable = {self._run, *(state.run for state in (log.state, *log.head.earlier) if state.run)}
        writer = Writer(log.data, log.writer, undoable, self._run, keep_columns)
        writer = writer if samples is None else replace(writer, samples=samples)
        stored = [file for task in tasks.values() for file in task.files]
        written = dict(
            zip(tasks, _raising(self._run_tasks(write_version, [*tasks.values()], writer, stored)), strict=True)
        )
        for (name, role), one in written.items():
            version, before = one.version, self._results.entries.get(name)
            if role == PUBLISHED and before and before.published and name not in self._results.damaged:
                # The same rows again are no publication, which a rollback would undo in place of the last real one.
                is_same = before.published.content == version.content
                version = (
                    replace(before.published, input_version=version.input_version, reusable=version.reusable)
                    if is_same
                    else version
                )
            self.entries[name] = replace(self.entries[name], **{role: version})
        return written

    def _depart(self, suspects: set[str]) -> set[str]:
        """Let rows leave the shards that have them no longer, and return the shards whose copies are still held."""
        entries, data = self.entries, self._log.data
        usable = {name: entry for name, entry in entries.items() if name not in self._results.damaged}
        copied = {name for name in suspects & usable.keys() if entries[name].copied_since is not None}
        gone = self._results.gone_among(copied)
        for name in gone:
            usable[name] = entries[name] = replace(entries[name], gone=True)
        if not (task := departure_task(usable, copied, gone, self._results.removed)):
            return set()
        stored = [file for entry in (*task.originals.values(), *task.copies) for file in files_of(data, entry.latest)]
        [(remainders, awaiting)] = _raising(self._run_tasks(find_remainders, [task], data, stored))
        tasks: dict[VersionId, WriteTask] = {}
        for (name, role), remainder in remainders.items():
            entry, version = entries[name], getattr(entries[name], role)
            if remainder.statuses:
                again = rewrite(data, entry.uri, version, decode_schema(version.columns), remainder.statuses)
                tasks[name, role] = replace(again, input_version="")
            if role == WAITING:
                held = remainder.rows_by_hold(self.verdict.holds)
                entries[name] = replace(entry, waiting=None, held=held, wait=entry.wait if remainder.statuses else None)
            else:
                entries[name] = replace(entry, published=None)
        self._write_all(tasks)
        for name in (name for name, role in remainders if role == PUBLISHED):
            before, after = (published_counts({name: entry}).scored.total() for entry in (usable[name], entries[name]))
            self.moved[entries[name].uri] = before - after
        for name in [name for name in gone if not entries[name].versions]:
            del entries[name]
        return awaiting

    @property
    def _may_prune(self) -> bool:
        """A shard that is unreadable may be a vanished one under its new name."""
        return self._rules.prune and not self.unreadable

    def _prunable(self) -> set[str]:
        """Return the shards whose results go if they are gone: all with --prune, and else those that tables dropped."""
        if self._may_prune:
            return set(self.entries)
        removed = {name for name, entry in self.entries.items() if entry.uri in self._results.removed}
        # What is held or unreadable may be meant to take the place of their rows.
        waits = any(entry.waiting and not entry.gone for name, entry in self.entries.items() if name not in removed)
        return set() if waits or self.unreadable else removed

    def _prune(self, prunable: set[str]) -> None:
        if self._results.overwrites:
            dropped = {name: entry for name, entry in self._results.entries.items() if name not in self.entries}
            self.removed = [entry.uri for entry in dropped.values() if entry.published]
        for name in self._results.gone_among(prunable & self.entries.keys()):
            entry = self.entries.pop(name)
            if entry.published and entry.uri in self._results.removed:
                self.lost[entry.uri] = entry.published.counts.scored.total()
            elif entry.published:
                self.removed.append(entry.uri)


def _published(entries: Entries) -> dict[str, Any]:
    return {name: entry.published_parts for name, entry in entries.items() if entry.published}


def _columns_of(versions: Sequence[Version | None], types: KeptTypes) -> pa.Schema:
    return types.common(map(decode_schema, dict.fromkeys(version.columns for version in versions if version)))


def _raising(outcomes: list[Any]) -> list[Any]:
    for outcome in outcomes:
        if isinstance(outcome, RecamError):
            raise outcome
    return outcomes
