"""A folder of results, as one run sees it: with its settings and its shards, what is left to score and to judge?"""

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
from recam.outputs.slices.names import PARTIAL, SLICES, STEM, Origin, by_origin, list_slices
from recam.outputs.slices.versions import ShardVersions, format_digest
from recam.outputs.state import Entries, Entry
from recam.storage import files
from recam.storage.files import File


@dataclass(frozen=True)
class ShardWork:
    """What is missing of one shard."""

    shard: File
    origin: Origin
    slice_folder: str
    done: frozenset[int]  # slices, by index
    earlier: tuple[File, ...]  # files that may hold its rows' answers
    most_rows: int | None = None  # in a sample

    @property
    def uri(self) -> str:
        return self.shard.uri


def describe_run(settings: ScoreSettings, form: RowFormat) -> dict[str, Any]:
    """Return the content of run.json, without the hardware."""
    return {
        "format_version": RESULTS_FORMAT_VERSION,
        "versions": library_versions(),
        "settings": settings.model_dump(mode="json"),
        "row_format": form.model_dump(mode="json", exclude_defaults=True),
    }


class ResultsFolder:
    def __init__(
        self,
        folder: str,
        log: Log,
        description: dict[str, Any],
        listing: Listing,
        retry_rejected: bool = False,
        damaged: Collection[str] = (),
    ) -> None:
        """`damaged` has the ids of the shards that have lost a stored file."""
        run = RunDocument.model_validate(description)
        self.folder, self.log, self.description, self.listing = folder, log, description, listing
        self.settings, self.row_format, self.fingerprint = run.settings, run.row_format, run.settings.fingerprint
        self.damaged, self._retry_rejected = damaged, retry_rejected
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
        form = format_digest(self.row_format)
        self._formats = {"", form, format_digest(log.state.run_document.row_format)}
        self.origins = {
            shard: Origin(shard_id, self.versions.of(shard, form), self.fingerprint)
            for shard_id, shard in self.shards.items()
        }
        self.outdated = {shard: origin for shard, origin in self.origins.items() if self._is_outdated(origin)}
        # The URIs of files with results that their tables have dropped. They count as gone, and need no --prune.
        self.removed = frozenset(
            filter(listing.is_removed, (one.uri for one in (self._same_system | self.entries).values()))
        )
        self._is_there: dict[str, bool] = {}  # by URI, for shards that are not listed

    def begin(self) -> None:
        """Call before the first slice is written, so that a second try knows the settings and the hub's revisions."""
        if not self.entries and self.log.state.description != self.description:
            self.log.commit(state=replace(self.log.state, description=self.description))

    def work(self) -> list[ShardWork]:
        missing = (item for item in self.outdated.items() if self._retry_rejected or not self._is_scored(item[1]))
        return [self._work(shard, origin) for shard, origin in missing]

    def reusable(self) -> ReusableShards:
        usable = {name: entry for name, entry in self._same_system.items() if name not in self.damaged}
        return ReusableShards(self.log.data, usable)

    def shards_by_state(self) -> dict[str, list[File]]:
        states: dict[str, list[File]] = {"new": [], "changed": [], "unfinished": [], "finished": []}
        for shard, origin in self.origins.items():
            if shard not in self.outdated or self._is_scored(origin) or self.rows_of_same_file(shard) is not None:
                states["finished"].append(shard)
            elif origin in self._slices:
                states["unfinished"].append(shard)
            else:
                states["changed" if origin.source in self.entries else "new"].append(shard)
        return states

    def rows_of_same_file(self, shard: File) -> int | None:
        """Return the number of a shard's rows, if it has results for its present version."""
        origin = self.origins[shard]
        entry = self._same_system.get(origin.source)
        return entry.latest.counts.input_rows if entry and entry.latest.input_version == origin.version else None

    def answered_rows(self, shard: File) -> int:
        """Return how many rows with answers a shard had when it was last read, under this name or another."""
        origin = self.origins[shard]
        entry = self._same_system.get(origin.source) or self._by_input_version.get(origin.version)
        return entry.latest.counts.input_rows if entry else 0

    def scored_slices(self, shard: File) -> int:
        """Return how many of a shard's slices are scored, and not yet judged."""
        return len(self._slices.get(self.origins[shard], {}))

    def arrivals(self, unreadable: Collection[str], with_waiting: bool) -> list[Arrival]:
        """Return the shards that are scored and not judged. If there are any, those that wait come too."""
        self._slices, arrivals = by_origin(list_slices(self.slice_folder)), {}
        for shard, origin in self.outdated.items():
            if origin.source not in unreadable:
                if not self._is_scored(origin):
                    raise RecamError(f"Slices of {shard.uri} have vanished from {self.slice_folder}. Run again.")
                slices = tuple(self._slices[origin].values())
                arrivals[origin.source] = self._arrival(origin.source, shard.uri, origin.version, slices)
        for name, entry in self._same_system.items() if arrivals or with_waiting or self.overwrites else ():
            is_due = name in self.shards if self.overwrites else entry.waiting and not entry.gone
            if is_due and name not in arrivals and name not in self.damaged:
                stored = self._arrival(
                    name, entry.uri, entry.latest.input_version, files_of(self.log.data, entry.latest)
                )
                arrivals[name] = replace(stored, has_waited=True)
        return list(arrivals.values())

    def carried_over(self) -> Entries:
        """Return what an overwrite keeps of shards that are not listed: the results that a rollback had withdrawn."""
        return {
            name: Entry(entry.uri, entry.published)
            for name, entry in self._same_system.items()
            if name not in self.shards and entry.published
        }

    def vanished(self) -> list[str]:
        """Return the URIs of the shards that have published rows, and are not listed."""
        return sorted(entry.uri for name, entry in self.entries.items() if entry.published and name not in self.shards)

    def moved(self) -> dict[str, str]:
        """Return the vanished shards whose very files are listed under other names."""
        found = ((self._by_input_version.get(origin.version), shard) for shard, origin in self.outdated.items())
        return {entry.uri: shard.uri for entry, shard in found if entry and digest(entry.uri) not in self.shards}

    def gone_among(self, shard_ids: Iterable[str]) -> set[str]:
        """Return those that are not there any more, as against those that this listing has only missed."""
        known = self._same_system | self.entries
        uris = {name: known[name].uri for name in shard_ids if name not in self.shards}
        unknown = [uri for uri in uris.values() if uri not in self._is_there]
        self._is_there.update(zip(unknown, files.in_parallel(self._exists_unlisted, unknown), strict=True))
        return set(compress(uris, (not self._is_there[uri] for uri in uris.values())))

    def look_for_gone(self) -> set[str]:
        """Note which shards with held or copied rows have gone or come back, and return them."""
        entries = self.entries
        watched = (name for name, entry in entries.items() if entry.waiting or entry.copied_since is not None)
        changed = self.gone_among(name for name in watched if not entries[name].gone)
        changed |= {name for name, entry in entries.items() if entry.gone and name in self.shards}
        for name in changed:
            entries[name] = replace(entries[name], gone=not entries[name].gone)
        return changed

    def require_complete_listing(self, prune: bool) -> None:
        """Refuse a run that would remove the results of a shard that it has not been given."""
        if not prune and not self.overwrites:
            return
        flag, known = "--prune" if prune else "--overwrite", self._same_system | self.entries
        if self.listing.broken_links:
            link = self.listing.broken_links[0]
            raise UsageError(f"{flag} is refused, since the input {link} is a link to nothing. Mend or remove it.")
        gone = self.gone_among(known)
        if left_out := sorted(known[name].uri for name in known.keys() - self.shards.keys() - gone):
            raise UsageError(
                f"{flag} is refused, since {left_out[0]} is still there but is not among the inputs. "
                "Give all the inputs, or move that file away."
            )
        dropped = sorted(
            {known[name].uri for name in gone - self.carried_over().keys() if known[name].published} - self.removed
        )
        if dropped and not prune:
            raise UsageError(
                f"--overwrite would drop the results of shards that are gone, such as {dropped[0]} ({len(dropped):,} "
                "in all). Add --prune to let it, or choose another --output."
            )

    def delete_slices(self, entries: Entries, prune: bool) -> None:
        """Delete the slices that `entries` have made needless, and with `prune` all but those of listed shards."""

        def is_needless(origin: Origin) -> bool:
            if origin.fingerprint != self.fingerprint or origin.source not in self.shards:
                return prune
            entry = entries.get(origin.source)
            return bool(entry and entry.latest.input_version == self.origins[self.shards[origin.source]].version)

        names = (
            (re.fullmatch(rf"{STEM}\.parquet({PARTIAL})?", files.basename(file.uri)), file)
            for file in files.walk(self.slice_folder)
        )
        files.delete_all([file.uri for name, file in names if name and is_needless(Origin(name[1], name[2], name[3]))])
        files.tidy(self.slice_folder)

    def _exists_unlisted(self, uri: str) -> bool:
        if uri in self.removed:
            return False
        if f"{uri}/".startswith(tuple(f"{link}/" for link in self.listing.broken_links)):
            return True
        return bool(files.stat(uri) and files.identity(uri) not in self._listed_files)

    def _is_outdated(self, origin: Origin) -> bool:
        entry = self._same_system.get(origin.source)
        if not entry or entry.latest.input_version != origin.version:
            return True
        is_damaged = origin.source in self.damaged and not self.overwrites
        return is_damaged or bool(self._retry_rejected and entry.latest.counts.rejected)

    def _is_scored(self, origin: Origin) -> bool:
        slices = self._slices.get(origin, {})
        return bool(slices) and len(slices) == next(iter(slices)).count

    def _work(self, shard: File, origin: Origin) -> ShardWork:
        done = () if self._retry_rejected else (name.index for name in self._slices.get(origin, {}))
        others = {*self._slice_origins.get(origin.source, ()), *self._slice_origins.get(origin.version, ())}
        others = others if self._retry_rejected else others - {origin}
        earlier = [file for other in sorted(others) for file in self._slices[other].values()]
        entry = self._same_system.get(origin.source)
        for version in entry.versions if entry and origin.source not in self.damaged else ():
            earlier += files_of(self.log.data, version) if version.reusable else ()
        most_rows = self.listing.most_rows.get(shard.uri)
        return ShardWork(shard, origin, self.slice_folder, frozenset(done), tuple(earlier), most_rows)

    def _arrival(self, shard_id: str, uri: str, input_version: str, stored: tuple[File, ...]) -> Arrival:
        entry, shard = self.entries.get(shard_id), self.shards.get(shard_id)
        same_file = {self.versions.of(shard, form) for form in self._formats} if shard else set()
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
        """The origins of this system's slices, both by their shard's id and by its version."""
        origins = [origin for origin in self._slices if origin.fingerprint == self.fingerprint]
        return grouped((key, origin) for origin in origins for key in (origin.source, origin.version))
