"""Matching tells which rows of an arriving shard are published already, which are held, and which are new.

A shard's rows are matched first with its own earlier rows. Those that are left are matched with the rows that other
arriving shards have lost, and with any shard of which more than half arrives. An earlier row matches at most one.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recam.core.metrics import Counts
from recam.core.records import Rejection
from recam.outputs.facts import FACTS, HELD_IN, NEW, PASSED, PUBLISHED_BY, Facts, count, is_held
from recam.outputs.parts import Statuses, files_of, read_facts, read_files
from recam.outputs.row_keys import Keys, are_in, distinct_in, is_mostly_in, matches, sample_keys
from recam.outputs.slices.columns import kept_schema
from recam.outputs.spoiled import Spoiled, find_spoiled
from recam.outputs.state import Entry
from recam.storage.files import File

LOST = "lost"


@dataclass(frozen=True)
class Arrival:
    """An `Arrival` is a whole version of a shard that awaits a verdict, because it was just scored or has waited."""

    shard_id: str
    uri: str
    input_version: str
    files: tuple[File, ...]
    earlier: Entry | None
    is_reread: bool = False  # it is the same file as before, whatever other flags or another system make of it
    has_waited: bool = False


@dataclass(frozen=True)
class MatchTask:
    """A `MatchTask` asks a worker to match some arriving shards with stored rows and with each other."""

    arrivals: tuple[Arrival, ...]
    others: tuple[Entry, ...] = ()  # shards that do not arrive, and that may share rows with those that do

    @property
    def uri(self) -> str:
        return self.arrivals[0].uri


@dataclass(frozen=True)
class Matcher:
    """A `Matcher` holds the settings that all matching tasks of one run have in common."""

    data: str  # the URI of data/
    samples: Keys  # sorted: the sampled keys of all stored shards
    withdrawn: Mapping[str, str]  # the hold of the rows that each undone run had published
    damaged: frozenset[str] = frozenset()  # the URIs of shards whose stored rows cannot be read
    compares_systems: bool = False  # in an overwrite
    removed: frozenset[str] = frozenset()  # the URIs of files that their tables have dropped
    usual_rejections: float = 0  # the published results' rejected rows for each scored one


@dataclass
class Matched:
    """A `Matched` holds the statuses and counts that matching has found for one arriving shard.

    Its rows fall into groups. A group is NEW, PASSED, or the status of one hold.
    """

    statuses: Statuses
    counts: dict[str, Counts]  # by group
    unchanged: int  # its rows that its published version has too
    fates: Counter[str]  # its published rows by the group of the row that now has their text, or LOST
    moved_out: int  # its earlier rows that only other shards have now
    missing: int  # its earlier rows that no shard has now
    spoiled: Spoiled  # the rows of a table's dropped file that its rejected rows may once have been
    relabelled: Counter[str]  # for each group with a changed label or subtask, how many rows lost their labels
    schemas: list[pa.Schema]  # of its files' kept columns
    sample: str
    sample_hits: Keys  # the stored shards' sampled keys that are among its new rows
    first_rejection: Rejection | None
    last_is_rejected: bool
    last_alone_is_new: bool
    compared: tuple[Counts, Counts] | None = None  # the new system's and the old one's, on the rows that both scored
    total: Counts = field(init=False)

    def __post_init__(self) -> None:
        self.total = Counts.total(self.counts.values())


class _EarlierRows(NamedTuple):
    """An `_EarlierRows` holds the facts of a shard's stored rows: first the published, then the others that wait."""

    rows: Facts
    published: int  # how many of the rows are published
    keys: list[Keys]  # of each version

    def is_mostly_in(self, sorted_pool: Keys) -> bool:
        return any(is_mostly_in(keys, sorted_pool) for keys in self.keys)


class _Context(NamedTuple):
    """A `_Context` holds what the shards of one task have, to tell a row that has moved from one that is lost."""

    keys: Keys  # sorted: those of the scored rows in the arrivals and in their copies
    statuses: NDArray[np.object_]  # of those rows


class _Shard:
    """A `_Shard` holds the facts of one arriving shard's rows, matched with the same shard's stored rows."""

    def __init__(self, arrival: Arrival, matcher: Matcher) -> None:
        self.arrival, self.relabelled = arrival, Counter[str]()
        self.schemas: dict[pa.Schema, None] = {}
        self.first_rejection: Rejection | None = None
        facts = []
        for rows in read_files(arrival.files):
            facts.append(rows.facts())
            self.first_rejection = self.first_rejection or next(iter(rows.footer.rejections), None)
            self.schemas[kept_schema(rows.table.schema)] = None
        self.rows = np.concatenate(facts)
        self.rows["status"] = NEW
        self.earlier = _read_earlier(arrival.earlier, matcher)
        self.places = _take_statuses(self.rows, self.earlier.rows, self.relabelled)  # of each row among the earlier
        self.is_taken = np.zeros(len(self.earlier.rows), np.bool_)  # for each earlier row, whether it was matched
        self.is_taken[self.places[self.places >= 0]] = True
        if arrival.earlier and arrival.earlier.held and arrival.uri in matcher.damaged:
            self.rows["status"] = HELD_IN + next(iter(arrival.earlier.held))  # nothing tells which rows were held


