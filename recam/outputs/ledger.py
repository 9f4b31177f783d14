"""ledger/: the counts of every published shard, which spare a rerun from opening its slices."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pydantic import TypeAdapter, ValidationError

from recam.core.breakdown import Breakdown
from recam.core.metrics import Counts
from recam.core.records import Rejection
from recam.outputs.predictions import read_footer
from recam.outputs.row_keys import RowRanges, length_of, ranges_of
from recam.outputs.slices.names import SliceName, Slices
from recam.storage import files
from recam.storage.files import File

FOLDER = "ledger"
BY_SLICE = "ledger.json"  # as 0.1.0 wrote it; a run turns it into the folder


@dataclass(frozen=True, slots=True)
class SliceEntry:
    """Of one slice, as in its footer."""

    source: str
    counts: Counts
    first_rejection: Rejection | None
    breakdown: Breakdown
    identity: int | None = None
    anchor: int | None = None
    reused: int = 0
    whole: bool = True
    kept: tuple[str | None, ...] = (None,)  # each `encode_kept` that occurs


@dataclass(frozen=True, slots=True)
class ShardEntry:
    """Of the slices that one scored shard has in one place."""

    total: SliceEntry  # `whole` if it has all its slices
    count: int  # the slices that it should have
    whole_slices: RowRanges
    surest_mistakes: list[float | None]  # for each slice that it has, in order
    slices_version: str = ""  # of their files
    listings_version: str = ""  # of their files in rejected/

    @classmethod
    def of(cls, entries: Mapping[SliceName, SliceEntry]) -> "ShardEntry":
        """`entries` are in order."""
        parts, count = list(entries.values()), next(iter(entries)).count
        whole = ranges_of(name.index for name, entry in entries.items() if entry.whole)
        identities = [entry.identity for entry in parts if entry.identity is not None]
        total = SliceEntry(
            parts[0].source,
            Counts.total(entry.counts for entry in parts),
            next(filter(None, (entry.first_rejection for entry in parts)), None),
            Breakdown.total(entry.breakdown for entry in parts),
            sum(identities) % 2**64 if len(identities) == len(parts) else None,
            parts[0].anchor,
            sum(entry.reused for entry in parts),
            length_of(whole) == count,
            tuple(dict.fromkeys(own for entry in parts for own in entry.kept)),
        )
        return cls(total, count, whole, [entry.breakdown.surest_mistake for entry in parts])


@dataclass(frozen=True)
class _VersionedEntry(SliceEntry):
    version: str = ""


@dataclass
class _BySlice:
    slices: dict[str, _VersionedEntry]


def read_by_slice(folder: str) -> dict[str, _VersionedEntry] | None:
    found = files.read_versioned(files.join(folder, BY_SLICE))
    try:
        return TypeAdapter(_BySlice).validate_json(found[0]).slices if found else None
    except ValidationError:
        return None


def version_of(slices: Slices) -> str:
    """One for the files of a shard, from each one's slice index and version."""
    versions = sorted((name.index, file.version) for name, file in slices.items())
    text = " ".join(f"{index}:{version}" for index, version in versions)
    return text and hashlib.sha256(text.encode()).hexdigest()[:16]


def read_entry(file: File, checking_pages: bool = False) -> SliceEntry:
    footer = read_footer(file, checking_pages)
    first_rejection = replace(footer.rejections[0], kept=None) if footer.rejections else None
    marks = footer.identity, footer.anchor, length_of(footer.reused), footer.whole, (footer.kept,)
    return SliceEntry(footer.source, footer.counts, first_rejection, footer.breakdown, *marks)
