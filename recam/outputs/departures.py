"""A stored row departs from a shard once the shard has it no longer, and another shard has a stored copy of it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recam.outputs.facts import HELD_IN, PUBLISHED_BY, Facts
from recam.outputs.parts import LEFT_OUT, Statuses, files_of, read_facts, read_keys
from recam.outputs.row_keys import Keys, are_in, concat_keys, is_mostly_in, matches
from recam.outputs.state import PUBLISHED, WAITING, Entries, Entry, Hold, Version, VersionId


@dataclass(frozen=True)
class DepartureTask:
    """A `DepartureTask` asks a worker which rows of the shards `originals` are now in the shards `copies`."""

    originals: Entries  # each shard is gone, or has a version that waits
    copies: tuple[Entry, ...]
    removed: Collection[str]  # the URIs of files that their tables have dropped

    @property
    def uri(self) -> str:
        return next(iter(self.originals.values())).uri


@dataclass(frozen=True)
class Remainder:
    """A `Remainder` describes the rows that stay in a version after others have left it for their copies."""

    statuses: Statuses | None  # None if no scored row is left, and its rejected rows then go too
    rows: dict[str, int]  # by status

    def rows_by_hold(self, holds: Mapping[str, Hold]) -> dict[str, int]:
        """Return how many of a shard's remaining rows are in each hold, a group of rows kept from publication.

        A hold that a rollback made also counts the rows that the undone run had published. Empty holds are left out.
        """
        statuses = {hold_id: (HELD_IN + hold_id, f"{PUBLISHED_BY}{hold.undone_run}") for hold_id, hold in holds.items()}
        counts = {hold_id: sum(self.rows.get(status, 0) for status in held) for hold_id, held in statuses.items()}
        return {hold_id: rows for hold_id, rows in counts.items() if rows}


class Departures(NamedTuple):
    remainders: dict[VersionId, Remainder]  # of the versions that rows leave
    awaiting: set[str]  # the shards with published rows whose copies are not published yet
    deleted: Counter[str]  # by shard id, the leaving rows that a table has deleted, though an identical row is left


def departure_task(
    entries: Entries, copied: Collection[str], gone: Collection[str], removed: Collection[str]
) -> DepartureTask | None:
    """Return a task that searches newer shards for the rows of `copied` shards that are gone or have changed.

    Return None if no such shard exists, or if no shard has arrived since the copies were first noticed.
    """

    def is_outdated(entry: Entry) -> bool:
        return bool(entry.published and entry.published.input_version != entry.latest.input_version)

    originals = {
        shard_id: entries[shard_id] for shard_id in sorted(copied) if shard_id in gone or is_outdated(entries[shard_id])
    }
    if not originals:
        return None
    since = min(entry.copied_since or 0 for entry in originals.values())
    copies = tuple(entry for shard_id, entry in entries.items() if shard_id not in gone and entry.arrived >= since)
    return DepartureTask(originals, copies, removed) if copies else None


def find_remainders(task: DepartureTask, data: str) -> Departures:
    """Find the stored rows that have moved from their shards to others, and return what stays in each shard.

    The result also names the shards whose rows' copies are not published yet, and counts the rows that a table has
    deleted. A published row leaves only for a published copy. A vanished shard that is in no table loses rows only if
    more than half of them were copied.
    """
    rows = {
        (shard_id, role): read_facts(files_of(data, version))
        for shard_id, entry in task.originals.items()
        for role, version in entry.by_role.items()
    }
    pools = _copied_keys(task.copies, np.unique(concat_keys(facts["key"] for facts in rows.values())), data)
    remainders, awaiting, rewritten = {}, set(), {}
    for (shard_id, role), facts in rows.items():
        original, keys = task.originals[shard_id], facts["key"]
        leaves = are_in(keys, pools[role])
        if (are_in(keys, pools[WAITING]) & ~leaves).any():
            awaiting.add(shard_id)
        if not original.gone:
            leaves &= ~are_in(keys, np.sort(rows[shard_id, WAITING]["key"]))
        elif original.uri not in task.removed:
            version_keys = (rows[shard_id, either_role]["key"] for either_role in original.by_role)
            if not any(is_mostly_in(all_keys, pools[WAITING]) for all_keys in version_keys):
                continue
        if leaves.any():
            facts["status"][leaves] = LEFT_OUT
            remainders[shard_id, role] = _remainder(facts)
            if role == PUBLISHED and original.uri in task.removed:
                rewritten[shard_id] = keys[leaves & facts["scored"]]
    return Departures(remainders, awaiting, _count_unmatched(rewritten, pools[WAITING]))


def _copied_keys(copies: Iterable[Entry], wanted: Keys, data: str) -> dict[str, Keys]:
    """Return which of the `wanted` row hashes occur in the given shards, as two sorted arrays.

    The array under WAITING has all that the shards now have, and the one under PUBLISHED only those that are published
    too.
    """

    def wanted_keys(version: Version | None) -> Keys:
        keys = read_keys(files_of(data, version))
        return np.sort(keys[are_in(keys, wanted)])

    found: dict[str, list[Keys]] = {PUBLISHED: [], WAITING: []}
    for entry in copies:
        latest = wanted_keys(entry.latest)
        published = wanted_keys(entry.published) if entry.waiting else latest
        found[WAITING].append(latest)
        found[PUBLISHED].append(published[are_in(published, latest)])
    return {role: np.sort(concat_keys(keys)) for role, keys in found.items()}


def _count_unmatched(keys: Mapping[str, Keys], pool: Keys) -> Counter[str]:
    """Count for each shard its row hashes that find no equal in `pool`, where each of the pool's serves once."""
    shard_ids = np.repeat(np.array(list(keys), object), [len(shard_keys) for shard_keys in keys.values()])
    return Counter(shard_ids[matches(concat_keys(keys.values()), pool) < 0].tolist())


def _remainder(facts: Facts) -> Remainder:
    if not (facts["scored"] & (facts["status"] != LEFT_OUT)).any():
        return Remainder(None, {})
    statuses = facts["status"].tolist()
    return Remainder(Statuses.pack(statuses), dict(Counter(statuses)))
