"""Scored rows as one Parquet file. Their keys, tallies and rejected rows are in the footer, and commit with it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import TypeAdapter

from recam.core import heartbeat
from recam.core.breakdown import Breakdown
from recam.core.digests import key_of
from recam.core.errors import RecamError
from recam.core.formats import RESULTS_FORMAT_VERSION
from recam.core.metrics import Counts
from recam.core.records import MAX_GAPS, Answer, Question, Rejection
from recam.core.rouge import ROUGE_TYPES, rouge_of
from recam.core.text import UNKNOWN_LETTER
from recam.inputs.kept import Cells, as_json, as_text, free_name, kept_columns
from recam.inputs.rows import MAX_NAME_LENGTH
from recam.outputs.row_keys import KEY, Keys, RowRanges, content_key, decode_keys, encode_keys, numbers_in, ranges_of
from recam.outputs.slices.columns import EMPTY_ROW, SCHEMA, SUMMARY_SCHEMA, kept_schema, own_names
from recam.storage import files

# A row's status is one of these, or one of the prefixes followed by a name.
NEW, PASSED = "new", "passed"
HELD_IN, PUBLISHED_BY = "hold:", "run:"

AnyFooter = TypeVar("AnyFooter")
PredictionRow = dict[str, Any]  # one row of SCHEMA, and `seen`
Facts = NDArray[np.void]  # one record of FACTS for each input row or gap, scored or rejected, in order
FACTS = np.dtype(
    [
        ("number", np.int64),
        ("gap_number", np.int16),  # -1 for none
        ("key", KEY),
        ("identity", KEY),  # of its key, label and subtask together
        ("status", object),
        ("subtask", object),
        ("label", np.int8),  # -1 for none, as in the next
        ("prediction", np.int8),
        ("confidence", np.float32),
        ("rouge", np.float32, len(ROUGE_TYPES)),
        *((name, np.bool_) for name in ("scored", "seen", "truncated", "without_passage", "garbled", "has_reference")),
    ]
)
FACT_COLUMNS = (
    "subtask",
    "label",
    "prediction",
    "probabilities",
    "truncated",
    "passage_words",
    "summary",
    "rouge_scores",
)
_POSITIONS_PER_ROW = MAX_GAPS + 1
_FOOTER_KEY = b"recam"


@dataclass(eq=False)
class DamagedFile(RecamError):
    uri: str

    def __str__(self) -> str:
        return f"{self.uri} is damaged or lost. Run the scoring command again, which mends that."


@dataclass(frozen=True)
class Footer:
    format_version: int
    counts: Counts
    rejections: list[Rejection]
    breakdown: Breakdown
    keys: str = ""  # each row's content key, rejected or not
    seen: RowRanges = field(default_factory=list)  # in training, by the rows' numbers
    held: dict[str, RowRanges] = field(default_factory=dict)  # by hold, as places among the keys


_FOOTER = TypeAdapter(Footer)


class ScoredRow(NamedTuple):
    """What is stored of an input row. That is not its passage."""

    row: int
    gap_number: int | None
    key: int
    outcome: PredictionRow | Rejection
    kept: Cells | None


@dataclass(frozen=True)
class ScoredRows:
    """The content of a slice or a part."""

    table: pa.Table
    footer: Footer

    @classmethod
    def read(cls, uri: str, columns: Iterable[str] | None = None) -> "ScoredRows":
        found = files.read_versioned(uri)
        return cls.decode(uri, found[0] if found else b"", columns)

    @classmethod
    def decode(cls, uri: str, content: bytes, columns: Iterable[str] | None = None) -> "ScoredRows":
        """Decode those of `columns` that the file has, or all."""
        return cls(
            *decode_file(
                uri, content, _FOOTER, None if columns is None else {*columns, "row", "gap_number", "published_by"}
            )
        )

    @classmethod
    def tallied(
        cls,
        table: pa.Table,
        rejections: list[Rejection],
        keys: Keys,
        seen: RowRanges,
        predictions: list[PredictionRow] | None = None,
    ) -> "ScoredRows":
        """Return the rows with a footer that counts them. `predictions` spares turning `table` into them."""
        footer = Footer(RESULTS_FORMAT_VERSION, Counts(), rejections, Breakdown(), encode_keys(keys), seen)
        rows = cls(table, footer)
        kept = {name: rows.texts(name) for name in kept_schema(table.schema).names}
        breakdown = Breakdown.of(rows.predictions() if predictions is None else predictions, kept)
        return cls(table, replace(footer, counts=count(rows.facts()), breakdown=breakdown))

    def encode(self) -> bytes:
        content = pa.BufferOutputStream()
        schema = self.table.schema.remove_metadata()
        with pq.ParquetWriter(content, schema, compression="zstd", write_page_checksum=True) as writer:
            writer.write_table(self.table)
            writer.add_key_value_metadata({_FOOTER_KEY: _FOOTER.dump_json(self.footer, exclude_defaults=True)})
        return content.getvalue().to_pybytes()

    @property
    def keys(self) -> Keys:
        return decode_keys(self.footer.keys)

    @property
    def numbers(self) -> NDArray[np.int64]:
        """The numbers of all its rows, in order. A row with many gaps is there once for each."""
        return np.sort(self._positions) // _POSITIONS_PER_ROW

    @property
    def places(self) -> NDArray[np.int64]:
        """For each row of the table, its place among `numbers`."""
        positions = self._positions
        return np.searchsorted(np.sort(positions), positions[: len(self.table)])

    @cached_property
    def _positions(self) -> NDArray[np.int64]:
        """Numbers that sort by row and then by gap, for the rows of the table and then for the rejected ones."""
        scored = self.table["row"].to_numpy() * _POSITIONS_PER_ROW
        if "gap_number" in own_names(self.table.schema):
            scored = scored + self.table["gap_number"].fill_null(-1).to_numpy() + 1
        rejected = (
            one.row * _POSITIONS_PER_ROW + (0 if one.gap_number is None else one.gap_number + 1)
            for one in self.footer.rejections
        )
        return np.concatenate([scored, np.fromiter(rejected, np.int64)])

    def predictions(self, by: Sequence[str] = ()) -> list[PredictionRow]:
        """Return recam's own columns. With `by`, a row has those columns' values as texts, under that key."""
        seen = set(numbers_in(self.footer.seen))
        table = self.table.select(own_names(self.table.schema))
        rows = [EMPTY_ROW | row | {"seen": row["row"] in seen} for row in table.to_pylist()]
        for row, *values in zip(rows, *map(self.texts, by), strict=True) if by else ():
            row["by"] = values
        return rows

    def texts(self, name: str) -> Iterator[str]:
        table = self.table
        column = table[name].combine_chunks() if name in table.column_names else pa.nulls(len(table))
        return (as_text(column.slice(row, 1)) or "" for row in range(len(table)))

    def facts(self) -> Facts:
        table, numbers, places = self.table, self.numbers, self.places
        facts = np.zeros(len(numbers), FACTS)
        facts["number"], facts["key"], facts["status"] = numbers, self.keys, PASSED
        facts["gap_number"] = np.sort(self._positions) % _POSITIONS_PER_ROW - 1
        facts["label"] = facts["prediction"] = -1
        facts["scored"][places] = True
        facts["seen"] = np.isin(numbers, list(numbers_in(self.footer.seen)))
        facts["subtask"][places] = _mapped(table["subtask"], lambda name: name)
        facts["status"][places] = _mapped(
            table["published_by"], lambda run: PASSED if run is None else PUBLISHED_BY + run
        )
        facts["truncated"][places] = table["truncated"].fill_null(False).to_numpy()
        facts["without_passage"][places] = table["passage_words"].to_numpy() == 0
        facts["garbled"][places] = pc.match_substring(table["summary"], UNKNOWN_LETTER).fill_null(False).to_numpy()
        if "rouge_scores" in own_names(table.schema):
            judged = places[table["rouge_scores"].is_valid().to_numpy()]
            facts["has_reference"][judged] = True
            facts["rouge"][judged] = pc.list_flatten(table["rouge_scores"]).to_numpy().reshape(-1, len(ROUGE_TYPES))
        if "prediction" in own_names(table.schema) and len(table):
            chosen, probabilities = (
                table["prediction"].fill_null(-1).to_numpy(),
                table["probabilities"].combine_chunks(),
            )
            answered = chosen >= 0
            starts = probabilities.offsets.to_numpy()[:-1]
            facts["confidence"][places[answered]] = probabilities.values.to_numpy()[(starts + chosen)[answered]]
            facts["prediction"][places], facts["label"][places] = chosen, table["label"].fill_null(-1).to_numpy()
        label_hashes = map(_label_hash, facts["label"].tolist(), facts["subtask"].tolist())
        facts["identity"] = facts["key"] ^ np.fromiter(label_hashes, KEY, len(facts))
        for hold, ranges in self.footer.held.items():
            facts["status"][list(numbers_in(ranges))] = HELD_IN + hold
        return facts

    def only(self, wanted: NDArray[np.bool_]) -> "ScoredRows":
        """Return the rows for which `wanted` is true. It has a value for each of `numbers`."""
        if wanted.all():
            return self
        numbers, new_places = set(self.numbers[wanted].tolist()), (wanted.cumsum() - 1).tolist()

        def remaining(places: RowRanges) -> RowRanges:
            return ranges_of(new_places[place] for place in numbers_in(places) if wanted[place])

        table = self.table.filter(pa.array(wanted[self.places], pa.bool_()))
        rejections = list(compress(self.footer.rejections, np.delete(wanted, self.places)))
        seen = ranges_of(number for number in numbers_in(self.footer.seen) if number in numbers)
        rows = ScoredRows.tallied(table, rejections, self.keys[wanted], seen)
        held = {hold: left for hold, ranges in self.footer.held.items() if (left := remaining(ranges))}
        return ScoredRows(table, replace(rows.footer, held=held))

    def with_statuses(self, statuses: NDArray[np.object_]) -> "ScoredRows":
        """Return the rows with the run that published each, and with the holds. There is one for each of `numbers`."""
        distinct = set(statuses.tolist())
        runs = {status: status.removeprefix(PUBLISHED_BY) for status in distinct if status.startswith(PUBLISHED_BY)}
        column = pa.array(list(map(runs.get, statuses[self.places])), pa.string())
        table = self.table.set_column(self.table.column_names.index("published_by"), "published_by", column)
        held = {
            status.removeprefix(HELD_IN): ranges_of(np.flatnonzero(statuses == status).tolist())
            for status in distinct
            if status.startswith(HELD_IN)
        }
        return ScoredRows(table, replace(self.footer, held=held))


def decode_file(
    uri: str, content: bytes, footer: TypeAdapter[AnyFooter], columns: set[str] | None = None
) -> tuple[pa.Table, AnyFooter]:
    heartbeat.tick()
    try:
        # A thread of Arrow's that still holds Python's bytes when the interpreter ends aborts the process.
        file = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False, page_checksum_verification=True)
        table = file.read(columns and [name for name in file.schema_arrow.names if name in columns], use_threads=False)
        if len(table) != file.metadata.num_rows:
            raise ValueError("rows are missing")
        return table, footer.validate_json(file.metadata.metadata[_FOOTER_KEY])
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise DamagedFile(uri) from error


def scored(
    row: Question | Rejection, outcome: Answer | Rejection, origin: Mapping[str, Any], seen: bool = False
) -> ScoredRow:
    """Return what is stored of a row. `origin` has the columns that come with the answer, such as `run`."""
    if isinstance(outcome, Rejection):
        return ScoredRow(row.row, row.gap_number, content_key(row), outcome, row.kept)
    assert isinstance(row, Question)
    prediction = {
        "source": row.source,
        "row": row.row,
        "id": row.id,
        "subtask": row.subtask,
        "label": row.label,
        "question": row.shown_text,
        "options": row.options,
        "passage_words": len(row.passage.split()) + (len(row.text.split()) if row.gaps else 0),
        "seen": seen,
        **origin,
        **outcome.columns(row),
    }
    if row.reference:
        prediction["rouge_scores"] = rouge_of(outcome.summary or "", row.reference)
    return ScoredRow(row.row, row.gap_number, content_key(row), prediction, row.kept)


def write_slice(uri: str, rows: Sequence[ScoredRow], of_summaries: bool = False) -> None:
    """Store rows that are in order."""
    schema = SUMMARY_SCHEMA if of_summaries else SCHEMA
    taken = {*schema.names, "reason", "excerpt"}
    predictions = [row.outcome for row in rows if isinstance(row.outcome, dict)]
    table = pa.Table.from_pylist(predictions, schema)
    for name, column in kept_columns([row.kept for row in rows if isinstance(row.outcome, dict)], taken).items():
        table = table.append_column(name, column)
    rejections = [
        replace(row.outcome, kept=_shortened(row.kept, taken), key=0)
        for row in rows
        if isinstance(row.outcome, Rejection)
    ]
    keys = np.array([row.key for row in rows], KEY)
    seen = ranges_of(dict.fromkeys(row["row"] for row in predictions if row["seen"]))
    files.write(uri, ScoredRows.tallied(table, rejections, keys, seen, predictions).encode())


def answer_of(row: PredictionRow) -> Answer:
    details = row["decided_by"], row["truncated"], row["summary"], tuple(row["top_words"])
    return Answer(row["prediction"], tuple(row["probabilities"]), *details)


def count(facts: Facts) -> Counts:
    rows = facts[facts["scored"]]
    counts = Counts(rejected=len(facts) - len(rows))
    counts.truncated, counts.without_passage = int(rows["truncated"].sum()), int(rows["without_passage"].sum())
    columns = (rows[name].tolist() for name in ("subtask", "label", "prediction", "confidence", "seen"))
    for subtask, label, prediction, confidence, seen in zip(*columns, strict=True):
        counts.record(subtask, None if label < 0 else label, None if prediction < 0 else prediction, confidence, seen)
    counts.garbled, counts.further_gaps = int(rows["garbled"].sum()), int((facts["gap_number"] > 0).sum())
    if references := int(rows["has_reference"].sum()):
        counts.references, counts.rouge = (
            references,
            dict(zip(ROUGE_TYPES, rows["rouge"].sum(0, float).tolist(), strict=True)),
        )
    gaps = rows[(rows["gap_number"] >= 0) & (rows["label"] >= 0) & ~rows["seen"]]
    for of_row in np.split(gaps, np.flatnonzero(np.diff(gaps["number"])) + 1) if len(gaps) else ():
        counts.record_gaps(of_row["subtask"][0], len(of_row), int((of_row["label"] == of_row["prediction"]).sum()))
    return counts


@lru_cache(maxsize=1024)
def _label_hash(label: int, subtask: object) -> int:
    return key_of(label, repr(subtask))


def _mapped(column: pa.ChunkedArray, convert: Callable[[Any], Any]) -> NDArray[np.object_]:
    """Convert each distinct value once, so that equal values share one object."""
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return np.array(list(map(convert, encoded.dictionary.to_pylist())), object)[encoded.indices.to_numpy()]


def _shortened(cells: Cells | None, taken: set[str]) -> dict[str, Any] | None:
    """Cut a rejected row's kept cells for the footer, which is read whole and often."""

    def short(cell: Any) -> Any:
        text = as_text(cell) or ""
        return text[:MAX_NAME_LENGTH] if len(text) > MAX_NAME_LENGTH else as_json(cell)

    return {free_name(name, taken): short(cell) for name, cell in cells.items()} if cells else None
