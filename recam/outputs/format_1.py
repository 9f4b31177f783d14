"""This module alone knows format 1 of results, which releases 0.1.0 and 0.2.0 wrote, and upgrades it.

In format 1, predictions/ had the published slices themselves, held/ those with held rows, and staging/ those not yet
judged.
"""

import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from recam.core.breakdown import Breakdown
from recam.core.digests import digest, key_of
from recam.core.errors import ShardError, UsageError
from recam.core.formats import RESULTS_FORMAT_VERSION, Gates, MetricsDocument, PreviousDocument, RunDocument, Stored
from recam.core.metrics import Counts
from recam.core.records import Question, Rejection, chunks
from recam.inputs.kept import common_schema, conformed, free_name
from recam.inputs.slices import read_shard
from recam.outputs.copies import COPY, METRICS, RUN
from recam.outputs.facts import HELD_IN
from recam.outputs.log import DATA, LOG, Log
from recam.outputs.parts import SLICES_PER_PART, Writer, files_of, join, read_facts, read_keys, store_version
from recam.outputs.row_keys import (
    KEY,
    Keys,
    RowRanges,
    concat_keys,
    content_key,
    decode_keys,
    distinct_in,
    encode_keys,
    may_be_mostly_in,
    numbers_in,
)
from recam.outputs.slices.columns import SCHEMA, SUMMARY_SCHEMA, builtin_names, kept_schema
from recam.outputs.slices.names import SLICES, STEM, Origin, SliceName, Slices, by_origin, list_slices
from recam.outputs.state import (
    Entries,
    Entry,
    Head,
    Hold,
    Overview,
    Refusal,
    State,
    Version,
    describe_hold,
    describe_results,
    published_counts,
)
from recam.outputs.stored_rows import DamagedFile, Footer, StoredRows, decode_file
from recam.storage import files, swap
from recam.storage.documents import DamagedDocument, read_document, write_document
from recam.storage.files import File

_PUBLISHED, _HELD, _STAGED = "predictions", "held", "staging"
_HOLDS, _REFUSAL = "held.json", "staging/refused.json"
FILES = (
    rf"(predictions|rejected|held|staging)/{STEM}\.(parquet|jsonl)|(held|ledger|staging/refused|ledger/\d{{8}})\.json"
    r"|\.previous/(publication\.json|[0-9a-f]{32}/.*)"
)
_FIRST_COMMIT = 1

log = logging.getLogger(__name__)


@dataclass
class _Footer:
    source: str
    counts: Counts
    rejections: list[Rejection]
    breakdown: Breakdown
    keys: str | None = None  # 0.1.0 stored none
    seen: RowRanges = field(default_factory=list)
    whole: bool = True  # False for a published slice without its held rows


class _HeldRows(Stored):
    source: str
    rows: RowRanges


class _Hold(Stored):
    since: str
    gates: Gates
    failed_gates: tuple[str, ...]
    shards: dict[str, _HeldRows]  # by origin

    @property
    def rows(self) -> dict[str, int]:
        return {held.source: sum(stop - start for start, stop in held.rows) for held in self.shards.values()}

    def converted(self) -> Hold:
        return Hold(self.since, self.gates, self.failed_gates, sum(self.rows.values()))


class _Holds(Stored):
    holds: list[_Hold]


_FOOTER = TypeAdapter(_Footer)


def overview(folder: str) -> Overview:
    """Return the settings, metrics and held-back rows of a results folder that has no commit log.

    Such a folder is empty or has the old format 1. Raise UsageError for a folder of format 2 that has lost its log.
    """
    run = read_document(files.join(folder, RUN), RunDocument)
    holds = _read_holds(folder) + _read_holds(folder, _REFUSAL)
    has_work = any(list_slices(files.join(folder, place)) for place in (_PUBLISHED, _HELD, _STAGED))
    held = [describe_hold(hold.converted(), hold.rows) for hold in holds]
    if run and run["format_version"] == RESULTS_FORMAT_VERSION and not has_work and files.matching(folder, COPY):
        raise UsageError(f"{folder} has lost {LOG}, which says what is published. Restore it, or use another folder.")
    return Overview(RunDocument.model_validate(run) if run else None, _read_metrics(folder) or {}, held, has_work)


