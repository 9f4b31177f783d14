"""Which earlier results a shard takes the place of: that of its own name, and one that it was moved from."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from recam.inputs.readers import is_delimited, is_plain_text
from recam.outputs.inventory import ScoredShard
from recam.outputs.predictions import RowKeys, read_keys
from recam.outputs.row_keys import matches
from recam.storage import files
from recam.storage.files import File, RangeReader

_TRIES = 4  # among shards that begin with the same row


@dataclass
class ShardHistory:
    """What the folder has of one shard, under the name that it had then."""

    published: list[ScoredShard] = field(default_factory=list)
    held: list[ScoredShard] = field(default_factory=list)

    @property
    def scored_shards(self) -> list[ScoredShard]:
        """The newest first."""
        return self.held + self.published


def row_keys_of(scored: ScoredShard, rough: bool) -> RowKeys:
    parts = [read_keys(file.uri, rough) for file in scored.slices.values()]
    return RowKeys(*map(np.concatenate, zip(*parts, strict=True)))


def are_rough(*scored_shards: ScoredShard) -> bool:
    """Whether they can be compared only by what 0.1.0 stored."""
    return any(scored.identity is None for scored in scored_shards)


def continues(new: ScoredShard, old: ScoredShard, same_file: bool = False) -> bool:
    """Whether `new` has most of the rows of `old`. `same_file` is what their versions say."""
    rough = are_rough(new, old)
    if not old.counts.rows or 2 * new.counts.rows <= old.counts.rows:
        return False
    if not rough and (same_file or new.identity == old.identity):
        return True
    shared = (matches(row_keys_of(old, rough).contents, row_keys_of(new, rough).contents) >= 0).sum()
    return bool(2 * shared > old.counts.rows)


def find_moves(
    new: Mapping[str, ScoredShard], histories: Mapping[str, ShardHistory], versions: Callable[[str], set[str]]
) -> dict[str, str]:
    """For each shard of `new` that was moved, the one that it was. All are known by the digests of their URIs.

    `histories` are of the shards that are gone or have changed. `versions` gives those that a shard's file may have.
    """
    clues: dict[tuple[str, object], dict[str, ScoredShard]] = defaultdict(dict)
    for source, history in histories.items() if new else ():
        for old in history.scored_shards:
            for clue in (("version", old.origin.version), ("rows", old.identity), ("first", old.anchor)):
                if clue[1] is not None:
                    clues[clue].setdefault(source, old)
    moves: dict[str, str] = {}
    taken: set[str] = set()

    @cache
    def stays(source: str) -> bool:
        return source in new and continues(new[source], histories[source].scored_shards[0])

    def likeliest(source: str, sign: str) -> list[ScoredShard]:
        scored, name = new[source], files.basename(new[source].source)
        values = versions(source) if sign == "version" else [scored.identity if sign == "rows" else scored.anchor]
        found = [old for value in values for was, old in clues.get((sign, value), {}).items() if was != source]
        found = [old for old in found if old.origin.source not in taken]
        return sorted(found, key=lambda old: (files.basename(old.source) != name, -old.counts.rows))[:_TRIES]

    # The surest signs first, so that a copy with more rows does not take what is another's.
    for sign in ("version", "rows", "first") if clues else ():
        for source, scored in new.items():
            for old in likeliest(source, sign) if source not in moves else []:
                was, own = old.origin.source, histories.get(source)
                if continues(scored, old, sign == "version") and not stays(was) and not _is_own(scored, old, own):
                    moves[source] = was
                    taken.add(was)
                    break
    return moves


def _is_own(new: ScoredShard, other: ScoredShard, history: ShardHistory | None) -> bool:
    """Whether the rows that `new` shares with `other` are ones that it has had all along."""
    if not history:
        return False
    old = history.scored_shards[0]
    rough = are_rough(new, old, other)
    contents = row_keys_of(new, rough).contents
    gained = contents[matches(contents, row_keys_of(old, rough).contents) < 0]
    return continues(new, old) and bool(
        2 * (matches(row_keys_of(other, rough).contents, gained) < 0).sum() >= other.counts.rows
    )


def damage(new: ScoredShard, old: Sequence[ScoredShard], shard: File, same_file: bool) -> str | None:
    """Why `shard` looks like an accident and not like a change, if it does. `old` has the newest first."""
    if not (rows := old[0].counts.rows if old else 0):
        return None
    if not new.counts.rows:
        return f"it is empty, and had {rows:,} rows"
    if not same_file and _is_cut(new, old[0], shard):
        return "it ends in the middle of a row; if it is whole, mend its last row and end it with a line break"
    if not new.counts.scored and any(scored.counts.scored for scored in old):
        first = new.summary.total.first_rejection
        assert first
        return f"none of its rows can be scored any more; in row {first.row}, {first.reason}"
    return None


def _is_cut(new: ScoredShard, old: ScoredShard, shard: File) -> bool:
    rough, last_slice = are_rough(new, old), next(reversed(new.slices.values()))
    if not is_delimited(shard.uri) and not new.read_entry(last_slice).counts.rejected:  # cut JSON does not parse
        return False
    last = read_keys(last_slice.uri, rough)
    earlier = row_keys_of(old, rough)
    lacks_line_break = _lacks_line_break(shard)
    if last.rejected[-1] and lacks_line_break and new.counts.rows < old.counts.rows:
        return True
    if last.identities[-1] in earlier.identities:
        return False
    if last.rejected[-1]:
        return last.contents[-1] not in earlier.contents and (lacks_line_break or new.counts.rows < old.counts.rows)
    # A table that is cut in its last cell still parses.
    is_its_start = new.counts.rows <= old.counts.rows and old.anchor in (None, new.anchor)
    return is_delimited(shard.uri) and lacks_line_break and is_its_start


def _lacks_line_break(shard: File) -> bool:
    return is_plain_text(shard.uri) and RangeReader(shard, shard.size - 1).read() not in (b"\n", b"\r")
