"""A scored slice as one Parquet file. Its counts, tallies and rejected rows are in the footer, and commit with it.

So are its rows' keys, and which were seen in training.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from heapq import nlargest
from typing import Annotated, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter

from recam.core.breakdown import Breakdown, confidence_of, is_mistake
from recam.core.errors import RecamError
from recam.core.metrics import Counts
from recam.core.records import Answer, Question, Rejection
from recam.inputs.kept import Cells, as_json, as_text, conformed, free_name, kept_columns
from recam.inputs.rows import MAX_NAME_LENGTH
from recam.outputs.row_keys import (
    KEY,
    Keys,
    RowRanges,
    anchor_of,
    content_key,
    numbers_in,
    ranges_of,
    rough_key,
    verdict_key,
)
from recam.outputs.slices.columns import (
    EMPTY_ROW,
    SCHEMA,
    SUMMARY_SCHEMA,
    encode_kept,
    kept_fields,
    own_names,
    whole_schema,
)
from recam.storage import files
from recam.storage.files import File, RangeReader

_FOOTER_KEY = b"recam"
_PASSAGE_EXCERPT = 8000  # characters
_REJECTED = verdict_key(None, None)

PredictionRow = dict[str, Any]  # one row of SCHEMA, and `seen`


class DamagedSlice(RecamError):
    pass


@dataclass
class Footer:
    format_version: int
    source: str
    counts: Counts
    rejections: list[Rejection]
    breakdown: Breakdown
    # 0.1.0 wrote none of the rest.
    keys: str | None = None  # each row's content key, rejected or not, in base64
    identity: int | None = None  # the sum of the rows' identities
    anchor: int | None = None  # of the shard's first row, in the slice that has it
    seen: RowRanges = field(default_factory=list)
    reused: RowRanges = field(default_factory=list)  # rows whose answers came from another slice
    whole: bool = True  # False where a gate holds some of its rows
    kept: Annotated[str | None, Field(exclude=True)] = None  # `encode_kept`, which is not stored but read off the file


_FOOTER = TypeAdapter(Footer)


class ScoredRow(NamedTuple):
    """What is stored of an input row. That is not its passage."""

    row: int
    key: int
    anchor: int | None  # of a shard's first row
    outcome: PredictionRow | Rejection
    reused: bool
    kept: Cells | None


def scored(
    row: Question | Rejection, outcome: Answer | Rejection, run_id: str | None, seen: bool = False, reused: bool = False
) -> ScoredRow:
    anchor = None if row.row else anchor_of(row)
    if isinstance(outcome, Rejection):
        return ScoredRow(row.row, content_key(row), anchor, outcome, False, row.kept)
    assert isinstance(row, Question)
    return ScoredRow(row.row, content_key(row), anchor, _row(row, outcome, run_id, seen), reused, row.kept)


class RowKeys(NamedTuple):
    """Of a slice's rows, in order."""

    numbers: Keys
    contents: Keys
    identities: Keys
    rejected: NDArray[np.bool_]
    seen: NDArray[np.bool_]


def write_slice(uri: str, source: str, rows: Sequence[ScoredRow], of_summaries: bool = False) -> None:
    """`rows` are in order."""
    schema = SUMMARY_SCHEMA if of_summaries else SCHEMA
    taken = {*schema.names, "reason", "excerpt"}
    predictions = [one.outcome for one in rows if isinstance(one.outcome, dict)]
    table = pa.Table.from_pylist(predictions, schema)
    for name, column in kept_columns([one.kept for one in rows if isinstance(one.outcome, dict)], taken).items():
        table = table.append_column(name, column)
    rejections = [
        replace(one.outcome, kept=_shortened(one.kept, taken)) for one in rows if isinstance(one.outcome, Rejection)
    ]
    anchor, reused = rows[0].anchor if rows else None, ranges_of(one.row for one in rows if one.reused)
    keys = np.array([one.key for one in rows], KEY)
    _write(uri, source, table, predictions, rejections, keys, anchor=anchor, reused=reused)


