"""Which rows of a scored shard are published already, which are held, and which are new."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recam.core.metrics import Counts
from recam.outputs.holds import Hold
from recam.outputs.inventory import Inventory, ScoredShard
from recam.outputs.lineage import ShardHistory, are_rough, row_keys_of
from recam.outputs.predictions import count, read_keys, read_slice
from recam.outputs.row_keys import Keys, RowRanges, length_of, matches, ranges_of
from recam.outputs.slices.names import SliceName
from recam.storage.files import File

PUBLISHED, NEW = -2, -1  # any other code is the number of a hold
StatusCodes = NDArray[np.int32]  # one for each row of a shard


@dataclass(frozen=True)
class RowStatus:
    scored: ScoredShard
    rows: dict[int, RowRanges]  # by code, of those that are not published
    counts: dict[int, Counts]  # by code
    mended: set[int]  # the holds that had rows in this shard which it has no longer
    dropped: int  # the published rows that it has no longer


def status_of(scored: ScoredShard, histories: Sequence[ShardHistory], inventory: Inventory) -> RowStatus:
    codes = np.full(scored.counts.rows, NEW, np.int32)
    # In the same version, rows are known by their places. So of two equal rows, the one that was held stays held.
    _mark_held(codes, scored, inventory.holds)
    has_past = any(name in inventory.published or inventory.was_published(name) for name in scored.slices)
    for name, file, own in slices_of(scored, codes) if has_past else ():
        _mark_published(own, name, file, inventory)
    published = [old for history in histories for old in history.published if old.origin != scored.origin]
    held = [old for history in histories for old in history.held if old.origin != scored.origin]
    mended, dropped = set[int](), 0
    if len(published) == 1 and not held and scored.identity is not None and scored.identity == published[0].identity:
        codes[codes == NEW] = PUBLISHED
    elif published or held:
        mended, dropped = _mark_by_identity(codes, scored, published, held, inventory.holds)
    unpublished = set(np.unique(codes).tolist()) - {PUBLISHED}
    rows = {code: ranges_of(np.flatnonzero(codes == code).tolist()) for code in unpublished}
    return RowStatus(scored, rows, count_by_code(scored, codes), mended, dropped)


def slices_of(scored: ScoredShard, codes: NDArray[np.generic]) -> Iterator[tuple[SliceName, File, NDArray]]:
    """Each with its part of `codes`, which has an item for each row of `scored`."""
    start = 0
    for name, entry in scored.entries().items():
        stop = start + entry.counts.rows
        yield name, scored.slices[name], codes[start:stop]
        start = stop


def count_by_code(scored: ScoredShard, codes: StatusCodes) -> dict[int, Counts]:
    """Only a slice whose rows have several codes is opened."""
    if len(present := np.unique(codes).tolist()) == 1:
        return {present[0]: scored.counts}
    parts = defaultdict(list)
    for _, file, own in slices_of(scored, codes):
        present = np.unique(own).tolist()
        if len(present) == 1:
            parts[present[0]].append(scored.read_entry(file).counts)
        elif present:
            rows, footer = read_slice(file.uri, ["row", "subtask", "label", "prediction", "probabilities", "truncated"])
            rejected = [rejection.row for rejection in footer.rejections]
            code_of = dict(zip(sorted([row["row"] for row in rows] + rejected), own.tolist(), strict=True))
            for code in present:
                marked = (row for row in rows if code_of[row["row"]] == code)
                parts[code].append(count(marked, sum(code_of[number] == code for number in rejected)))
    return {code: Counts.total(own) for code, own in parts.items()}


def on_same_rows(new: ScoredShard, old: ScoredShard) -> tuple[Counts, Counts]:
    """Each one's counts on the rows that both have scored, and that neither was trained on."""
    if new.identity is not None and new.identity == old.identity and not (new.counts.seen or old.counts.seen):
        return new.counts, old.counts
    ours, theirs = (row_keys_of(one, are_rough(new, old)) for one in (new, old))
    places = matches(ours.identities, theirs.identities)
    shared = (places >= 0) & ~ours.seen
    shared[shared] &= ~theirs.seen[places[shared]]
    their_codes = np.zeros(len(theirs.identities), np.int32)
    their_codes[places[shared]] = 1
    first, second = count_by_code(new, shared.astype(np.int32)), count_by_code(old, their_codes)
    return first.get(1, Counts()), second.get(1, Counts())


def _mark_held(codes: StatusCodes, scored: ScoredShard, holds: Sequence[Hold]) -> None:
    for number, hold in enumerate(holds):
        for start, stop in own.rows if (own := hold.shards.get(str(scored.origin))) else []:
            codes[start:stop] = number


def _mark_published(codes: StatusCodes, name: SliceName, file: File, inventory: Inventory) -> None:
    """Of one slice, by the published one of the same name."""
    published, free = inventory.published.get(name), np.flatnonzero(codes == NEW)
    if published == file:
        codes[:] = PUBLISHED
    elif not published and inventory.was_published(name):
        codes[free] = PUBLISHED
    elif published and len(free):
        rough = None in (inventory.entry(file).identity, inventory.entry(published).identity)
        ours, theirs = read_keys(file.uri, rough), read_keys(published.uri, rough)
        same = matches(ours.identities[free] ^ ours.numbers[free], theirs.identities ^ theirs.numbers) >= 0
        codes[free[same]] = PUBLISHED


def _mark_by_identity(
    codes: StatusCodes,
    scored: ScoredShard,
    published: Sequence[ScoredShard],
    held: Sequence[ScoredShard],
    holds: Sequence[Hold],
) -> tuple[set[int], int]:
    """Returns the holds that have lost a row, and the number of published rows that `scored` has no longer."""
    rough = are_rough(scored, *published, *held)
    pools: list[tuple[Keys, Keys, StatusCodes]] = []
    for old in published:
        keys = row_keys_of(old, rough)
        pools.append((keys.identities, keys.contents, np.full(len(keys.numbers), PUBLISHED, np.int32)))
    mended = set()
    for old in held:
        keys = row_keys_of(old, rough)
        by_number = np.full(int(keys.numbers.max(initial=0)) + 1, NEW, np.int32)
        _mark_held(by_number, old, holds)
        own = by_number[keys.numbers]
        pools.append((keys.identities[own != NEW], keys.contents[own != NEW], own[own != NEW]))
        mended |= {
            number
            for number, hold in enumerate(holds)
            if str(old.origin) in hold.shards and (own == number).sum() < length_of(hold.shards[str(old.origin)].rows)
        }
    identities, contents, pool_codes = (np.concatenate(parts) for parts in zip(*pools, strict=True))
    ours, free = row_keys_of(scored, rough), np.flatnonzero(codes == NEW)
    places = matches(ours.identities[free], identities)
    codes[free[places >= 0]] = pool_codes[places[places >= 0]]

    # A held row with another label is judged again with its hold. Any other new row must not dilute that.
    lost = np.delete(np.arange(len(pool_codes)), places[places >= 0])
    lost_held, free = lost[pool_codes[lost] != PUBLISHED], free[places < 0]
    places = matches(ours.contents[free], contents[lost_held])
    codes[free[places >= 0]] = pool_codes[lost_held[places[places >= 0]]]
    dropped = (matches(contents[pool_codes == PUBLISHED], ours.contents) < 0).sum()
    return mended | set(pool_codes[lost_held].tolist()), int(dropped)
