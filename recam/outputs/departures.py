"""Finding the rows that leave a shard because it has them no longer, and a copy of them is stored in another."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from recam.outputs.parts import LEFT_OUT, Statuses, files_of, read_facts, read_keys
from recam.outputs.predictions import HELD_IN, PUBLISHED_BY, Facts
from recam.outputs.row_keys import Keys, are_in, is_mostly_in
from recam.outputs.state import PUBLISHED, WAITING, Entries, Entry, Hold, Version, VersionId


@dataclass(frozen=True)
class DepartureTask:
    originals: Entries  # each is gone, or has a version that waits
    copies: tuple[Entry, ...]
    removed: Collection[str]  # the URIs of files that their tables have dropped

    @property
    def uri(self) -> str:
        return next(iter(self.originals.values())).uri


@dataclass(frozen=True)
class Remainder:
    """What is left of a version that rows leave."""

    statuses: Statuses | None  # None if no scored row is left, and its rejected rows then go too
    rows: dict[str, int]  # by status

    def rows_by_hold(self, holds: Mapping[str, Hold]) -> dict[str, int]:
        statuses = {name: (HELD_IN + name, f"{PUBLISHED_BY}{hold.undone_run}") for name, hold in holds.items()}
        counts = {name: sum(self.rows.get(status, 0) for status in both) for name, both in statuses.items()}
        return {name: rows for name, rows in counts.items() if rows}


def departure_task(
    entries: Entries, copied: Collection[str], gone: Collection[str], removed: Collection[str]
) -> DepartureTask | None:
    """Return the search for the rows of the shards `copied`, among the shards that have arrived since."""

    def is_outdated(entry: Entry) -> bool:
        return bool(entry.published and entry.published.input_version != entry.latest.input_version)

    originals = {name: entries[name] for name in sorted(copied) if name in gone or is_outdated(entries[name])}
    if not originals:
        return None
    since = min(entry.copied_since or 0 for entry in originals.values())
    copies = tuple(entry for name, entry in entries.items() if name not in gone and entry.arrived >= since)
    return DepartureTask(originals, copies, removed) if copies else None


def find_remainders(task: DepartureTask, data: str) -> tuple[dict[VersionId, Remainder], set[str]]:
    """Return the versions that rows leave, and the shards with published rows whose copies are not published yet.

    A published row leaves only for a published copy. A gone shard outside a table needs the rule of half.
    """
    rows = {
        (name, role): read_facts(files_of(data, version))
        for name, entry in task.originals.items()
        for role, version in entry.by_role.items()
    }
    wanted = np.unique(np.concatenate([facts["key"] for facts in rows.values()]))

    def wanted_keys(version: Version | None) -> Keys:
        keys = read_keys(files_of(data, version) if version else ())
        return np.sort(keys[are_in(keys, wanted)])

    copies: dict[str, list[Keys]] = {PUBLISHED: [], WAITING: []}
    for entry in task.copies:
        latest = wanted_keys(entry.latest)
        published = wanted_keys(entry.published) if entry.waiting else latest
        copies[WAITING].append(latest)
        copies[PUBLISHED].append(published[are_in(published, latest)])
    pools = {role: np.sort(np.concatenate(keys)) for role, keys in copies.items()}

    remainders, awaiting = {}, set()
    for (name, role), facts in rows.items():
        keys = facts["key"]
        leaves = are_in(keys, pools[role])
        if (are_in(keys, pools[WAITING]) & ~leaves).any():
            awaiting.add(name)
        if not task.originals[name].gone:
            leaves &= ~are_in(keys, np.sort(rows[name, WAITING]["key"]))
        elif task.originals[name].uri not in task.removed:
            leaves &= any(is_mostly_in(rows[name, one]["key"], pools[WAITING]) for one in task.originals[name].by_role)
        if leaves.any():
            facts["status"][leaves] = LEFT_OUT
            remainders[name, role] = _remainder(facts)
    return remainders, awaiting


def _remainder(facts: Facts) -> Remainder:
    if not (facts["scored"] & (facts["status"] != LEFT_OUT)).any():
        return Remainder(None, {})
    statuses = facts["status"].tolist()
    return Remainder(Statuses.pack(statuses), dict(Counter(statuses)))
