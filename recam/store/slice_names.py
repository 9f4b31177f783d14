"""A committed slice's name says which settings, shard and version of the shard it came from.

So a retry overwrites and never doubles, and a listing alone tells what is finished and what is outdated.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from recam.settings import DIGEST
from recam.store import files
from recam.store.files import File

STEM = rf"({DIGEST})-({DIGEST})-({DIGEST})-(\d+)-of-(\d+)"
_SLICE_NAME = re.compile(rf"{STEM}\.parquet")


@dataclass(frozen=True)
class Origin:
    """What all the slices of one scoring of one shard have in common, as digests."""

    source: str
    version: str
    fingerprint: str


@dataclass(frozen=True)
class SliceName:
    origin: Origin
    index: int
    count: int

    def __str__(self) -> str:
        origin = self.origin
        return f"{origin.source}-{origin.version}-{origin.fingerprint}-{self.index:05}-of-{self.count:05}.parquet"


def list_slices(folder: str) -> dict[SliceName, File]:
    matches = ((_SLICE_NAME.fullmatch(files.basename(file.uri)), file) for file in files.walk(folder, recursive=False))
    return {
        SliceName(Origin(match[1], match[2], match[3]), int(match[4]), int(match[5])): file
        for match, file in matches
        if match
    }


def finished_origins(names: Iterable[SliceName]) -> set[Origin]:
    present = Counter((name.origin, name.count) for name in names)
    return {origin for (origin, count), found in present.items() if found == count}
