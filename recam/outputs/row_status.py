"""Which rows of a scoring are published already, which are held, and which are new."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recam.core.metrics import Counts
from recam.outputs.holds import Hold
from recam.outputs.inventory import Inventory, Scoring
from recam.outputs.lineage import Past, are_rough, keys_of
from recam.outputs.predictions import count, read_keys, read_slice
from recam.outputs.row_keys import Keys, Runs, length_of, matches, runs_of
from recam.outputs.slice_names import SliceName
from recam.storage.files import File

PUBLISHED, NEW = -2, -1  # any other mark is the number of a hold
Marks = NDArray[np.int32]  # one for each row of a shard


@dataclass(frozen=True)
class Standing:
    scoring: Scoring
    rows: dict[int, Runs]  # by mark, of those that are not published
    counts: dict[int, Counts]  # likewise
    mended: set[int]  # the holds that had rows in this shard which it has no longer
    dropped: int  # the published rows that it has no longer


def standing_of(scoring: Scoring, pasts: Sequence[Past], inventory: Inventory) -> Standing:
    marks = np.full(scoring.counts.rows, NEW, np.int32)
    # In the same version, rows are known by their places. So of two equal rows, the one that was held stays held.
    _mark_held(marks, scoring, inventory.holds)
    has_past = any(name in inventory.published or inventory.was_published(name) for name in scoring.slices)
    for name, file, own in slices_of(scoring, marks) if has_past else ():
        _mark_published(own, file, inventory.published.get(name), inventory.was_published(name), inventory)
    published = [old for past in pasts for old in past.published if old.origin != scoring.origin]
    held = [old for past in pasts for old in past.held if old.origin != scoring.origin]
    mended, dropped = set[int](), 0
    if len(published) == 1 and not held and scoring.identity is not None and scoring.identity == published[0].identity:
        marks[marks == NEW] = PUBLISHED
    elif published or held:
        mended, dropped = _mark_by_identity(marks, scoring, published, held, inventory.holds)
    rows = {
        mark: runs_of(np.flatnonzero(marks == mark).tolist()) for mark in set(np.unique(marks).tolist()) - {PUBLISHED}
    }
    return Standing(scoring, rows, count_by_mark(scoring, marks, rows.__contains__), mended, dropped)


def slices_of(scoring: Scoring, marks: NDArray[np.generic]) -> Iterator[tuple[SliceName, File, NDArray]]:
    """Each with its part of `marks`, which has an item for each row of `scoring`."""
    start = 0
    for name, entry in scoring.entries().items():
        stop = start + entry.counts.rows
        yield name, scoring.slices[name], marks[start:stop]
        start = stop


def count_by_mark(scoring: Scoring, marks: Marks, is_wanted: Callable[[int], bool]) -> dict[int, Counts]:
    """Only a slice whose rows have several marks is opened."""
    if len(present := np.unique(marks).tolist()) == 1:
        return {present[0]: scoring.counts} if is_wanted(present[0]) else {}
    parts = defaultdict(list)
    for _, file, own in slices_of(scoring, marks):
        present = np.unique(own).tolist()
        if len(present) == 1:
            parts[present[0]].append(scoring.read_entry(file).counts)
        elif present:
            rows, footer = read_slice(file.uri, ["row", "subtask", "label", "prediction", "probabilities"])
            rejected = [rejection.row for rejection in footer.rejections]
            mark_of = dict(zip(sorted([row["row"] for row in rows] + rejected), own.tolist(), strict=True))
            for mark in present:
                marked = (row for row in rows if mark_of[row["row"]] == mark)
                parts[mark].append(count(marked, sum(mark_of[number] == mark for number in rejected)))
    return {mark: Counts.total(own) for mark, own in parts.items() if is_wanted(mark)}


def on_same_rows(new: Scoring, old: Scoring) -> tuple[Counts, Counts]:
    """Each one's counts on the rows that both have scored, and that neither was trained on."""
    if new.identity is not None and new.identity == old.identity and not (new.counts.seen or old.counts.seen):
        return new.counts, old.counts
    ours, theirs = (keys_of(one, are_rough(new, old)) for one in (new, old))
    places = matches(ours.identities, theirs.identities)
    shared = (places >= 0) & ~ours.seen
    shared[shared] &= ~theirs.seen[places[shared]]
    their_marks = np.zeros(len(theirs.identities), np.int32)
    their_marks[places[shared]] = 1
    first, second = count_by_mark(new, shared.astype(np.int32), bool), count_by_mark(old, their_marks, bool)
    return first.get(1, Counts()), second.get(1, Counts())


def _mark_held(marks: Marks, scoring: Scoring, holds: Sequence[Hold]) -> None:
    for number, hold in enumerate(holds):
        for start, stop in own.rows if (own := hold.shards.get(str(scoring.origin))) else []:
            marks[start:stop] = number


def _mark_published(
    marks: Marks, file: File, published: File | None, was_published: bool, inventory: Inventory
) -> None:
    """Of one slice, by the published one of the same name."""
    free = np.flatnonzero(marks == NEW)
    if published == file:
        marks[:] = PUBLISHED
    elif was_published and not published:
        marks[free] = PUBLISHED
    elif published and len(free):
        rough = None in (inventory.entry(file).identity, inventory.entry(published).identity)
        ours, theirs = read_keys(file.uri, rough), read_keys(published.uri, rough)
        same = matches(ours.identities[free] ^ ours.numbers[free], theirs.identities ^ theirs.numbers) >= 0
        marks[free[same]] = PUBLISHED


def _mark_by_identity(
    marks: Marks, scoring: Scoring, published: Sequence[Scoring], held: Sequence[Scoring], holds: Sequence[Hold]
) -> tuple[set[int], int]:
    """Returns the holds that have lost a row, and the number of published rows that `scoring` has no longer."""
    rough = are_rough(scoring, *published, *held)
    pools: list[tuple[Keys, Keys, Marks]] = []
    for old in published:
        keys = keys_of(old, rough)
        pools.append((keys.identities, keys.contents, np.full(len(keys.numbers), PUBLISHED, np.int32)))
    mended = set()
    for old in held:
        keys = keys_of(old, rough)
        by_number = np.full(int(keys.numbers.max(initial=0)) + 1, NEW, np.int32)
        _mark_held(by_number, old, holds)
        own = by_number[keys.numbers]
        pools.append((keys.identities[own != NEW], keys.contents[own != NEW], own[own != NEW]))
        mended |= {
            number
            for number, hold in enumerate(holds)
            if str(old.origin) in hold.shards and (own == number).sum() < length_of(hold.shards[str(old.origin)].rows)
        }
    identities, contents, pool_marks = (np.concatenate(parts) for parts in zip(*pools, strict=True))
    ours, free = keys_of(scoring, rough), np.flatnonzero(marks == NEW)
    places = matches(ours.identities[free], identities)
    marks[free[places >= 0]] = pool_marks[places[places >= 0]]

    # A held row with another label is judged again with its hold. Any other new row must not dilute that.
    lost = np.delete(np.arange(len(pool_marks)), places[places >= 0])
    lost_held, free = lost[pool_marks[lost] != PUBLISHED], free[places < 0]
    places = matches(ours.contents[free], contents[lost_held])
    marks[free[places >= 0]] = pool_marks[lost_held[places[places >= 0]]]
    dropped = (matches(contents[pool_marks == PUBLISHED], ours.contents) < 0).sum()
    return mended | set(pool_marks[lost_held].tolist()), int(dropped)
