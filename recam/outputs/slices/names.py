"""A committed slice's name says which settings, shard and version of the shard it came from.

So a retry overwrites and never doubles, and a listing alone tells what is finished and what is outdated.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from recam.core.digests import DIGEST
from recam.storage import files
from recam.storage.files import File

SLICES = "slices"  # the folder of the slices that are scored, and not yet judged
PARTIAL = ".partial"  # the suffix of a file with those of a slice's rows that need no model
STEM = rf"({DIGEST})-({DIGEST})-({DIGEST})-(\d+)-of-(\d+)"
SLICE_FILE = rf"{STEM}\.parquet({PARTIAL})?"
_SLICE_NAME = re.compile(rf"{STEM}\.parquet")


class Origin(NamedTuple):
    """An `Origin` says, in digests, which shard a slice came from, which version of it, and with which settings."""

    shard_id: str
    version: str
    fingerprint: str

    def __str__(self) -> str:
        return f"{self.shard_id}-{self.version}-{self.fingerprint}"


class SliceName(NamedTuple):
    origin: Origin
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"{self.origin}-{self.index:05}-of-{self.count:05}.parquet"


Slices = dict[SliceName, File]

_origin = lru_cache(16)(Origin)  # so that the slices of a shard share one


def parse_name(name: str) -> SliceName | None:
    match = _SLICE_NAME.fullmatch(name)
    return match and SliceName(_origin(match[1], match[2], match[3]), int(match[4]), int(match[5]))


def list_slices(folder: str) -> Slices:
    names = ((parse_name(files.basename(file.uri)), file) for file in files.walk(folder, recursive=False))
    return {name: file for name, file in names if name}


def listing_name(name: SliceName) -> str:
    """Return the name of the JSON Lines file that lists the rejected rows of one slice of a shard's rows."""
    return str(name).replace(".parquet", ".jsonl")


def by_origin(slices: Slices) -> dict[Origin, Slices]:
    """Group result files by the shard, shard version and settings that they came from, each group in row order."""
    groups: dict[Origin, Slices] = {}
    for name in sorted(slices):
        groups.setdefault(name.origin, {})[name] = slices[name]
    return groups