def write_part(uri: str, whole: str, left_out: RowRanges) -> None:
    """Copy the slice `whole` without some rows."""
    table, footer = _read(whole)
    numbers = sorted(table["row"].to_pylist() + [rejection.row for rejection in footer.rejections])
    unwanted = set(numbers_in([(max(start, numbers[0]), min(stop, numbers[-1] + 1)) for start, stop in left_out]))
    is_wanted = (set(numbers) - unwanted).__contains__
    keys = stored_keys(footer)[list(map(is_wanted, numbers))] if footer.keys else None
    table = table.filter(pa.array(map(is_wanted, table["row"].to_pylist()), pa.bool_()))
    rejections = [rejection for rejection in footer.rejections if is_wanted(rejection.row)]
    rows, reused = _rows(table, footer), ranges_of(filter(is_wanted, numbers_in(footer.reused)))
    _write(uri, footer.source, table, rows, rejections, keys, anchor=footer.anchor, reused=reused, whole=False)


def rewrite_with_columns(uri: str, kept: pa.Schema) -> None:
    """In place, with the same rows and footer."""
    table, footer = _read(uri)
    _store(uri, conformed(table, whole_schema(table.schema, kept)), footer)


def read_slice(
    uri: str, columns: list[str] | None = None, by: Sequence[str] = ()
) -> tuple[list[PredictionRow], Footer]:
    """Of recam's own `columns`, or all. With `by`, a row has those columns' values as texts, under that key."""
    table, footer = _read(uri, columns or SCHEMA.names, by)
    rows = _rows(table, footer)
    for row, *values in zip(rows, *(_texts(table, name) for name in by), strict=True) if by else ():
        row["by"] = values
    return rows, footer


def read_predictions(uri: str) -> list[PredictionRow]:
    return read_slice(uri)[0]


def read_footer(file: File, checking_pages: bool = False) -> Footer:
    with _damage_explained(file.uri):
        return _decode(files.read(file.uri))[1] if checking_pages else _footer(pq.read_metadata(RangeReader(file)))


def read_keys(uri: str, rough: bool) -> RowKeys:
    """`rough` keys are those that a slice of 0.1.0 can give too."""
    rows, footer = read_slice(uri, ["row", "label", "subtask", *["question", "options", "passage_words"] * rough])
    numbers, verdicts = _verdicts(rows, footer.rejections)
    if rough:
        keys = {row["row"]: rough_key(row["question"], row["options"], row["passage_words"]) for row in rows}
        keys |= {rejection.row: content_key(rejection) for rejection in footer.rejections}
    contents = np.array([keys[number] for number in numbers], KEY) if rough else stored_keys(footer)
    seen = np.isin(numbers, list(numbers_in(footer.seen)))
    return RowKeys(np.array(numbers, KEY), contents, contents ^ verdicts, verdicts == _REJECTED, seen)


def read_anchor(uri: str) -> int:
    """Of a slice that has rows, from its first."""
    rows, footer = read_slice(uri, ["row", "question"])
    questions = [Question("", row["question"], (), row=row["row"]) for row in rows[:1]]
    candidates: list[Question | Rejection] = [*questions, *footer.rejections[:1]]
    return anchor_of(min(candidates, key=lambda one: one.row))


def stored_keys(footer: Footer) -> Keys:
    return np.frombuffer(base64.b64decode(footer.keys or ""), KEY)


def read_surest_mistakes(uris: Sequence[str], count: int, subtask: str | None) -> list[PredictionRow]:
    """Slices are fetched side by side but decoded in turn, since each takes far more memory once it is decoded."""
    surest: list[PredictionRow] = []
    for uri, content in zip(uris, files.in_parallel(files.read, uris), strict=True):
        with _damage_explained(uri):
            table, footer = _decode(content, SCHEMA.names)
        verdicts = _rows(table.select(["row", "subtask", "label", "prediction", "probabilities"]), footer)
        wrong = {
            index: confidence_of(row)
            for index, row in enumerate(verdicts)
            if is_mistake(row) and subtask in (None, row["subtask"])
        }
        rows = _rows(table.take(pa.array(nlargest(count, wrong, key=wrong.__getitem__), pa.int64())), footer)
        surest = nlargest(count, surest + rows, key=confidence_of)
    return surest


def answer_of(row: PredictionRow) -> Answer:
    details = row["decided_by"], row["truncated"], row["summary"], tuple(row["top_words"])
    return Answer(row["prediction"], tuple(row["probabilities"]), *details)


def count(rows: Iterable[PredictionRow], rejected: int) -> Counts:
    counts = Counts(rejected=rejected)
    for row in rows:
        counts.record(row["subtask"], row["label"], row["prediction"], confidence_of(row), row["seen"])
        counts.truncated += bool(row["truncated"])
    return counts


