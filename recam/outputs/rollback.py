"""Undoing publications. A rollback commits an earlier state, and what it withdraws waits for --accept."""

import uuid
from dataclasses import replace
from typing import Any

from recam.core.errors import RecamError, UsageError
from recam.core.formats import RESULTS_FORMAT_VERSION, Gates
from recam.outputs.copies import is_intact
from recam.outputs.log import REACH, Log
from recam.outputs.parts import files_of
from recam.outputs.state import (
    Entries,
    Hold,
    Refusal,
    State,
    Wait,
    describe_results,
    now,
    published_counts,
    published_versions,
)
from recam.outputs.verdict import WITHDRAWN
from recam.storage import files


class Rollback:
    """What undoing the publications since the run `to` would leave. Without `to`, the last one is undone."""

    def __init__(self, folder: str, log: Log, to: str | None) -> None:
        self._folder, self._log = folder, log
        self._steps = _steps_to(folder, log, to)
        self._withdrawn: dict[str, Entries] = {}  # the results of other systems, by fingerprint
        self._state, self._entries = log.state, log.entries()
        self._newest = self._entries  # of the present state's system
        for earlier in log.head.earlier[: self._steps]:
            undo = self._undo if earlier.fingerprint == self._state.fingerprint else self._undo_overwrite
            undo(earlier, log.entries(earlier.pages))
        self._metrics = describe_results(folder, self._state, self._entries)
        returning = sum(1 for name in self._entries.keys() - log.entries().keys() if self._entries[name].published)
        if vanished := (log.head.metrics or {}).get("vanished", 0) + returning:
            self._metrics["vanished"] = vanished

    def describe(self) -> dict[str, Any]:
        log, before, after = self._log, self._log.entries(), self._entries
        undone = (log.state, *log.head.earlier)[: self._steps]
        rows = [published_counts(entries).scored.total() for entries in (before, after)]
        brought = sum(
            one.published_by.get(state.run or "", 0) for one in published_versions(before) for state in undone
        )
        withdrawn = rows[0] if self._withdrawn else max(brought, rows[0] - rows[1])
        shards = {}
        for name in _changed_shards(before, after):
            versions = (entries[name].published if name in entries else None for entries in (before, after))
            counts = (version.counts.scored.total() if version else 0 for version in versions)
            shards[(before.get(name) or after[name]).uri] = dict(zip(("before", "after"), counts, strict=True))
        return {
            "format_version": RESULTS_FORMAT_VERSION,
            "output": self._folder,
            "undone": undone[-1].time,
            "runs": [state.run for state in undone],
            "rows": {"restored": rows[1] - rows[0] + withdrawn, "withdrawn": withdrawn},
            "shards": dict(sorted(shards.items())),
            "metrics": self._metrics,
        }

    def commit(self) -> None:
        log, present = self._log, {version.parts for version in published_versions(self._log.entries())}
        returning = (version for version in published_versions(self._entries) if version.parts not in present)
        stored = [file for version in returning for file in files_of(log.data, version)]
        are_intact = files.in_parallel(lambda file: is_intact(files.stat(file.uri), file.version), stored)
        if not all(are_intact):
            raise RecamError(f"{stored[are_intact.index(False)].uri} is damaged or lost, so nothing was rolled back.")
        refusals = dict(self._state.refusals)
        for fingerprint in self._withdrawn.keys() & refusals.keys():
            refusals[fingerprint] = replace(refusals[fingerprint], pages=log.store(self._withdrawn[fingerprint]))
        state, earlier = replace(self._state, refusals=refusals), log.head.earlier[self._steps :]
        log.commit_state(state, self._entries, earlier=earlier, metrics=self._metrics)

    def _undo(self, earlier: State, earlier_entries: Entries) -> None:
        state, entries, name = self._state, {}, uuid.uuid4().hex[:8]
        wait, withdrawn = Wait(now(), (WITHDRAWN,), undone=True, whatever_changes=not state.run), 0
        changed = _changed_shards(self._entries, earlier_entries)
        for shard_id in self._entries.keys() | earlier_entries.keys():
            entry, then = self._entries.get(shard_id), earlier_entries.get(shard_id)
            if then and (not entry or (shard_id in changed and entry.arrived == then.arrived)):
                entry = then  # it was pruned, lost rows to a copy, or got other columns
            elif entry and shard_id in changed:
                entry = replace(entry, published=then.published if then else None, waiting=entry.latest, wait=wait)
            assert entry
            if entry.waiting and (rows := entry.waiting.published_by.get(state.run or "")):
                entry, withdrawn = replace(entry, held=entry.held | {name: rows}), withdrawn + rows
            entries[shard_id] = entry
        # The rows that come back may have moved to the versions that now wait.
        arrivals = sorted(entry.arrived for entry in entries.values() if entry.wait is wait)[:1]
        for shard_id in changed if arrivals else ():
            if (entry := entries[shard_id]).published:
                entries[shard_id] = replace(entry, copied_since=min(arrivals[0], entry.copied_since or arrivals[0]))
        hold = Hold(wait.since, Gates(), wait.reasons, withdrawn, undone_run=state.run)
        self._state = replace(earlier, holds=earlier.holds | state.holds | {name: hold}, refusals=state.refusals)
        self._entries = entries

    def _undo_overwrite(self, earlier: State, earlier_entries: Entries) -> None:
        state, entries = self._state, self._newest
        hold = Hold(now(), Gates(), (WITHDRAWN,), undone_run=state.run or "unnamed")
        rows = {entry.uri: entry.latest.counts.rows for entry in entries.values()}
        refusal = Refusal(hold, rows, {name: entry.latest.input_version for name, entry in entries.items()})
        refusals = earlier.refusals | state.refusals | {state.fingerprint: refusal}
        refusals.pop(earlier.fingerprint, None)
        self._withdrawn[state.fingerprint] = entries
        self._state, self._entries = replace(earlier, refusals=refusals), earlier_entries
        self._newest = earlier_entries


def _changed_shards(first: Entries, second: Entries) -> set[str]:
    """Return the shards that the two states publish differently."""
    ours, theirs = (
        {(name, entry.published_parts) for name, entry in one.items() if entry.published} for one in (first, second)
    )
    return {name for name, _ in ours ^ theirs}


def _steps_to(folder: str, log: Log, to: str | None) -> int:
    if not log.head.earlier:
        raise UsageError(f"{folder} has nothing to roll back. It keeps the last {REACH} publications, until a vacuum.")
    if not to:
        return 1
    runs = {steps: state.run for steps, state in enumerate(log.head.earlier, start=1) if state.run}
    found = [steps for steps, run in runs.items() if run.startswith(to)]
    if len(found) != 1:
        choices = ", ".join(runs.values()) or "no run's results; leave --to out"
        raise UsageError(f"--to {to} names {len(found)} earlier publications, not one. It can go back to {choices}.")
    return found[0]
