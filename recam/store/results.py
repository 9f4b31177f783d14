"""The folder that a scoring run writes: which slices it has, where new ones go, and how they are published.

A slice's name says which settings, shard and version of the shard it came from. So a listing alone tells
what is finished and what is outdated, and `publish` can be interrupted and repeated at any point.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

from recam.metrics import Counts, summarize_counts
from recam.records import Rejection
from recam.settings import DIGEST, ScoreSettings, digest
from recam.store import files
from recam.store.documents import read_document, write_document, write_rejections
from recam.store.files import File
from recam.store.predictions import Footer, read_footer
from recam.store.slices import Slice

FORMAT_VERSION = 1
_STEM = rf"({DIGEST})-({DIGEST})-({DIGEST})-(\d+)-of-(\d+)"
_SLICE_NAME = re.compile(rf"{_STEM}\.parquet")
_PARALLEL_READS = 16

log = logging.getLogger(__name__)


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


def stored_settings(folder: str) -> ScoreSettings | None:
    """Those of the results in `folder`. A run that failed before its first slice has left none."""
    run = read_document(files.join(folder, "run.json"), FORMAT_VERSION)
    if not run or not files.walk(files.join(folder, "predictions")):
        return None
    return ScoreSettings.model_validate(run["settings"])


def _finished(names: set[SliceName]) -> set[Origin]:
    present = Counter((name.origin, name.count) for name in names)
    return {origin for (origin, count), found in present.items() if found == count}


class Results:
    """One run's view of `folder`, for these settings and shards."""

    def __init__(self, folder: str, settings: ScoreSettings, shards: Sequence[File], run: dict[str, Any]) -> None:
        self._folder = folder
        self._predictions = files.join(folder, "predictions")
        self._staging = files.join(folder, "staging")
        self._metrics = files.join(folder, "metrics.json")
        self._settings = settings
        self._run = {"format_version": FORMAT_VERSION, **run, "settings": settings.model_dump(mode="json")}
        self._fingerprint = settings.fingerprint
        self._origins = {shard: Origin(digest(shard.uri), digest(shard.version), self._fingerprint) for shard in shards}
        self._current = {origin.source: origin for origin in self._origins.values()}
        published = self._names(self._predictions)
        self._done = published | self._names(self._staging)
        self._replacing = any(self._outdated(name) for name in published)

    def unfinished_shards(self) -> list[File]:
        finished = _finished(self._done)
        return [shard for shard, origin in self._origins.items() if origin not in finished]

    def has(self, part: Slice) -> bool:
        return self._name(part) in self._done

    def destination(self, part: Slice) -> str:
        """Replacements are built aside, so that a run that fails leaves the earlier results whole."""
        return files.join(self._staging if self._replacing else self._predictions, str(self._name(part)))

    def begin(self) -> None:
        """Call before the first slice is written."""
        if not self._replacing:
            self._mark_incomplete()

    def publish(self, hardware: list[dict[str, Any]]) -> dict[str, Any]:
        """Swap in the replacements, and derive rejected/ and metrics.json. Returns the metrics."""
        self._run["hardware"] = hardware or (self._stored_run() or {}).get("hardware", [])
        self._mark_incomplete()
        published = self._names(self._predictions)
        # Part of a shard that is no longer an input can never be completed, and must not pass for all of it.
        kept = _finished(published) | set(self._current.values())
        for name in published:
            if self._outdated(name) or name.origin not in kept:
                files.delete(files.join(self._predictions, str(name)))
        for name in self._names(self._staging):
            if name.origin == self._current.get(name.origin.source):
                files.copy(files.join(self._staging, str(name)), files.join(self._predictions, str(name)))
        files.delete_matching(self._staging, _SLICE_NAME.pattern)

        counts, reused, vanished = Counts(), 0, set()
        files.delete_matching(files.join(self._folder, "rejected"), rf"{_STEM}\.jsonl")
        for name, footer in self._footers():
            counts = Counts.total([counts, footer.counts])
            reused += footer.counts.scored.total() if name in self._done else 0
            if name.origin.source not in self._current:
                vanished.add(footer.source)
            if footer.rejections:
                rejected = str(name).replace(".parquet", ".jsonl")
                write_rejections(files.join(self._folder, "rejected", rejected), footer.rejections)
        for source in sorted(vanished):
            log.warning("Not among the inputs, but its earlier results stay and count: %s", source)
        metrics = summarize_counts(counts, reused, self._settings)
        write_document(self._metrics, metrics)
        return metrics

    def first_rejection(self) -> Rejection | None:
        return next((footer.rejections[0] for _, footer in self._footers() if footer.rejections), None)

    def _mark_incomplete(self) -> None:
        files.delete(self._metrics)
        write_document(files.join(self._folder, "run.json"), self._run)

    def _stored_run(self) -> dict[str, Any] | None:
        return read_document(files.join(self._folder, "run.json"), FORMAT_VERSION)

    def _footers(self) -> Iterator[tuple[SliceName, Footer]]:
        names = iter(sorted(self._names(self._predictions), key=str))
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            # In groups, since footers hold rejected rows, and a bad corpus has many.
            while group := list(islice(names, 4 * _PARALLEL_READS)):
                uris = [files.join(self._predictions, str(name)) for name in group]
                yield from zip(group, pool.map(read_footer, uris), strict=True)

    def _name(self, part: Slice) -> SliceName:
        return SliceName(self._origins[part.shard], part.index, part.count)

    def _outdated(self, name: SliceName) -> bool:
        origin = name.origin
        return origin.fingerprint != self._fingerprint or self._current.get(origin.source, origin) != origin

    @staticmethod
    def _names(folder: str) -> set[SliceName]:
        matches = (_SLICE_NAME.fullmatch(files.basename(file.uri)) for file in files.walk(folder))
        return {
            SliceName(Origin(match[1], match[2], match[3]), int(match[4]), int(match[5])) for match in matches if match
        }