def _write(
    uri: str,
    source: str,
    table: pa.Table,
    rows: list[PredictionRow],
    rejections: list[Rejection],
    keys: Keys | None,
    **others: Any,
) -> None:
    """`rows` are those of `table`."""
    seen = ranges_of(row["row"] for row in rows if row["seen"])
    breakdown = Breakdown.of(rows, {own.name: _texts(table, own.name) for own in kept_fields(table.schema)})
    footer = Footer(1, source, count(rows, len(rejections)), rejections, breakdown, seen=seen, **others)
    if keys is not None:
        footer.keys = base64.b64encode(keys.tobytes()).decode()
        footer.identity = int((keys ^ _verdicts(rows, rejections)[1]).sum())
    _store(uri, table, footer)


def _store(uri: str, table: pa.Table, footer: Footer) -> None:
    content = pa.BufferOutputStream()
    schema = table.schema.remove_metadata()
    with pq.ParquetWriter(content, schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_FOOTER_KEY: _FOOTER.dump_json(footer)})
    files.write(uri, content.getvalue().to_pybytes())


def _texts(table: pa.Table, name: str) -> Iterator[str]:
    column = table[name].combine_chunks() if name in table.column_names else pa.nulls(len(table))
    return (as_text(column.slice(row, 1)) or "" for row in range(len(table)))


def _shortened(cells: Cells | None, taken: set[str]) -> dict[str, Any] | None:
    """For the footer, which is read whole and often."""

    def short(cell: Any) -> Any:
        text = as_text(cell) or ""
        return text[:MAX_NAME_LENGTH] if len(text) > MAX_NAME_LENGTH else as_json(cell)

    return {free_name(name, taken): short(cell) for name, cell in cells.items()} if cells else None


def _verdicts(rows: Sequence[PredictionRow], rejections: Sequence[Rejection]) -> tuple[list[int], Keys]:
    """The numbers of all rows in order, and their verdict keys."""
    keys = {row["row"]: verdict_key(row["label"], row["subtask"]) for row in rows}
    keys |= {rejection.row: _REJECTED for rejection in rejections}
    numbers = sorted(keys)
    return numbers, np.array([keys[number] for number in numbers], KEY)


def _read(uri: str, own: Sequence[str] | None = None, others: Sequence[str] = ()) -> tuple[pa.Table, Footer]:
    with _damage_explained(uri):
        return _decode(files.read(uri), own, others)


def _decode(content: bytes, own: Sequence[str] | None = None, others: Sequence[str] = ()) -> tuple[pa.Table, Footer]:
    """Those that it has of recam's columns `own` and of the columns `others`, or else all."""
    # A thread of Arrow's that still holds Python's bytes when the interpreter ends aborts the process.
    file = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False, page_checksum_verification=True)
    schema = file.schema_arrow
    wanted = {*others, *set(own_names(schema)).intersection(own or ())}
    table = file.read(own and [name for name in schema.names if name in wanted], use_threads=False)
    if len(table) != file.metadata.num_rows:
        raise ValueError("rows are missing")
    return table, _footer(file.metadata)


def _rows(table: pa.Table, footer: Footer) -> list[PredictionRow]:
    own = table.select([name for name in own_names(table.schema) if name in EMPTY_ROW])
    seen = set(numbers_in(footer.seen))
    return [EMPTY_ROW | row | {"seen": row["row"] in seen} for row in own.to_pylist()]


def _footer(metadata: pq.FileMetaData) -> Footer:
    footer = _FOOTER.validate_json(metadata.metadata[_FOOTER_KEY])
    footer.kept = encode_kept(metadata.schema.to_arrow_schema())
    return footer


@contextmanager
def _damage_explained(uri: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise DamagedSlice(f"{uri} is damaged. Delete it, and run the scoring command again.") from error


def _row(question: Question, answer: Answer, run_id: str | None, seen: bool) -> PredictionRow:
    is_wrong = question.label not in (None, answer.prediction) and not seen
    return {
        "source": question.source,
        "row": question.row,
        "id": question.id,
        "subtask": question.subtask,
        "label": question.label,
        "question": question.text,
        "options": question.options,
        "passage_words": len(question.passage.split()),
        "passage_excerpt": question.passage[:_PASSAGE_EXCERPT] if is_wrong else None,
        "run": run_id,
        "seen": seen,
        **answer.columns(question),
    }