def match(task: MatchTask, matcher: Matcher) -> list[Matched]:
    """Match the rows of a task's incoming shards with stored rows, and return a summary for each shard.

    A row takes the status of its match, which is published or held back, and is new otherwise. The summary has these
    statuses, their counts, and how many earlier rows have moved or been lost.
    """
    shards = [_Shard(arrival, matcher) for arrival in task.arrivals]
    others = [_read_earlier(entry, matcher) for entry in task.others]
    present, are_removed = np.empty(0, FACTS), [entry.uri in matcher.removed for entry in task.others]
    if len(shards) > 1 or others:
        _match_across(shards, others, are_removed)
        pairs = zip(others, task.others, strict=True)
        copies = [other.rows for other, entry in pairs if _is_copy(entry, task.arrivals)]
        present = np.concatenate([*(shard.rows for shard in shards), *copies])
        present = present[present["scored"]]
        present = present[np.argsort(present["key"])]
    context = _Context(np.ascontiguousarray(present["key"]), present["status"])
    spoiled = [Spoiled()] * len(shards)
    if dropped := [other.rows[: other.published] for other in compress(others, are_removed)]:
        spoiled = find_spoiled([shard.rows for shard in shards], dropped, matcher.usual_rejections)
    return [_summarize(shard, context, loss, matcher) for shard, loss in zip(shards, spoiled, strict=True)]


def group_of(status: str) -> str:
    """Return the group in which the quality gates judge a row that has this status.

    That is PASSED for a row that any run has published, and otherwise the status itself.
    """
    return PASSED if status.startswith(PUBLISHED_BY) else status


def may_have_copies_in(original: Entry, other: Entry) -> bool:
    """Return whether the shard `other` may hold copies of the rows of the shard `original`.

    That is so if it has arrived since those rows were first seen to be copied.
    """
    return original.copied_since is not None and other.arrived >= original.copied_since and other.uri != original.uri


def _is_copy(entry: Entry, arrivals: Iterable[Arrival]) -> bool:
    return any(arrival.earlier and may_have_copies_in(arrival.earlier, entry) for arrival in arrivals)


def _read_earlier(entry: Entry | None, matcher: Matcher) -> _EarlierRows:
    """Read the hashes, labels, answers and statuses of a shard's stored rows, the published ones first.

    A row that is also in the version that awaits publication is there once, as published. A new or damaged shard gives
    no rows.
    """
    if not entry or entry.uri in matcher.damaged:
        return _EarlierRows(np.empty(0, FACTS), 0, [])
    published, waiting = (read_facts(files_of(matcher.data, version)) for version in (entry.published, entry.waiting))
    for run, hold_id in matcher.withdrawn.items():
        waiting["status"][waiting["status"] == PUBLISHED_BY + run] = HELD_IN + hold_id
    waiting = waiting[np.argsort(is_held(waiting), kind="stable")]
    unpublished = waiting[matches(waiting["identity"], published["identity"]) < 0]
    return _EarlierRows(np.concatenate([published, unpublished]), len(published), [published["key"], waiting["key"]])


def _places_in(rows: Facts, pool: Facts) -> NDArray[np.int64]:
    """Return for each row the index of its match among the stored rows `pool`, or -1 if it has none.

    A match is an identical row, or else a held-back row with the same text. Each stored row matches at most once.
    """
    places = matches(rows["identity"], pool["identity"])
    is_free = is_held(pool)
    is_free[places[places >= 0]] = False
    unmatched, free = np.flatnonzero(places < 0), np.flatnonzero(is_free)
    found = matches(rows["key"][unmatched], pool["key"][free])
    places[unmatched[found >= 0]] = free[found[found >= 0]]
    return places


def _take_statuses(rows: Facts, pool: Facts, relabelled: Counter[str]) -> NDArray[np.int64]:
    """Copy to each row the publication status of the stored row in `pool` that it matches.

    Return the matches' indices, with -1 for none. The status of each match with another label or subtask is entered in
    `relabelled`, which counts the lost labels.
    """
    places = _places_in(rows, pool)
    is_matched, earlier = places >= 0, pool[places[places >= 0]]
    rows["status"][is_matched] = earlier["status"]
    has_changed = earlier["identity"] != rows["identity"][is_matched]
    has_lost_label = (earlier["label"] >= 0) & (rows["label"][is_matched] < 0)
    relabelled.update(dict.fromkeys(earlier["status"][has_changed], 0))
    relabelled.update(earlier["status"][has_changed & has_lost_label].tolist())
    return places


