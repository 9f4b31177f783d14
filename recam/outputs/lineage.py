"""Which earlier scorings a shard takes the place of: that of its own name, and one that it was moved from."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from recam.inputs.readers import is_delimited, is_plain_text
from recam.outputs.inventory import Scoring
from recam.outputs.predictions import RowKeys, read_keys
from recam.outputs.row_keys import matches
from recam.storage import files
from recam.storage.files import File, Opened

_TRIES = 4  # among shards that begin with the same row


@dataclass
class Past:
    """What the folder has of one shard, under the name that it had then."""

    published: list[Scoring] = field(default_factory=list)
    held: list[Scoring] = field(default_factory=list)

    @property
    def scorings(self) -> list[Scoring]:
        """The newest first."""
        return self.held + self.published


def keys_of(scoring: Scoring, rough: bool) -> RowKeys:
    parts = [read_keys(file.uri, rough) for file in scoring.slices.values()]
    return RowKeys(*map(np.concatenate, zip(*parts, strict=True)))


def are_rough(*scorings: Scoring) -> bool:
    """Whether they can be compared only by what 0.1.0 stored."""
    return any(scoring.identity is None for scoring in scorings)


def continues(new: Scoring, old: Scoring, same_file: bool = False) -> bool:
    """Whether `new` has most of the rows of `old`. `same_file` is what their versions say."""
    rough = are_rough(new, old)
    if not old.counts.rows or 2 * new.counts.rows <= old.counts.rows:
        return False
    if not rough and (same_file or new.identity == old.identity):
        return True
    shared = (matches(keys_of(old, rough).contents, keys_of(new, rough).contents) >= 0).sum()
    return bool(2 * shared > old.counts.rows)


def find_moves(
    new: Mapping[str, Scoring], pasts: Mapping[str, Past], versions: Callable[[str], set[str]]
) -> dict[str, str]:
    """For each shard of `new` that was moved, the one that it was. All are known by the digests of their URIs.

    `pasts` are of the shards that are gone or have changed. `versions` gives those that a shard's file may have.
    """
    clues: dict[tuple[str, object], dict[str, Scoring]] = defaultdict(dict)
    for source, past in pasts.items() if new else ():
        for old in past.scorings:
            for clue in (("version", old.origin.version), ("rows", old.identity), ("first", old.anchor)):
                if clue[1] is not None:
                    clues[clue].setdefault(source, old)
    moves: dict[str, str] = {}
    taken: set[str] = set()
    stays: dict[str, bool] = {}

    def is_free(source: str) -> bool:
        if source not in stays:
            stays[source] = source in new and continues(new[source], pasts[source].scorings[0])
        return source not in taken and not stays[source]

    def likeliest(source: str, sign: str) -> list[Scoring]:
        scoring, name = new[source], files.basename(new[source].source)
        values = versions(source) if sign == "version" else [scoring.identity if sign == "rows" else scoring.anchor]
        found = [old for value in values for was, old in clues.get((sign, value), {}).items() if was != source]
        found = [old for old in found if old.origin.source not in taken]
        return sorted(found, key=lambda old: (files.basename(old.source) != name, -old.counts.rows))[:_TRIES]

    # The surest signs first, so that a copy with more rows does not take what is another's.
    for sign in ("version", "rows", "first") if clues else ():
        for source, scoring in new.items():
            for old in likeliest(source, sign) if source not in moves else []:
                was, own = old.origin.source, pasts.get(source)
                if continues(scoring, old, sign == "version") and is_free(was) and not _is_own(scoring, old, own):
                    moves[source] = was
                    taken.add(was)
                    break
    return moves


def _is_own(new: Scoring, other: Scoring, past: Past | None) -> bool:
    """Whether the rows that `new` shares with `other` are ones that it has had all along."""
    if not past:
        return False
    old = past.scorings[0]
    rough = are_rough(new, old, other)
    contents = keys_of(new, rough).contents
    gained = contents[matches(contents, keys_of(old, rough).contents) < 0]
    return continues(new, old) and bool(
        2 * (matches(keys_of(other, rough).contents, gained) < 0).sum() >= other.counts.rows
    )


def damage(new: Scoring, old: Sequence[Scoring], shard: File) -> str | None:
    """Why `shard` looks like an accident and not like a change, if it does. `old` has the newest first."""
    if not (rows := old[0].counts.rows if old else 0):
        return None
    if not new.counts.rows:
        return f"it is empty, and had {rows:,} rows"
    if _is_cut(new, old[0], shard):
        return "it ends in the middle of a row; if it is whole, mend its last row and end it with a line break"
    if not new.counts.scored and any(scoring.counts.scored for scoring in old):
        first = new.summary.total.first_rejection
        assert first
        return f"none of its rows can be scored any more; in row {first.row}, {first.reason}"
    return None


def _is_cut(new: Scoring, old: Scoring, shard: File) -> bool:
    rough, last_name = are_rough(new, old), next(reversed(new.slices))
    if (
        not is_delimited(shard.uri) and not new.read_entry(new.slices[last_name]).counts.rejected
    ):  # cut JSON does not parse
        return False
    last = read_keys(new.slices[last_name].uri, rough)
    earlier = keys_of(old, rough)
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
    return is_plain_text(shard.uri) and Opened(shard, shard.size - 1).read() not in (b"\n", b"\r")
