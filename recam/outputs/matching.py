"""Telling which rows of an arriving shard are published already, which are held, and which are new.

A shard's rows are matched first with its own earlier rows. Those that are left are matched with the rows that other
arriving shards have lost, and with any shard of which more than half arrives. An earlier row matches at most one.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recam.core.metrics import Counts
from recam.core.records import Rejection
from recam.outputs.parts import Statuses, files_of, read_facts, read_groups
from recam.outputs.predictions import FACTS, HELD_IN, NEW, PASSED, PUBLISHED_BY, Facts, count
from recam.outputs.row_keys import Keys, are_in, is_mostly_in, matches, sample_keys
from recam.outputs.slices.columns import kept_schema
from recam.outputs.state import Entry, Version
from recam.storage.files import File

LOST = "lost"


@dataclass(frozen=True)
class Arrival:
    """A whole version of a shard that awaits a verdict: one that was just scored, or one that has waited."""

    shard_id: str
    uri: str
    input_version: str
    files: tuple[File, ...]
    earlier: Entry | None
    is_reread: bool = False  # it is the same file as before, whatever other flags or another system make of it
    has_waited: bool = False


@dataclass(frozen=True)
class MatchTask:
    arrivals: tuple[Arrival, ...]
    others: tuple[Entry, ...] = ()  # shards that do not arrive, and that may share rows with those that do

    @property
    def uri(self) -> str:
        return self.arrivals[0].uri


@dataclass(frozen=True)
class Matcher:
    """What holds for all tasks of one run."""

    data: str  # the folder
    samples: Keys  # sorted: those of all earlier shards
    withdrawn: Mapping[str, str]  # the hold of the rows that each undone run had published
    damaged: frozenset[str] = frozenset()  # the URIs of shards whose stored rows cannot be read
    compares: bool = False  # two systems
    removed: frozenset[str] = frozenset()  # the URIs of files that their tables have dropped


@dataclass
class Matched:
    """What was found of one arrival. A group of rows is NEW, PASSED, or the status of one hold."""

    statuses: Statuses
    counts: dict[str, Counts]  # by group
    unchanged: int  # its rows that its published version has too
    fates: Counter[str]  # its published rows by the group of the row that now has their text, or LOST
    moved_out: int  # its earlier rows that only other shards have now
    missing: int  # its earlier rows that no shard has now
    spoiled: int  # if a table has dropped files: its rejected rows that no other shard has published
    relabelled: Counter[str]  # the groups with rows that have another label or subtask, and how many have none now
    schemas: list[pa.Schema]  # of its files' kept columns
    sample: str
    found: Keys  # the earlier shards' samples that are among its new rows
    first_rejection: Rejection | None
    last_is_rejected: bool
    last_alone_is_new: bool
    compared: tuple[Counts, Counts] | None = None  # the new system's and the old one's, on the rows that both scored
    total: Counts = field(init=False)

    def __post_init__(self) -> None:
        self.total = Counts.total(self.counts.values())


class _Stored(NamedTuple):
    """A shard's stored rows: first the published, and then the others that wait."""

    rows: Facts
    published: int
    keys: list[Keys]  # of each version

    def is_mostly_in(self, sorted_pool: Keys) -> bool:
        return any(is_mostly_in(keys, sorted_pool) for keys in self.keys)


class _Shard:
    """The rows of one arrival, matched with its own stored ones."""

    def __init__(self, arrival: Arrival, matcher: Matcher) -> None:
        self.arrival, self.relabelled = arrival, Counter[str]()
        self.schemas: dict[pa.Schema, None] = {}
        self.first_rejection: Rejection | None = None
        facts = []
        for rows in (rows for group in read_groups(arrival.files) for rows in group):
            facts.append(rows.facts())
            self.first_rejection = self.first_rejection or next(iter(rows.footer.rejections), None)
            self.schemas[kept_schema(rows.table.schema)] = None
        self.rows = np.concatenate(facts)
        self.rows["status"] = NEW
        self.stored = _read_stored(arrival.earlier, matcher)
        self.earlier, self.published = self.stored.rows, self.stored.published
        self.places = _take_statuses(self.rows, self.earlier, self.relabelled)
        self.is_taken = np.zeros(len(self.earlier), np.bool_)
        self.is_taken[self.places[self.places >= 0]] = True
        if arrival.earlier and arrival.earlier.held and arrival.uri in matcher.damaged:
            self.rows["status"] = HELD_IN + next(iter(arrival.earlier.held))  # nothing tells which rows were held


