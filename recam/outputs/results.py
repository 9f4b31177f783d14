"""A folder of results, as one run sees it: with its settings and its shards, what is left to score?"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from typing import Any

from recam.core.breakdown import grouped
from recam.core.digests import differences
from recam.core.environment import library_versions
from recam.core.errors import UsageError
from recam.core.formats import MetricsDocument, RowFormat, RunDocument, ScoreSettings
from recam.core.records import group_by
from recam.inputs.readers import type_and_codec
from recam.inputs.shards import Listing
from recam.outputs import holds, ledger
from recam.outputs.fast_plan import FAST_PLANS
from recam.outputs.history import RECORD
from recam.outputs.inventory import HELD, PUBLISHED, STAGED, Inventory, ScoredShard
from recam.outputs.slices.names import STEM, Origin, Slices, list_slices
from recam.outputs.slices.versions import ShardVersions
from recam.storage import files, journal, lease
from recam.storage.documents import DamagedDocument, read_document, write_document
from recam.storage.files import File
from recam.storage.swap import Conflicts

RUN, METRICS, REPORT = "run.json", "metrics.json", "report.html"
REFUSAL = f"{STAGED}/refused.json"  # why a finished overwrite was not published
SAMPLE = "sample"  # the folder of a run with --limit
_DOCUMENTS = (RUN, METRICS, REPORT, ledger.BY_SLICE, holds.NAME)
_OWN_FILES = "|".join(
    [
        *map(re.escape, (*_DOCUMENTS, REFUSAL, lease.NAME)),
        rf"\w+/{STEM}\.(parquet|jsonl)",
        f"history/{RECORD}",
        FAST_PLANS,
        f"{ledger.FOLDER}/{journal.FILE}",
    ]
)
OWN_FILES = f"({SAMPLE}/)?({_OWN_FILES})"
_FORMER_SELVES = 3  # shards that begin with the same row may be many


@dataclass(frozen=True)
class ShardWork:
    """What is missing of one shard."""

    shard: File
    origin: Origin
    staging: str
    done: frozenset[int]  # slices, by index
    again: frozenset[int]  # those whose rejected rows are to be tried again
    earlier: tuple[File, ...]  # slices that may hold its rows' answers
    same_file: frozenset[File]  # those of them that were made from this very file
    most_rows: int | None = None  # in a sample


def stored_run(folder: str) -> RunDocument | None:
    run = read_document(files.join(folder, RUN), RunDocument)
    return RunDocument.model_validate(run) if run else None


def stored_settings(folder: str) -> ScoreSettings | None:
    return run.settings if (run := stored_run(folder)) else None


def clear_sample(folder: str) -> None:
    """Of an earlier sample, but for its run.json, by which the folder is known as ours, and its history."""
    if (settings := stored_settings(folder)) and settings.limit:
        files.delete(files.join(folder, METRICS))
        files.delete_matching(folder, rf"(?!{RUN}|{lease.NAME}|history/)({_OWN_FILES})")


def stored_metrics(folder: str) -> dict[str, Any]:
    """Empty if they are absent or damaged, since a run derives them from the slices."""
    with suppress(DamagedDocument):
        return read_document(files.join(folder, METRICS), MetricsDocument) or {}
    return {}


def foreign_files(folder: str) -> list[str]:
    """Those that a run would write over or mix with, in a folder that no run has written."""
    if stored_settings(folder) or any(list_slices(files.join(folder, place)) for place in (PUBLISHED, HELD, STAGED)):
        return []
    found = [files.stat(files.join(folder, name)) for name in _DOCUMENTS]
    found += files.matching(files.join(folder, PUBLISHED), r"[^._].*")
    found += files.matching(files.join(folder, ledger.FOLDER), journal.FILE)
    return [file.uri for file in found if file] + lease.foreign_lease(folder)


class ResultsFolder:
    def __init__(
        self, folder: str, settings: ScoreSettings, listing: Listing, form: RowFormat, retry_rejected: bool = False
    ) -> None:
        self.folder, self.settings, self.listing, self.fingerprint = folder, settings, listing, settings.fingerprint
        self.row_format, self._retry_rejected = form, retry_rejected
        self._described = {
            "format_version": settings.format_version,
            "versions": library_versions(),
            "settings": settings.model_dump(mode="json"),
            "row_format": form.model_dump(mode="json", exclude_defaults=True),
        }
        self.inventory = inventory = Inventory(folder)
        judged = {name.origin for name in (*inventory.published, *inventory.damaged, *inventory.held)}
        staged = {name.origin for name in inventory.staged}
        self._stored = stored_run(folder)
        formats = [form, self._stored.row_format] if self._stored else [form]
        self.versions = ShardVersions(folder, listing.shards, judged | staged, formats)
        self.origins = {shard: self.versions.origin(shard, self.fingerprint) for shard in listing.shards}
        self.shards = {origin.source: shard for shard, origin in self.origins.items()}  # by the digest of their URIs
        self.overwrites = any(origin.fingerprint != self.fingerprint for origin in judged)
        self.published = inventory.scored_shards(inventory.published)
        self.held = inventory.scored_shards(inventory.held)
        self._done = self.scored_shards()
        for shard, origin in self.origins.items():
            # 0.1.0 divided some text files into other rows, so its slices of one cannot be mixed with ours.
            is_of_0_1_0 = origin in self._done and self._done[origin].identity is None
            if is_of_0_1_0 and self._needs_work(origin) and type_and_codec(shard.uri)[0] != "parquet":
                self.origins[shard] = self.versions.origin(shard, self.fingerprint, afresh=True)
        self.unpublished_at_start = {*inventory.held.values(), *inventory.staged.values()}

    def scored_shards(self) -> dict[Origin, ScoredShard]:
        """With this run's settings, and the newest copy of each slice."""
        inventory = self.inventory
        unpublished = inventory.held | inventory.staged
        origins = {name.origin for name in unpublished}
        slices = {
            name: file
            for origin in origins & self.published.keys()
            for name, file in self.published[origin].slices.items()
        }
        own = self.published | inventory.scored_shards(self._own(slices | unpublished))
        return {origin: scored for origin, scored in own.items() if origin.fingerprint == self.fingerprint}

    @cached_property
    def conflicts(self) -> Conflicts:
        stored, inventory = self._stored.settings if self._stored else None, self.inventory
        judged = (inventory.published, inventory.damaged, inventory.held)
        others = {name.origin.fingerprint for name in chain(inventory.staged, *judged)}
        if stored and stored.fingerprint != self.fingerprint and stored.fingerprint in others:
            changes = differences(stored.model_dump(), self.settings.model_dump())
            return Conflicts(conflict=f"results with other settings: {changes}")
        for name, file in chain.from_iterable(slices.items() for slices in judged):
            if name.origin.fingerprint != self.fingerprint:
                return Conflicts(
                    conflict=f"results with other settings, such as {files.relative(file.uri, self.folder)}"
                )
        return Conflicts()

    def shards_by_state(self) -> dict[str, list[File]]:
        states: dict[str, list[File]] = {"new": [], "changed": [], "unfinished": [], "finished": []}
        known = {origin.source for origin in (*self.published, *self.held)}
        for shard, origin in self.origins.items():
            state = "unfinished" if origin in self._done else "changed" if origin.source in known else "new"
            states["finished" if self._is_finished(origin) else state].append(shard)
        return states

    def work(self) -> list[ShardWork]:
        return [self._work(shard, origin) for shard, origin in self.origins.items() if self._needs_work(origin)]

    def is_same_file(self, scored: ScoredShard, shard: File) -> bool:
        return scored.origin.version in self.versions.all_of(shard)

    def earlier_results(self, shard: File) -> list[ScoredShard]:
        """Under its own name, or of the very same file."""
        return [*self._by_source.get(self.origins[shard].source, []), *self._of_same_file(shard)]

    def by_anchor(self) -> dict[int, list[File]]:
        """The slices of shards that are gone or have changed, which a shard of another name may now be."""
        current = set(self.origins.values())
        former = (one for origin, one in self._done.items() if origin not in current and one.identity is not None)
        found = group_by((scored for scored in former if scored.anchor is not None), lambda scored: scored.anchor)
        return {
            anchor: [file for scored in own[:_FORMER_SELVES] for file in scored.slices.values()]
            for anchor, own in found.items()
        }

    def vanished(self) -> list[ScoredShard]:
        return [scored for origin, scored in self.published.items() if origin.source not in self.shards]

    def moved(self) -> dict[str, str]:
        """Vanished shards whose very files are inputs under other names, as far as that shows before any is read."""
        if not (vanished := self.vanished()):
            return {}
        published = {origin.source: origin for origin in self.published}
        inputs = defaultdict(list)
        for shard, origin in self.origins.items():
            if origin.source not in published or published[origin.source].version != origin.version:
                for version in self.versions.all_of(shard):
                    inputs[version].append(shard.uri)
        return {one.source: inputs[one.origin.version].pop(0) for one in vanished if inputs[one.origin.version]}

    def left_out(self, scored_shards: Collection[ScoredShard]) -> list[str]:
        """Of vanished shards, those that this listing has missed, and that may well be there."""
        links = tuple(f"{link}/" for link in self.listing.broken_links)
        inputs = {files.identity(shard.uri) for shard in self.listing.shards} if scored_shards else set()

        def is_left_out(source: str) -> bool:
            return f"{source}/".startswith(links) or bool(files.stat(source) and files.identity(source) not in inputs)

        sources = sorted({scored.source for scored in scored_shards})
        return list(compress(sources, files.in_parallel(is_left_out, sources)))

    def require_complete_listing(self, prune: bool) -> None:
        """Before a run that removes the results of all that it has not found."""
        if not prune and not self.overwrites:
            return
        flag = "--prune" if prune else "--overwrite"
        for link in self.listing.broken_links:
            raise UsageError(f"{flag} is refused, since the input {link} is a link to nothing. Mend or remove it.")
        moved = self.moved()
        pruned = [one for one in self.vanished() if one.source not in moved and not self.overwrites]
        for source in self.left_out(pruned):
            raise UsageError(
                f"--prune is refused, since {source} is still there but is not among the inputs. "
                "Give all the inputs, or move that file away."
            )

    def begin(self) -> None:
        """Call before the first slice is written, so that a second try knows the settings and the hub's revisions."""
        if not (self.inventory.published or self.inventory.held or self.overwrites):
            write_document(files.join(self.folder, RUN), self._described)

    @cached_property
    def refusal(self) -> list[holds.Hold]:
        """Why the last overwrite was not published, if it was not."""
        return holds.read_holds(files.join(self.folder, REFUSAL))

    def description(self, hardware: list[dict[str, Any]], earlier: dict[str, Any]) -> dict[str, Any]:
        """The content of run.json. A run that scored nothing keeps the hardware of the one before."""
        return {**self._described, "hardware": hardware or earlier.get("hardware", [])}

    def _own(self, slices: Slices) -> Slices:
        return {name: file for name, file in slices.items() if name.origin.fingerprint == self.fingerprint}

    def _is_finished(self, origin: Origin) -> bool:
        return origin in self._done and self._done[origin].is_finished

    def _needs_work(self, origin: Origin) -> bool:
        return not self._is_finished(origin) or bool(self._retry_rejected and self._done[origin].counts.rejected)

    def _work(self, shard: File, origin: Origin) -> ShardWork:
        entries = self._done[origin].entries() if origin in self._done else {}
        done = frozenset(name.index for name, entry in entries.items() if entry.whole)
        again = frozenset(
            name.index for name, entry in entries.items() if self._retry_rejected and entry.counts.rejected
        )
        same = self._of_same_file(shard)
        same = [self._done[origin], *same] if entries else same
        earlier = dict.fromkeys([*_files(same), *_files(self._by_source.get(origin.source, []))])
        # Slices of 0.1.0 do not hold the passage, so they cannot tell that the flags have changed it.
        form = self.row_format
        same_text = _files(same) if "article" not in form.column and form.csv_escape == "auto" else []
        staging, most_rows = files.join(self.folder, STAGED), self.listing.most_rows.get(shard.uri)
        return ShardWork(shard, origin, staging, done, again, tuple(earlier), frozenset(same_text), most_rows)

    @cached_property
    def _by_source(self) -> dict[str, list[ScoredShard]]:
        return grouped((origin.source, scored) for origin, scored in self._done.items())

    @cached_property
    def _by_version(self) -> dict[str, list[ScoredShard]]:
        return grouped((origin.version, scored) for origin, scored in self._done.items())

    def _of_same_file(self, shard: File) -> list[ScoredShard]:
        versions = self.versions.all_of(shard)
        return [one for version in versions for one in self._by_version.get(version, [])[:_FORMER_SELVES]]


def _files(scored_shards: Sequence[ScoredShard]) -> list[File]:
    return [file for scored in scored_shards for file in scored.slices.values()]
