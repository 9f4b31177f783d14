"""A rollback undoes publications by committing an earlier state. What it withdraws waits for --accept."""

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
    differently_published,
    now,
    published_counts,
    published_versions,
)
from recam.outputs.verdict import WITHDRAWN
from recam.storage import files


class Rollback:
    """A `Rollback` plans, describes and commits the undoing of the last publication, or of all since the run `to`."""

    def __init__(self, folder: str, log: Log, to: str | None) -> None:
        self._folder, self._log = folder, log
        self._steps = _steps_to(folder, log, to)
        self._withdrawn: dict[str, Entries] = {}  # the results of other systems, by fingerprint
        self._state, self._entries = log.state, log.entries()
        self._newest = self._entries  # the latest entries of the system that `_state` has
        for earlier in log.head.earlier[: self._steps]:
            undo = self._undo if earlier.fingerprint == self._state.fingerprint else self._undo_overwrite
            undo(earlier, log.entries(earlier.pages))
        self._metrics = describe_results(folder, self._state, self._entries)
        pruned = self._entries.keys() - log.entries().keys()
        returning = sum(1 for shard_id in pruned if self._entries[shard_id].published)
        if vanished := (log.head.metrics or {}).get("vanished", 0) + returning:
            self._metrics["vanished"] = vanished

    def describe(self) -> dict[str, Any]:
        """Return a report of the planned rollback: the runs that it undoes, and the rows it withdraws and restores.

        It also has each changed shard's row counts before and after, and the resulting metrics.
        """
        before, after = self._log.entries(), self._entries
        undone = self._log.head.states[: self._steps]
        rows_before, rows_after = (published_counts(entries).scored.total() for entries in (before, after))
        brought = sum(
            version.published_by.get(state.run or "", 0) for version in published_versions(before) for state in undone
        )
        withdrawn = rows_before if self._withdrawn else max(brought, rows_before - rows_after)
        shards = {}
        for shard_id in differently_published(before, after):
            shards[(before.get(shard_id) or after[shard_id]).uri] = {
                "before": before[shard_id].published_rows if shard_id in before else 0,
                "after": after[shard_id].published_rows if shard_id in after else 0,
            }
        return {
            "format_version": RESULTS_FORMAT_VERSION,
            "output": self._folder,
            "undone": undone[-1].time,
            "runs": [state.run for state in undone],
            "rows": {"restored": rows_after - rows_before + withdrawn, "withdrawn": withdrawn},
            "shards": dict(sorted(shards.items())),
            "metrics": self._metrics,
        }

    def commit(self) -> None:
        """Carry out the rollback, by committing the earlier state of the results to the folder's log.

        If a file that it would bring back is damaged or lost, it raises RecamError and changes nothing.
        """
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
        """Work out, in memory, the state of the results after undoing one publication that kept the same settings.

        Each changed shard gets its earlier published rows back. The withdrawn rows stay stored, and are held back until
        --accept.
        """
        state, entries, hold_id = self._state, {}, uuid.uuid4().hex[:8]
        wait, withdrawn = Wait(now(), (WITHDRAWN,), undone=True, whatever_changes=not state.run), 0
        changed = differently_published(self._entries, earlier_entries)
        for shard_id in self._entries.keys() | earlier_entries.keys():
            entry, earlier_entry = self._entries.get(shard_id), earlier_entries.get(shard_id)
            if earlier_entry and (not entry or (shard_id in changed and entry.arrived == earlier_entry.arrived)):
                entry = earlier_entry  # it was pruned, lost rows to a copy, or got other columns
            elif entry and shard_id in changed:
                published = earlier_entry.published if earlier_entry else None
                entry = replace(entry, published=published, waiting=entry.latest, wait=wait)
            assert entry
            if entry.waiting and (rows := entry.waiting.published_by.get(state.run or "")):
                entry = replace(entry, held=entry.held | {hold_id: rows})
                withdrawn += rows
            entries[shard_id] = entry
        # The rows that come back may have moved to the versions that now wait.
        since = min((entry.arrived for entry in entries.values() if entry.wait is wait), default=None)
        for shard_id in changed:
            entry = entries[shard_id]
            if since is not None and entry.published:
                entries[shard_id] = replace(entry, copied_since=min(since, entry.copied_since or since))
        hold = Hold(wait.since, Gates(), wait.reasons, withdrawn, undone_run=state.run)
        self._state = replace(earlier, holds=earlier.holds | state.holds | {hold_id: hold}, refusals=state.refusals)
        self._entries = entries

    def _undo_overwrite(self, earlier: State, earlier_entries: Entries) -> None:
        """Work out, in memory, the state of the results after undoing an --overwrite that changed the settings.

        The earlier results come back. The withdrawn ones are recorded as a refused overwrite, which --accept can
        publish again.
        """
        state, entries = self._state, self._newest
        hold = Hold(now(), Gates(), (WITHDRAWN,), undone_run=state.run or "unnamed")
        rows = {entry.uri: entry.latest.counts.rows for entry in entries.values()}
        refusal = Refusal(hold, rows, {shard_id: entry.latest.input_version for shard_id, entry in entries.items()})
        refusals = earlier.refusals | state.refusals | {state.fingerprint: refusal}
        refusals.pop(earlier.fingerprint, None)
        self._withdrawn[state.fingerprint] = entries
        self._state, self._entries = replace(earlier, refusals=refusals), earlier_entries
        self._newest = earlier_entries


def _steps_to(folder: str, log: Log, to: str | None) -> int:
    """Return how many publications must be undone to reach the run whose id starts with `to`, or 1 without `to`."""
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