def match(task: MatchTask, matcher: Matcher) -> list[Matched]:
    shards = [_Shard(arrival, matcher) for arrival in task.arrivals]
    elsewhere, others = np.empty(0, FACTS), [_read_stored(entry, matcher) for entry in task.others]
    if len(shards) > 1 or task.others:
        _match_across(shards, others, [entry.uri in matcher.removed for entry in task.others])
        present = [one.rows for one, entry in zip(others, task.others, strict=True) if _is_copy(entry, task.arrivals)]
        elsewhere = np.concatenate([*(shard.rows for shard in shards), *present])
        elsewhere = elsewhere[elsewhere["scored"]]
        elsewhere = elsewhere[np.argsort(elsewhere["key"])]
    keys = np.ascontiguousarray(elsewhere["key"])
    published = np.sort(np.concatenate([keys[:0], *(other.rows["key"][: other.published] for other in others)]))
    return [_summarize(shard, keys, elsewhere["status"], published, matcher) for shard in shards]


def group_of(status: str) -> str:
    return PASSED if status.startswith(PUBLISHED_BY) else status


def may_have_copies_in(original: Entry, other: Entry) -> bool:
    return original.copied_since is not None and other.arrived >= original.copied_since and other.uri != original.uri


def _is_copy(entry: Entry, arrivals: Iterable[Arrival]) -> bool:
    return any(arrival.earlier and may_have_copies_in(arrival.earlier, entry) for arrival in arrivals)


def _read_stored(entry: Entry | None, matcher: Matcher) -> _Stored:
    def read(version: Version | None) -> Facts:
        return read_facts(files_of(matcher.data, version) if version else ())

    if not entry or entry.uri in matcher.damaged:
        return _Stored(read(None), 0, [])
    published, waiting = read(entry.published), read(entry.waiting)
    for run, hold in matcher.withdrawn.items():
        waiting["status"][waiting["status"] == PUBLISHED_BY + run] = HELD_IN + hold
    waiting = waiting[np.argsort(_is_held(waiting), kind="stable")]
    unpublished = waiting[matches(waiting["identity"], published["identity"]) < 0]
    return _Stored(np.concatenate([published, unpublished]), len(published), [published["key"], waiting["key"]])


def _is_held(rows: Facts) -> NDArray[np.bool_]:
    return np.fromiter((status.startswith(HELD_IN) for status in rows["status"].tolist()), np.bool_, len(rows))


def _places_in(rows: Facts, pool: Facts) -> NDArray[np.int64]:
    """Return for each row the place in `pool` of the same row, or else of a held one with its text, or else -1."""
    places = matches(rows["identity"], pool["identity"])
    is_free = _is_held(pool)
    is_free[places[places >= 0]] = False
    unmatched, free = np.flatnonzero(places < 0), np.flatnonzero(is_free)
    found = matches(rows["key"][unmatched], pool["key"][free])
    places[unmatched[found >= 0]] = free[found[found >= 0]]
    return places


def _take_statuses(rows: Facts, pool: Facts, relabelled: Counter[str]) -> NDArray[np.int64]:
    places = _places_in(rows, pool)
    is_matched, earlier = places >= 0, pool[places[places >= 0]]
    rows["status"][is_matched] = earlier["status"]
    has_changed = earlier["identity"] != rows["identity"][is_matched]
    has_lost_label = (earlier["label"] >= 0) & (rows["label"][is_matched] < 0)
    for status, is_lost in zip(earlier["status"][has_changed], has_lost_label[has_changed].tolist(), strict=True):
        relabelled[status] += is_lost
    return places