def converted_aside(folder: str, description: dict[str, Any] | None) -> Log:
    """Convert results of the old format 1 into a temporary folder, and return the commit log of that copy.

    It is for commands that only read. Raise UsageError if the rows do not add up to those in metrics.json.
    """
    swap.finish_interrupted(folder, METRICS)
    scratch = tempfile.TemporaryDirectory(prefix="recam-")
    conversion = _Conversion(folder, scratch.name, _description(folder, description), reads_inputs=False)
    converted, stored = conversion.run(), _read_metrics(folder)
    if stored and not description and (found := published_counts(converted.entries()).rows) != stored["rows"]["read"]:
        raise UsageError(
            f"{folder} holds {found:,} rows, where its run left {stored['rows']['read']:,}. "
            "Run the scoring command again, which mends that."
        )
    converted.scratch = scratch
    return converted


def upgrade(folder: str, description: dict[str, Any] | None, guard: swap.LeaseCheck) -> Log:
    """Upgrade a results folder of the old format 1 in place, and return its new, uncommitted commit log.

    An empty folder is converted like any other.
    """
    swap.finish(folder, guard)
    conversion = _Conversion(folder, folder, _description(folder, description), reads_inputs=True)
    guard()
    # Both releases refuse a run.json of a later format, but 0.2.0 looks at the plan first.
    write_document(files.join(folder, RUN), conversion.description)
    marker = {"format_version": RESULTS_FORMAT_VERSION, "marker": METRICS, "lease": "", "outgoing": {}, "incoming": {}}
    write_document(files.join(folder, swap.PLAN), marker)
    return conversion.run()


def delete_old_files(folder: str) -> None:
    files.delete(files.join(folder, METRICS))
    files.delete_all([file.uri for file in files.matching(folder, FILES)])
    for place in (_HELD, _STAGED, "ledger", ".previous", "rejected"):
        files.tidy(files.join(folder, place))


def _description(folder: str, stand_in: dict[str, Any] | None) -> dict[str, Any]:
    overview(folder)  # which refuses a folder of format 2 that has lost its log
    if not (description := read_document(files.join(folder, RUN), RunDocument) or stand_in):
        raise UsageError(f"{folder} holds no finished run. Give the --output of a `recam score` that has ended.")
    return description | {"format_version": RESULTS_FORMAT_VERSION}


def _read_holds(folder: str, name: str = _HOLDS) -> list[_Hold]:
    try:
        return _Holds.model_validate(read_document(files.join(folder, name), _Holds) or {"holds": []}).holds
    except DamagedDocument:
        uri = files.join(folder, name)
        raise UsageError(f"{uri} is damaged. Delete it, and the held rows are judged again as new ones.") from None


def _read_metrics(folder: str) -> dict[str, Any] | None:
    with suppress(DamagedDocument):
        return read_document(files.join(folder, METRICS), MetricsDocument)
    return None


