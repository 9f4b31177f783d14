"""These classes are the content of the log of a folder of results. They are stored by their fields' names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any, Self

from pydantic import model_validator

from recam.core.breakdown import Breakdown
from recam.core.formats import RESULTS_FORMAT_VERSION, Gates, MetricsDocument, RunDocument, Stored
from recam.core.metrics import Counts, summarize_counts
from recam.core.records import Rejection
from recam.outputs.fast_plan import describe_plan

PUBLISHED, WAITING = "published", "waiting"  # the fields of an entry that hold a version
VersionId = tuple[str, str]  # a shard id, and a role: PUBLISHED or WAITING


@dataclass(frozen=True, slots=True)
class Part:
    """A `Part` names one Parquet file in data/, and the list of its rejected rows if any. Neither ever changes."""

    name: str  # without the extension
    size: int
    md5: str
    rejected_md5: str | None = None
    surest_mistake: float | None = None  # the highest confidence of a wrong answer


@dataclass(frozen=True, slots=True)
class Version:
    """A `Version` describes the stored rows, scored and rejected, of one shard as it once was."""

    input_version: str  # empty if the rows are not all the rows of any version of the input
    parts: tuple[Part, ...]
    content: str  # a digest that is the same for the same rows, whenever they were written
    counts: Counts
    breakdown: Breakdown
    sample: str  # a few of its keys, by which a copy of it is found
    columns: str = ""  # the encoded schema of the kept columns
    first_rejection: Rejection | None = None
    published_by: dict[str, int] = field(default_factory=dict)  # row counts, for the runs that can still be undone
    reusable: bool = True  # False if its keys may stand for other passages than were scored


@dataclass(frozen=True, slots=True)
class Wait:
    """A `Wait` says why a shard's latest version is not published until --accept, even without its held rows."""

    since: str
    reasons: tuple[str, ...]
    rows: int = 0  # the rows that have passed, and wait with the version
    lost: int = 0  # the published rows that it lacks
    text_column: str | None = None  # the kept column that it would turn into text
    max_lost: float | None = None  # the run's --max-lost, which a rerun by hand may well lack
    undone: bool = False  # a rollback has withdrawn the version
    whatever_changes: bool = False  # no edit ends the wait, since nothing tells which rows were withdrawn


@dataclass(frozen=True, slots=True)
class Entry:
    """An `Entry` is the log's record of one shard: its published version, the version that waits, and its holds."""

    uri: str
    published: Version | None = None
    waiting: Version | None = None  # the latest version, if it is not published whole
    held: dict[str, int] = field(default_factory=dict)  # the rows of `waiting` in each hold
    wait: Wait | None = None
    arrived: int = 0  # the first commit of the last run that wrote the shard
    published_in: int = 0  # the commit that its copies are named after
    copied_since: int | None = None  # shards that have arrived from this commit on may have copies of its rows
    gone: bool = False  # it was found missing, so its held rows count for nothing unless they come back

    @property
    def by_role(self) -> dict[str, Version]:
        return {role: version for role, version in ((PUBLISHED, self.published), (WAITING, self.waiting)) if version}

    @property
    def versions(self) -> list[Version]:
        return list(self.by_role.values())

    @property
    def published_parts(self) -> tuple[Part, ...]:
        return self.published.parts if self.published else ()

    @property
    def published_rows(self) -> int:
        """Return the number of the shard's published predictions, which leaves out rejected rows."""
        return self.published.counts.scored.total() if self.published else 0

    @property
    def latest(self) -> Version:
        return self.versions[-1]


Entries = dict[str, Entry]  # by shard id, which is the digest of the URI


@dataclass(frozen=True)
class Hold:
    """A `Hold` is a group of rows that failed a gate together, or that one rollback withdrew."""

    since: str
    gates: Gates
    failed_gates: tuple[str, ...]
    rows: int = 0  # how many of them the corpus had, when a run last looked
    unlabelled: int = 0  # the rows that may lack a label, since they never had one
    undone_run: str | None = None  # the undone run that had published the rows. No gate can pass them.


@dataclass(frozen=True)
class Refusal:
    """A `Refusal` records an overwrite that failed a gate, or that a rollback withdrew."""

    hold: Hold
    rows: dict[str, int]  # by the shard's URI
    input_versions: dict[str, str]  # the versions that were judged, by shard id
    pages: tuple[str, ...] = ()  # the log's pages with the withdrawn entries