def _match_across(shards: Sequence[_Shard], others: Sequence[_Stored], are_removed: Sequence[bool]) -> None:
    are_new = [shard.rows["status"] == NEW for shard in shards]
    new = np.concatenate([shard.rows[is_new] for shard, is_new in zip(shards, are_new, strict=True)])
    new_keys = np.sort(new["key"])
    pools = [shard.earlier[~shard.is_taken] for shard in shards]
    for shard in shards:
        # Rows that a shard has added to itself a second time are new.
        own_new = np.sort(shard.rows["key"][shard.rows["status"] == NEW])
        if shard.stored.is_mostly_in(new_keys) and not shard.stored.is_mostly_in(own_new):
            pools.append(shard.earlier[shard.is_taken])
    # A table rewrites a file to delete rows from it, however few are left.
    pools += [
        one.rows
        for one, is_removed in zip(others, are_removed, strict=True)
        if is_removed or one.is_mostly_in(new_keys)
    ]
    pool = np.concatenate(pools)
    _take_statuses(new, pool[np.argsort(~_is_held(pool), kind="stable")], shards[0].relabelled)
    ends = np.cumsum([is_new.sum() for is_new in are_new])
    for shard, is_new, statuses in zip(shards, are_new, np.split(new["status"], ends[:-1]), strict=True):
        shard.rows["status"][is_new] = statuses


def _summarize(
    shard: _Shard, keys_elsewhere: Keys, statuses_elsewhere: NDArray, published_keys: Keys, matcher: Matcher
) -> Matched:
    rows, entry = shard.rows, shard.arrival.earlier
    statuses = Statuses.pack(rows["status"].tolist())
    groups = statuses._replace(names=tuple(map(group_of, statuses.names))).unpack()
    counts = {group: count(rows[groups == group]) for group in set(groups.tolist())}

    scored, earlier = rows[rows["scored"]], shard.earlier[shard.earlier["scored"]]
    scored = scored[np.argsort(_is_held(scored), kind="stable")]
    fates, places = np.full(len(earlier), LOST, object), matches(earlier["key"], scored["key"])
    fates[places >= 0] = scored["status"][places[places >= 0]]
    has_moved = ~are_in(earlier["key"], np.sort(scored["key"])) & are_in(earlier["key"], keys_elsewhere)
    fates[has_moved] = statuses_elsewhere[np.searchsorted(keys_elsewhere, earlier["key"][has_moved])]
    published_fates = Counter(map(group_of, fates[: shard.earlier["scored"][: shard.published].sum()].tolist()))
    if shard.arrival.is_reread and entry and entry.published:  # its texts may read otherwise, so only numbers tell
        published_fates[LOST] = min(published_fates[LOST], max(0, entry.published.counts.scored.total() - len(scored)))

    is_unchanged, is_new = (shard.places >= 0) & (shard.places < shard.published), groups == NEW
    compared = None
    if matcher.compares:
        ours, theirs = rows[is_unchanged], shard.earlier[shard.places[is_unchanged]]
        is_fair = ours["scored"] & ~ours["seen"] & ~theirs["seen"]
        compared = count(ours[is_fair]), count(theirs[is_fair])
    return Matched(
        statuses,
        counts,
        unchanged=int(is_unchanged.sum()),
        fates=published_fates,
        moved_out=int(has_moved.sum()),
        missing=int((fates == LOST).sum()),
        spoiled=int((~rows["scored"] & ~are_in(rows["key"], published_keys)).sum()) if matcher.removed else 0,
        relabelled=shard.relabelled,
        schemas=list(shard.schemas),
        sample=sample_keys(rows["key"]),
        found=np.unique(rows["key"][is_new & are_in(rows["key"], matcher.samples)]),
        first_rejection=shard.first_rejection,
        last_is_rejected=bool(len(rows) and not rows["scored"][-1]),
        last_alone_is_new=bool(is_new.sum() == 1 and is_new[-1]),
        compared=compared,
    )