class _Conversion:
    """A `_Conversion` reads a folder of format 1, and writes its slices as parts and pages of format 2 to `target`."""

    def __init__(self, folder: str, target: str, description: dict[str, Any], reads_inputs: bool) -> None:
        self._folder, self._target, self.description, self._reads_inputs = folder, target, description, reads_inputs
        self._writer = Writer(files.join(target, DATA), 0)
        self._versions: dict[tuple[File, ...], tuple[str, Version] | None] = {}
        self._published, self._held = (list_slices(files.join(folder, place)) for place in (_PUBLISHED, _HELD))
        self._unjudged = self._take_unjudged()
        fingerprint = State(description).fingerprint
        if others := [file for name, file in self._published.items() if name.origin.fingerprint != fingerprint]:
            raise UsageError(f"{folder} holds results with other settings, such as {others[0].uri}. Restore its {RUN}.")

    def run(self) -> Log:
        """Convert a folder's results from format 1 to format 2, and return the new commit log, still uncommitted.

        It writes the data files, the log's records of the shards, and the scored rows that no quality gate has judged
        yet.
        """
        converted = Log(self._target, Head(number=0, state=State(self.description), earlier=(), metrics=None))
        old_holds = _read_holds(self._folder)
        entries, holds = self._entries(self._published, self._held, old_holds, _FIRST_COMMIT)
        entries = self._with_copies_noted(entries)
        refusals = {}
        for hold in _read_holds(self._folder, _REFUSAL):
            if origins := [Origin(*text.split("-")) for text in hold.shards]:
                versions = {origin.shard_id: origin.version for origin in origins}
                refusals[origins[0].fingerprint] = Refusal(hold.converted(), hold.rows, versions)
        state, earlier = State(self.description, converted.store(entries), holds, refusals), []
        previous = swap.read_previous(self._folder)
        if previous and previous.note.get("run"):
            state = replace(state, time=previous.published)
            # Shards that were added since are one more step, so that a rollback never passes over them.
            if later := self._added_since(previous):
                before = {shard_id: entry for shard_id, entry in entries.items() if shard_id not in later}
                earlier.append(replace(state, pages=converted.store(before)))
            earlier.append(self._state_before(previous, later, converted))
        in_holds = {origin for hold in old_holds for origin in hold.shards}
        staged = {name: file for name, file in self._held.items() if str(name.origin) not in in_holds}
        staged |= self._unjudged | list_slices(files.join(self._folder, _STAGED))
        files.in_parallel(self._stage, by_origin(staged).values())
        if metrics := _read_metrics(self._folder):
            answered = metrics["rows"]["scored"] - metrics["rows"]["reused"]
            metrics |= describe_results(self._folder, state, entries, answered)
        changes = {"state": state, "earlier": tuple(earlier), "metrics": metrics, "upgrading": bool(entries or staged)}
        converted.head = converted.head.model_copy(update=changes)
        return converted

    def _added_since(self, previous: PreviousDocument) -> set[str]:
        """Return the ids of the shards that an old-format folder gained after the publication it can roll back."""
        origins, added = set(previous.note.get("origins", ())), set(previous.added)
        known = (name for name in self._published if str(name.origin) in origins or f"{_PUBLISHED}/{name}" in added)
        return {name.origin.shard_id for name in self._published} - {name.origin.shard_id for name in known}

    def _take_unjudged(self) -> Slices:
        """Remove from the list of published files, and return, those that no quality gate has judged.

        A run of release 0.1.0 leaves such files if it dies between writing and judging them.
        """
        folder, judged = self._folder, set[str]()
        if not self._published or files.stat(files.join(folder, METRICS)) or files.walk(files.join(folder, "ledger")):
            return {}
        with suppress(ValueError, KeyError, TypeError):
            judged = set(json.loads((files.read_versioned(files.join(folder, "ledger.json")) or [b""])[0])["slices"])
        return {name: self._published.pop(name) for name in list(self._published) if str(name) not in judged}

    def _entries(
        self, published: Slices, held: Slices, old_holds: list[_Hold], arrived: int
    ) -> tuple[Entries, dict[str, Hold]]:
        """Convert an old-format folder's published and held-back result files into records for the commit log.

        Their rows are written as data files of the new format. Return the record of each shard, and the groups of
        held-back rows by their new ids.
        """
        groups, entries = by_origin(published), {}
        for origin, found in zip(groups, files.in_parallel(self._version, groups.values()), strict=True):
            if origin.shard_id in entries:
                first = next(iter(groups[origin].values()))
                raise UsageError(f"{first.uri} is of one of two versions of a shard. Delete the slices of the other.")
            if found:
                uri, version = found
                entries[origin.shard_id] = Entry(uri, version, arrived=arrived, published_in=_FIRST_COMMIT)
        holds, unlabelled = {f"{arrived}-{number}": hold for number, hold in enumerate(old_holds)}, Counter[str]()
        for origin, slices in by_origin(held).items():
            stem = str(origin)
            ranges = {hold_id: hold.shards[stem].rows for hold_id, hold in holds.items() if stem in hold.shards}
            if ranges and (found := self._version(dict(sorted((groups.get(origin, {}) | slices).items())), ranges)):
                uri, version = found
                facts, rows = read_facts(files_of(self._writer.data, version)), {}
                for hold_id in ranges:
                    in_hold = facts[facts["status"] == HELD_IN + hold_id]
                    rows[hold_id] = len(in_hold)
                    unlabelled[hold_id] += int(((in_hold["label"] < 0) | in_hold["seen"]).sum())
                entry = entries.get(origin.shard_id) or Entry(uri, arrived=arrived)
                entries[origin.shard_id] = replace(entry, waiting=version, held=rows)
        return entries, {
            hold_id: replace(hold.converted(), unlabelled=unlabelled[hold_id]) for hold_id, hold in holds.items()
        }

    def _with_copies_noted(self, entries: Entries) -> Entries:
        """Return the shards' log records, with `copied_since` set where most rows seem to be in other shards too.

        Format 1 did not notice when input files were compacted. With this mark, the results of an original that is gone
        give way to those of its copies.
        """
        if not self._reads_inputs:
            return entries
        samples = np.unique(decode_keys(*(entry.latest.sample for entry in entries.values())))

        def sample_hits(entry: Entry) -> Keys:
            return distinct_in(read_keys(files_of(self._writer.data, entry.latest)), samples)

        keys, holders = np.unique(concat_keys(files.in_parallel(sample_hits, entries.values())), return_counts=True)
        shared = keys[holders > 1]
        return {
            shard_id: replace(entry, copied_since=_FIRST_COMMIT)
            if may_be_mostly_in(entry.latest.sample, shared)
            else entry
            for shard_id, entry in entries.items()
        }

    def _state_before(self, previous: PreviousDocument, later: set[str], converted: Log) -> State:
        """Rebuild the state that an old-format results folder had before its last publication, and return it.

        It comes from the files that .previous/ keeps for a rollback, and is written in the new format. `later` has the
        shards added since, which are left out.
        """
        place, added = files.join(self._folder, previous.place("")).rstrip("/"), set(previous.added)
        description = previous.note["run"] | {"format_version": RESULTS_FORMAT_VERSION}
        restored = list_slices(files.join(place, _PUBLISHED))
        origins = {name.origin.shard_id: name.origin for name in restored}
        staying = {
            name: file
            for name, file in self._published.items()
            if f"{_PUBLISHED}/{name}" not in added
            and name.origin.shard_id not in later
            and origins.get(name.origin.shard_id, name.origin) == name.origin
        }
        entries, holds = self._entries(staying | restored, list_slices(files.join(place, _HELD)), _read_holds(place), 0)
        return State(description, converted.store(entries), holds)

    def _version(self, slices: Slices, held: Mapping[str, RowRanges] = {}) -> tuple[str, Version] | None:
        """Rewrite one shard's old-format result files as data files of the new format.

        Return the shard's URI and the description of the written rows, or None if all the old files are damaged.
        """
        if (key := tuple(slices.values())) in self._versions:
            return self._versions[key]
        reader = _SliceReader(self._reads_inputs)

        def joined() -> Iterator[StoredRows]:
            for group in chunks((rows for _, rows in reader.read(slices, held)), SLICES_PER_PART):
                yield join(group, common_schema(kept_schema(rows.table.schema) for rows in group), self._writer)

        self._versions[key] = None
        parts, name = joined(), next(iter(slices))
        if first := next(parts, None):
            version = store_version(chain([first], parts), name.origin.version, self._writer).version
            if reader.whole_slices != name.count:
                version = replace(version, input_version="")
            self._versions[key] = reader.uri, replace(version, reusable=reader.is_reusable)
        return self._versions[key]

    def _stage(self, slices: Slices) -> None:
        """Convert old-format result files that no quality gate has judged, and write them to slices/.

        The next run then reuses their answers.
        """
        reader = _SliceReader(self._reads_inputs)
        for name, rows in reader.read(slices, {}):
            if reader.lacked_keys:  # 0.1.0 cut some files into other rows, so its slices only lend their answers
                name = name._replace(origin=name.origin._replace(version=digest(name.origin.version)))
            if reader.is_reusable:
                files.write(files.join(self._target, SLICES, str(name)), rows.encode())


