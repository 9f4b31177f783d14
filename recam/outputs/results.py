"""This module compares a folder of results with one run's settings and shards, to find what is left to do."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

from recam.core.breakdown import grouped
from recam.core.digests import digest
from recam.core.environment import library_versions
from recam.core.errors import RecamError, UsageError
from recam.core.formats import RESULTS_FORMAT_VERSION, RowFormat, RunDocument, ScoreSettings
from recam.inputs.shards import Listing
from recam.outputs.log import Log
from recam.outputs.matching import Arrival
from recam.outputs.parts import files_of
from recam.outputs.reuse import ReusableShards
from recam.outputs.slices.names import SLICE_FILE, SLICES, Origin, by_origin, list_slices
from recam.outputs.slices.versions import ShardVersions, format_digest
from recam.outputs.state import Entries, Entry
from recam.storage import files
from recam.storage.files import File


@dataclass(frozen=True)
class ShardWork:
    """A `ShardWork` names a shard that needs scoring, its finished slices, and files with answers to reuse."""

    shard: File
    origin: Origin
    slice_folder: str
    done: frozenset[int]  # slices, by index
    earlier: tuple[File, ...]  # files that may hold its rows' answers
    most_rows: int | None = None  # the limit on its rows in a run with --limit

    @property
    def uri(self) -> str:
        return self.shard.uri


def describe_run(settings: ScoreSettings, row_format: RowFormat) -> dict[str, Any]:
    """Return the description of a run for run.json: its settings, input format and library versions.

    The hardware is added later.
    """
    return {
        "format_version": RESULTS_FORMAT_VERSION,
        "versions": library_versions(),
        "settings": settings.model_dump(mode="json"),
        "row_format": row_format.model_dump(mode="json", exclude_defaults=True),
    }


class ResultsFolder:
    """A `ResultsFolder` tells one run which of its shards are still to be scored or judged, and which are gone."""

    def __init__(
        self,
        folder: str,
        log: Log,
        description: dict[str, Any],
        listing: Listing,
        retry_rejected: bool = False,
        damaged: Collection[str] = (),
    ) -> None:
        run = RunDocument.model_validate(description)
        self.folder, self.log, self.description, self.listing = folder, log, description, listing
        self.settings, self.row_format, self.fingerprint = run.settings, run.row_format, run.settings.fingerprint
        self.damaged = damaged  # the ids of the shards that have lost a stored file
        self._retry_rejected = retry_rejected
        self.slice_folder = files.join(log.folder, SLICES)
        self.entries = log.entries()
        self.overwrites = bool(self.entries) and log.state.fingerprint != self.fingerprint
        self.refusal = log.state.refusals.get(self.fingerprint)
        # The entries that have this run's settings. For an overwrite, those are what a rollback has withdrawn.
        self._same_system = log.entries(self.refusal.pages if self.refusal else ()) if self.overwrites else self.entries
        self._slices = by_origin(list_slices(self.slice_folder))
        self.shards = {digest(shard.uri): shard for shard in listing.shards}  # by id
        known = (item for entries in (self.entries, self._same_system) for item in entries.items())
        stored = [(shard_id, version.input_version) for shard_id, entry in known for version in entry.versions]
        self.versions = ShardVersions(folder, listing.shards, [*stored, *(origin[:2] for origin in self._slices)])
        format_hash = format_digest(self.row_format)
        self._formats = {"", format_hash, format_digest(log.state.run_document.row_format)}
        self.origins = {
            shard: Origin(shard_id, self.versions.of(shard, format_hash), self.fingerprint)
            for shard_id, shard in self.shards.items()
        }
        self.outdated = {shard: origin for shard, origin in self.origins.items() if self._is_outdated(origin)}
        # The URIs of files with results that their tables have dropped. They count as gone, and need no --prune.
        self.removed = frozenset(filter(listing.is_removed, (entry.uri for entry in self._known().values())))
        self._is_there: dict[str, bool] = {}  # by URI, for shards that are not listed

    def begin(self) -> None:
        """Commit this run's settings to the log of a folder that has no results yet, before any row is written.

        A second try then knows the settings and the revisions of the hub's models.
        """
        if not self.entries and self.log.state.description != self.description:
            self.log.commit(state=replace(self.log.state, description=self.description))

    def work(self) -> list[ShardWork]:
        """Return a work item for each input shard that still has rows to score.

        An item names the shard's finished slices of rows, and the files with answers that may be reused.
        """
        return [
            self._work(shard, origin)
            for shard, origin in self.outdated.items()
            if self._retry_rejected or not self._is_scored(origin)
        ]

    def reusable(self) -> ReusableShards:
        usable = {shard_id: entry for shard_id, entry in self._same_system.items() if shard_id not in self.damaged}
        return ReusableShards(self.log.data, usable)

    def shards_by_state(self) -> dict[str, list[File]]:
        states: dict[str, list[File]] = {"new": [], "changed": [], "unfinished": [], "finished": []}
        for shard, origin in self.origins.items():
            if shard not in self.outdated or self._is_scored(origin) or self.rows_of_same_file(shard) is not None:
                states["finished"].append(shard)
            elif origin in self._slices:
                states["unfinished"].append(shard)
            else:
                states["changed" if origin.shard_id in self.entries else "new"].append(shard)
        return states

    def rows_of_same_file(self, shard: File) -> int | None:
        """Return an input shard's number of rows if results are stored for its present content, and otherwise None."""
        origin = self.origins[shard]
        entry = self._same_system.get(origin.shard_id)
        return entry.latest.counts.input_rows if entry and entry.latest.input_version == origin.version else None

    def answered_rows(self, shard: File) -> int:
        """Return how many rows an input shard had when it was last scored with this run's settings, or 0 if never.

        A shard that has since been renamed is recognized by its content.
        """
        origin = self.origins[shard]
        entry = self._same_system.get(origin.shard_id) or self._by_input_version.get(origin.version)
        return entry.latest.counts.input_rows if entry else 0

    def scored_slices(self, shard: File) -> int:
        """Return how many slices of a shard's rows are already scored, and still await the quality gates."""
        return len(self._slices.get(self.origins[shard], {}))

    def arrivals(self, unreadable: Collection[str], with_waiting: bool) -> list[Arrival]:
        """Return the shards whose scored rows the quality gates are now to judge.

        First come those that this run has finished scoring, and then those that earlier runs held back. The latter come
        only along with others, in an overwrite, or if `with_waiting` is true.
        """
        self._slices, arrivals = by_origin(list_slices(self.slice_folder)), {}
        for shard, origin in self.outdated.items():
            if origin.shard_id not in unreadable:
                if not self._is_scored(origin):
                    raise RecamError(f"Slices of {shard.uri} have vanished from {self.slice_folder}. Run again.")
                slices = tuple(self._slices[origin].values())
                arrivals[origin.shard_id] = self._arrival(origin.shard_id, shard.uri, origin.version, slices)
        if not (arrivals or with_waiting or self.overwrites):
            return []
        for shard_id, entry in self._same_system.items():
            is_due = shard_id in self.shards if self.overwrites else entry.waiting and not entry.gone
            if is_due and shard_id not in arrivals and shard_id not in self.damaged:
                parts = files_of(self.log.data, entry.latest)
                arrival = self._arrival(shard_id, entry.uri, entry.latest.input_version, parts)
                arrivals[shard_id] = replace(arrival, has_waited=True)
        return list(arrivals.values())

    def carried_over(self) -> Entries:
        """Return the log records of the shards that an --overwrite keeps although they are not among its inputs.

        They are earlier results with this run's settings, which a rollback has withdrawn.
        """
        return {
            shard_id: Entry(entry.uri, entry.published)
            for shard_id, entry in self._same_system.items()
            if shard_id not in self.shards and entry.published
        }

    def vanished(self) -> list[str]:
        """Return the URIs of the shards that have published results, but are not among this run's inputs."""
        unlisted = (self.entries[shard_id] for shard_id in self.entries.keys() - self.shards.keys())
        return sorted(entry.uri for entry in unlisted if entry.published)

    def moved(self) -> dict[str, str]:
        """Map the old URI of each shard that was renamed without any change to its new URI."""
        found = ((self._by_input_version.get(origin.version), shard) for shard, origin in self.outdated.items())
        return {entry.uri: shard.uri for entry, shard in found if entry and digest(entry.uri) not in self.shards}

    def gone_among(self, shard_ids: Iterable[str]) -> set[str]:
        """Return those of the shard ids whose files exist no longer, as against those that are merely not listed."""
        known = self._known()
        uris = {shard_id: known[shard_id].uri for shard_id in shard_ids if shard_id not in self.shards}
        unknown = [uri for uri in uris.values() if uri not in self._is_there]
        self._is_there.update(zip(unknown, files.in_parallel(self._exists_unlisted, unknown), strict=True))
        return set(compress(uris, (not self._is_there[uri] for uri in uris.values())))

    def look_for_gone(self) -> set[str]:
        """Check whether the input files of shards with held-back or copied rows have vanished or come back.

        Update the flag `gone` in those shards' records, and return the ids of the shards where it changed.
        """
        entries = self.entries
        watched = (shard_id for shard_id, entry in entries.items() if entry.waiting or entry.copied_since is not None)
        changed = self.gone_among(shard_id for shard_id in watched if not entries[shard_id].gone)
        changed |= {shard_id for shard_id, entry in entries.items() if entry.gone and shard_id in self.shards}
        for shard_id in changed:
            entries[shard_id] = replace(entries[shard_id], gone=not entries[shard_id].gone)
        return changed

    def require_complete_listing(self, prune: bool) -> None:
        """Raise UsageError if --prune or --overwrite would wrongly remove the results of a shard not in the inputs.

        That is so if its file still exists or may lie behind a broken link, or if an overwrite lacks --prune.
        """
        if not prune and not self.overwrites:
            return
        flag, known = "--prune" if prune else "--overwrite", self._known()
        if self.listing.broken_links:
            link = self.listing.broken_links[0]
            raise UsageError(f"{flag} is refused, since the input {link} is a link to nothing. Mend or remove it.")
        gone = self.gone_among(known)
        if left_out := sorted(known[shard_id].uri for shard_id in known.keys() - self.shards.keys() - gone):
            raise UsageError(
                f"{flag} is refused, since {left_out[0]} is still there but is not among the inputs. "
                "Give all the inputs, or move that file away."
            )
        left_behind = (known[shard_id] for shard_id in gone - self.carried_over().keys())
        dropped = sorted({entry.uri for entry in left_behind if entry.published} - self.removed)
        if dropped and not prune:
            raise UsageError(
                f"--overwrite would drop the results of shards that are gone, such as {dropped[0]} ({len(dropped):,} "
                "in all). Add --prune to let it, or choose another --output."
            )

    def delete_slices(self, entries: Entries, prune: bool) -> None:
        """Delete the intermediate result files in slices/ of the shards whose rows are now committed.

        With `prune`, those of other shards or other settings are deleted too.
        """

        def is_needless(origin: Origin) -> bool:
            if origin.fingerprint != self.fingerprint or origin.shard_id not in self.shards:
                return prune
            entry = entries.get(origin.shard_id)
            return bool(entry and entry.latest.input_version == self.origins[self.shards[origin.shard_id]].version)

        names = ((re.fullmatch(SLICE_FILE, files.basename(file.uri)), file) for file in files.walk(self.slice_folder))
        files.delete_all([file.uri for found, file in names if found and is_needless(Origin(*found.group(1, 2, 3)))])
        files.tidy(self.slice_folder)

    def _known(self) -> Entries:
        """Return the log's records of the shards, with any for this run's settings that a rollback has withdrawn."""
        return self._same_system | self.entries

    def _exists_unlisted(self, uri: str) -> bool:
        if uri in self.removed:
            return False
        if f"{uri}/".startswith(tuple(f"{link}/" for link in self.listing.broken_links)):
            return True
        return bool(files.stat(uri) and files.identity(uri) not in self._listed_files)

    def _is_outdated(self, origin: Origin) -> bool:
        entry = self._same_system.get(origin.shard_id)
        if not entry or entry.latest.input_version != origin.version:
            return True
        is_damaged = origin.shard_id in self.damaged and not self.overwrites
        return is_damaged or bool(self._retry_rejected and entry.latest.counts.rejected)

    def _is_scored(self, origin: Origin) -> bool:
        slices = self._slices.get(origin, {})
        return bool(slices) and len(slices) == next(iter(slices)).count

    def _work(self, shard: File, origin: Origin) -> ShardWork:
        done = () if self._retry_rejected else (name.index for name in self._slices.get(origin, {}))
        others = {*self._slice_origins.get(origin.shard_id, ()), *self._slice_origins.get(origin.version, ())}
        if not self._retry_rejected:
            others.discard(origin)
        earlier = [file for other in sorted(others) for file in self._slices[other].values()]
        entry = self._same_system.get(origin.shard_id)
        if entry and origin.shard_id not in self.damaged:
            for version in entry.versions:
                if version.reusable:
                    earlier += files_of(self.log.data, version)
        most_rows = self.listing.most_rows.get(shard.uri)
        return ShardWork(shard, origin, self.slice_folder, frozenset(done), tuple(earlier), most_rows)

    def _arrival(self, shard_id: str, uri: str, input_version: str, stored: tuple[File, ...]) -> Arrival:
        entry, shard = self.entries.get(shard_id), self.shards.get(shard_id)
        same_file = {self.versions.of(shard, format_hash) for format_hash in self._formats} if shard else set()
        is_reread = bool(entry and entry.published and entry.published.input_version in same_file)
        return Arrival(shard_id, uri, input_version, stored, entry, is_reread)

    @cached_property
    def _listed_files(self) -> set[object]:
        return {files.identity(shard.uri) for shard in self.listing.shards}

    @cached_property
    def _by_input_version(self) -> Mapping[str, Entry]:
        return {entry.latest.input_version: entry for entry in self._same_system.values()}

    @cached_property
    def _slice_origins(self) -> Mapping[str, list[Origin]]:
        """Return an index of the intermediate result files that were scored with this run's settings.

        It maps each shard id, and each digest of a shard's content, to the origins (shard, content and settings) of
        such files.
        """
        origins = [origin for origin in self._slices if origin.fingerprint == self.fingerprint]
        return grouped((key, origin) for origin in origins for key in (origin.shard_id, origin.version))