def _match_across(shards: Sequence[_Shard], others: Sequence[_EarlierRows], are_removed: Sequence[bool]) -> None:
    """Match the incoming shards' still unmatched rows with stored rows that have moved or been copied to them.

    Each matched row takes the status of the stored one in place, so that it no longer counts as new.
    """
    are_new = [shard.rows["status"] == NEW for shard in shards]
    new = np.concatenate([shard.rows[is_new] for shard, is_new in zip(shards, are_new, strict=True)])
    new_keys = np.sort(new["key"])
    pools = [shard.earlier.rows[~shard.is_taken] for shard in shards]
    for shard, is_new in zip(shards, are_new, strict=True):
        # Rows that a shard has added to itself a second time are new.
        added_keys = np.sort(shard.rows["key"][is_new])
        if shard.earlier.is_mostly_in(new_keys) and not shard.earlier.is_mostly_in(added_keys):
            pools.append(shard.earlier.rows[shard.is_taken])
    for other, is_removed in zip(others, are_removed, strict=True):
        # A table rewrites a file to delete rows from it, however few are left.
        if is_removed or other.is_mostly_in(new_keys):
            pools.append(other.rows)
    pool = np.concatenate(pools)
    _take_statuses(new, pool[np.argsort(~is_held(pool), kind="stable")], shards[0].relabelled)
    ends = np.cumsum([is_new.sum() for is_new in are_new])
    for shard, is_new, statuses in zip(shards, are_new, np.split(new["status"], ends[:-1]), strict=True):
        shard.rows["status"][is_new] = statuses


def _summarize(shard: _Shard, context: _Context, spoiled: Spoiled, matcher: Matcher) -> Matched:
    """Summarize how one incoming shard's rows matched the stored rows, in a form small enough for the driver.

    The result has each row's status, the counts of new, published and held-back rows, and how many earlier rows have
    moved or been lost.
    """
    rows = shard.rows
    statuses = Statuses.pack(rows["status"].tolist())
    groups = statuses._replace(names=tuple(map(group_of, statuses.names))).unpack()
    is_new = groups == NEW
    is_unchanged = (shard.places >= 0) & (shard.places < shard.earlier.published)
    fates, has_moved = _fates(shard, context)
    return Matched(
        statuses,
        counts={group: count(rows[groups == group]) for group in set(groups.tolist())},
        unchanged=int(is_unchanged.sum()),
        fates=_count_published_fates(shard, fates),
        moved_out=int(has_moved.sum()),
        missing=int((fates == LOST).sum()),
        spoiled=spoiled,
        relabelled=shard.relabelled,
        schemas=list(shard.schemas),
        sample=sample_keys(rows["key"]),
        sample_hits=distinct_in(rows["key"][is_new], matcher.samples),
        first_rejection=shard.first_rejection,
        last_is_rejected=bool(len(rows) and not rows["scored"][-1]),
        last_alone_is_new=bool(is_new.sum() == 1 and is_new[-1]),
        compared=_compare_systems(shard, is_unchanged) if matcher.compares_systems else None,
    )


def _fates(shard: _Shard, context: _Context) -> tuple[NDArray[np.object_], NDArray[np.bool_]]:
    """Return two arrays that say what has become of each scored row that a shard had before.

    The first has the status of the row that now has its text, or LOST. The second says whether only other shards now
    have the row.
    """
    keys = shard.earlier.rows["key"][shard.earlier.rows["scored"]]
    scored = shard.rows[shard.rows["scored"]]
    scored = scored[np.argsort(is_held(scored), kind="stable")]
    fates, places = np.full(len(keys), LOST, object), matches(keys, scored["key"])
    fates[places >= 0] = scored["status"][places[places >= 0]]
    has_moved = ~are_in(keys, np.sort(scored["key"])) & are_in(keys, context.keys)
    fates[has_moved] = context.statuses[np.searchsorted(context.keys, keys[has_moved])]
    return fates, has_moved


def _count_published_fates(shard: _Shard, fates: NDArray[np.object_]) -> Counter[str]:
    published = shard.earlier.rows["scored"][: shard.earlier.published].sum()
    counts, entry = Counter(map(group_of, fates[:published].tolist())), shard.arrival.earlier
    if shard.arrival.is_reread and entry:
        # Other flags may make other texts of the same file, so only a smaller number of rows shows a loss.
        counts[LOST] = min(counts[LOST], max(0, entry.published_rows - int(shard.rows["scored"].sum())))
    return counts


def _compare_systems(shard: _Shard, is_unchanged: NDArray[np.bool_]) -> tuple[Counts, Counts]:
    """Return the accuracy counts of a new system and of the old one that it would replace, on one shard.

    Only the unchanged rows count that neither system was trained on.
    """
    new, old = shard.rows[is_unchanged], shard.earlier.rows[shard.places[is_unchanged]]
    is_fair = new["scored"] & ~new["seen"] & ~old["seen"]
    return count(new[is_fair]), count(old[is_fair])