class _SliceReader:
    """A `_SliceReader` reads the format 1 slices of one origin, and converts them to format 2."""

    def __init__(self, reads_input: bool) -> None:
        self._reads_input = reads_input
        self._input: dict[int, tuple[int, set[int]]] | None = None  # by row number: the row's key and its `_traces`
        self._moved: dict[int, int] = {}  # the same keys by trace, for rows whose numbers have changed
        self.uri, self.whole_slices, self.lacked_keys, self.is_reusable = "", 0, False, True

    def read(self, slices: Slices, held: Mapping[str, RowRanges]) -> Iterator[tuple[SliceName, StoredRows]]:
        for name, file in slices.items():
            try:
                table, old = decode_file(file.uri, files.read(file.uri), _FOOTER)
            except DamagedFile:
                log.warning("%s is damaged. Its rows are scored again, if its shard is among the inputs.", file.uri)
                continue
            self.uri, self.whole_slices = old.source, self.whole_slices + old.whole
            keys = self._keys_from_input(name, table, old) if old.keys is None else old.keys
            footer = Footer(RESULTS_FORMAT_VERSION, old.counts, old.rejections, old.breakdown, keys, old.seen)
            rows = StoredRows(_with_present_columns(table), footer)
            statuses = rows.facts()["status"]
            for hold_id, ranges in held.items():
                statuses[np.isin(rows.numbers, list(numbers_in(ranges)))] = HELD_IN + hold_id
            yield name, rows.with_statuses(statuses)

    def _keys_from_input(self, name: SliceName, table: pa.Table, old: _Footer) -> str:
        """Return the encoded row hashes for a result file of release 0.1.0, which stored none.

        They are computed by finding the file's rows in the input. A row that the input no longer has gets a hash that
        matches nothing.
        """
        if self._input is None:
            self._input, self.lacked_keys = {}, True
            with suppress(ShardError, UsageError):
                if self._reads_input and (shard := files.stat(old.source)):
                    self.is_reusable = digest(shard.version) == name.origin.version  # 0.1.0 stored no passage
                    self._input = {row.row: (content_key(row), _traces(row)) for row in read_shard(shard, None)}
                    self._moved = {trace: key for key, traces in self._input.values() for trace in traces}
        stored = table.select(["row", "question", "options", "passage_words"]).to_pylist()
        traces = {row["row"]: key_of(row["question"], *row["options"], row["passage_words"]) for row in stored}
        traces |= {rejection.row: key_of(rejection.excerpt) for rejection in old.rejections}
        keys = []
        for number, trace in sorted(traces.items()):
            key, expected = self._input.get(number, (0, set()))
            elsewhere = None if self.is_reusable else self._moved.get(trace)
            keys.append(key if trace in expected else elsewhere or key_of(name.origin, number))
        return encode_keys(np.array(keys, KEY))


def _traces(row: Question | Rejection) -> set[int]:
    """Return the hashes by which an input row can be recognized in the results that release 0.1.0 stored.

    They cover both cases: that the release scored the row, and that it rejected it.
    """
    if isinstance(row, Rejection):
        return {row.key}
    return {key_of(row.text, *row.options, len(row.passage.split())), key_of(row.text[:200])}


def _with_present_columns(table: pa.Table) -> pa.Table:
    """Convert a table of format 1 to the present schema, with its kept columns at the end.

    The run that answered a row stands in for the run that published it. 0.1.0 named neither.
    """
    builtin_count = table.column_names.index("run") + 1 if "run" in table.column_names else table.num_columns
    converted = conformed(
        table.select(range(builtin_count)),
        SCHEMA if "prediction" in table.column_names[:builtin_count] else SUMMARY_SCHEMA,
    )
    converted = converted.set_column(converted.num_columns - 1, "published_by", converted["run"].fill_null(""))
    for place in range(builtin_count, table.num_columns):
        converted = converted.append_column(
            free_name(table.column_names[place], builtin_names(converted.schema)), table.column(place)
        )
    return converted