@dataclass(frozen=True)
class State:
    """A `State` is all that a folder of results holds at one commit: its settings, shards, holds and refusals."""

    description: dict[str, Any]  # the content of run.json
    pages: tuple[str, ...] = ()  # the files that hold its entries. A later one overrules the earlier ones.
    holds: dict[str, Hold] = field(default_factory=dict)
    refusals: dict[str, Refusal] = field(default_factory=dict)  # by fingerprint
    run: str | None = None  # the run that published the state
    time: str | None = None

    @property
    def run_document(self) -> RunDocument:
        return RunDocument.model_validate(self.description)

    @property
    def fingerprint(self) -> str:
        return self.run_document.settings.fingerprint


class Head(Stored):
    """A `Head` is the content of data/log.json, which is the last commit."""

    newest_format = RESULTS_FORMAT_VERSION
    number: int
    state: State
    earlier: tuple[State, ...]  # what each of the last publications replaced, the newest first
    metrics: dict[str, Any] | None  # the content of metrics.json, once a run has finished
    upgrading: bool = False  # files of an earlier format are still to be deleted

    @property
    def states(self) -> tuple[State, ...]:
        """Return the results folder's present state and then those that a rollback can restore, the newest first."""
        return (self.state, *self.earlier)

    @model_validator(mode="after")
    def _holds_whole_documents(self) -> Self:
        for state in self.states:
            RunDocument.model_validate(state.description)
        if self.metrics is not None:
            MetricsDocument.model_validate(self.metrics)
        return self


@dataclass(frozen=True)
class Overview:
    """An `Overview` holds a folder's settings, metrics, holds and publications. It is empty without results."""

    run: RunDocument | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    held: list[dict[str, Any]] = field(default_factory=list)  # as in metrics.json, with refused overwrites
    has_work: bool = False  # any row is stored, published or not
    publications: list[dict[str, Any]] = field(default_factory=list)  # the newest first


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def published_versions(entries: Entries) -> Iterator[Version]:
    return (entry.published for entry in entries.values() if entry.published)


def published_counts(entries: Entries) -> Counts:
    return Counts.total(version.counts for version in published_versions(entries))


def differently_published(first: Entries, second: Entries) -> set[str]:
    """Return the ids of the shards whose published files differ between two sets of entries."""

    def published(entries: Entries) -> set[tuple[str, tuple[Part, ...]]]:
        return {(shard_id, entry.published_parts) for shard_id, entry in entries.items() if entry.published}

    return {shard_id for shard_id, _ in published(first) ^ published(second)}


def holds_in_use(holds: Mapping[str, Hold], entries: Entries) -> dict[str, Hold]:
    used = {hold_id for entry in entries.values() for hold_id in entry.held}
    return {hold_id: hold for hold_id, hold in holds.items() if hold_id in used}


def describe_results(folder: str, state: State, entries: Entries, answered: int = 0) -> dict[str, Any]:
    """Return the content of metrics.json for a results folder: row counts, accuracies and held-back rows.

    `answered` is the number of rows that this run's models answered. The other scored rows count as reused.
    """
    counts, settings = published_counts(entries), state.run_document.settings
    metrics = summarize_counts(counts, counts.scored.total() - answered, settings)
    if held := describe_holds(state.holds, entries):
        metrics["held"] = held
    if settings.agreement:
        metrics |= describe_plan(folder, settings.fingerprint)
    return metrics


def describe_holds(holds: Mapping[str, Hold], entries: Entries) -> list[dict[str, Any]]:
    """Return the list under `held` in metrics.json, which says what is kept from publication and why.

    First come the groups of rows that failed a quality gate or were rolled back, and then the shards that wait as a
    whole.
    """
    described: dict[tuple[str, tuple[str, ...]], dict[str, Any]] = {}

    def add(since: str, reasons: tuple[str, ...], uri: str, rows: int, lost: int) -> None:
        item = described.setdefault((since, reasons), describe_hold(Hold(since, Gates(), reasons), {}))
        item["shards"][uri] = item["shards"].get(uri, 0) + rows
        item["rows"] += rows
        item["lost"] += lost

    waiting = sorted((entry for entry in entries.values() if entry.waiting and not entry.gone), key=attrgetter("uri"))
    for hold_id, hold in holds.items():
        for entry in waiting:
            if hold_id in entry.held:
                add(hold.since, hold.failed_gates, entry.uri, entry.held[hold_id], 0)
    for entry in waiting:
        if wait := entry.wait:
            add(wait.since, wait.reasons, entry.uri, wait.rows, wait.lost)
    return list(described.values())


def describe_hold(hold: Hold, rows: dict[str, int]) -> dict[str, Any]:
    """Describe one group of held-back rows for metrics.json: since when, how many, and which gates they failed.

    `rows` has the group's number of rows by the shard's URI.
    """
    failures = list(hold.failed_gates)
    return {"since": hold.since, "rows": sum(rows.values()), "failed_gates": failures, "shards": rows, "lost": 0}
