"""A scored slice as one Parquet file. Its counts, tallies and rejected rows are in the footer, and commit with it.

So are its rows' keys, and which were seen in training: with a column more, DuckDB could not read old and new files
together.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import TypeAdapter

from recam.core.breakdown import Breakdown, confidence_of, is_mistake
from recam.core.errors import RecamError
from recam.core.metrics import Counts
from recam.core.records import Answer, Question, Rejection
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
from recam.storage import files
from recam.storage.files import File, RangeReader

SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "row": pa.int64(),
        "id": pa.string(),
        "subtask": pa.string(),
        "prediction": pa.int32(),
        "answer": pa.string(),
        "probabilities": pa.list_(pa.float32()),
        "label": pa.int32(),
        "decided_by": pa.string(),
        "truncated": pa.bool_(),
        "summary": pa.string(),
        "question": pa.string(),
        "options": pa.list_(pa.string()),
        "passage_words": pa.int32(),
        "top_words": pa.list_(pa.string()),
    }
)
_FOOTER_KEY = b"recam"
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


_FOOTER = TypeAdapter(Footer)


class ScoredRow(NamedTuple):
    """What is stored of an input row. That is not its passage."""

    row: int
    key: int
    anchor: int | None  # of a shard's first row
    outcome: PredictionRow | Rejection
    reused: bool


def scored(
    row: Question | Rejection, outcome: Answer | Rejection, seen: bool = False, reused: bool = False
) -> ScoredRow:
    anchor = None if row.row else anchor_of(row)
    if isinstance(outcome, Rejection):
        return ScoredRow(row.row, content_key(row), anchor, outcome, False)
    assert isinstance(row, Question)
    return ScoredRow(row.row, content_key(row), anchor, _row(row, outcome) | {"seen": seen}, reused)


class RowKeys(NamedTuple):
    """Of a slice's rows, in order."""

    numbers: Keys
    contents: Keys
    identities: Keys
    rejected: NDArray[np.bool_]
    seen: NDArray[np.bool_]


def write_slice(uri: str, source: str, rows: Sequence[ScoredRow]) -> None:
    """`rows` are in order."""
    predictions = [one.outcome for one in rows if isinstance(one.outcome, dict)]
    rejections = [one.outcome for one in rows if isinstance(one.outcome, Rejection)]
    keys = np.array([one.key for one in rows], KEY)
    anchor, reused = rows[0].anchor if rows else None, ranges_of(one.row for one in rows if one.reused)
    _write(uri, source, predictions, rejections, keys, anchor=anchor, reused=reused)


def write_part(uri: str, whole: str, left_out: RowRanges) -> None:
    """Copy the slice `whole` without some rows."""
    predictions, footer = read_slice(whole)
    numbers = sorted([row["row"] for row in predictions] + [rejection.row for rejection in footer.rejections])
    unwanted = set(numbers_in([(max(start, numbers[0]), min(stop, numbers[-1] + 1)) for start, stop in left_out]))
    is_wanted = (set(numbers) - unwanted).__contains__
    keys = stored_keys(footer)[list(map(is_wanted, numbers))] if footer.keys else None
    predictions = [row for row in predictions if is_wanted(row["row"])]
    rejections = [rejection for rejection in footer.rejections if is_wanted(rejection.row)]
    reused = ranges_of(filter(is_wanted, numbers_in(footer.reused)))
    _write(uri, footer.source, predictions, rejections, keys, anchor=footer.anchor, reused=reused, whole=False)


def read_slice(uri: str, columns: list[str] | None = None) -> tuple[list[PredictionRow], Footer]:
    with _damage_explained(uri):
        table, footer = _decode(files.read(uri), columns)
    return _rows(table, footer), footer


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


def read_surest_mistakes(uris: Sequence[str], count: int) -> list[PredictionRow]:
    """Slices are fetched side by side but decoded in turn, since each takes far more memory once it is decoded."""
    surest: list[PredictionRow] = []
    for uri, content in zip(uris, files.in_parallel(files.read, uris), strict=True):
        with _damage_explained(uri):
            table, footer = _decode(content)
        verdicts = _rows(table.select(["row", "label", "prediction", "probabilities"]), footer)
        wrong = {index: confidence_of(row) for index, row in enumerate(verdicts) if is_mistake(row)}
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
    return counts


def _write(
    uri: str, source: str, rows: list[PredictionRow], rejections: list[Rejection], keys: Keys | None, **others: Any
) -> None:
    seen = ranges_of(row["row"] for row in rows if row["seen"])
    footer = Footer(1, source, count(rows, len(rejections)), rejections, Breakdown.of(rows), seen=seen, **others)
    if keys is not None:
        footer.keys = base64.b64encode(keys.tobytes()).decode()
        footer.identity = int((keys ^ _verdicts(rows, rejections)[1]).sum())
    content = pa.BufferOutputStream()
    with pq.ParquetWriter(content, SCHEMA, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
        writer.add_key_value_metadata({_FOOTER_KEY: _FOOTER.dump_json(footer)})
    files.write(uri, content.getvalue().to_pybytes())


def _verdicts(rows: Sequence[PredictionRow], rejections: Sequence[Rejection]) -> tuple[list[int], Keys]:
    """The numbers of all rows in order, and their verdict keys."""
    keys = {row["row"]: verdict_key(row["label"], row["subtask"]) for row in rows}
    keys |= {rejection.row: _REJECTED for rejection in rejections}
    numbers = sorted(keys)
    return numbers, np.array([keys[number] for number in numbers], KEY)


def _decode(content: bytes, columns: list[str] | None = None) -> tuple[pa.Table, Footer]:
    # A thread of Arrow's that still holds Python's bytes when the interpreter ends aborts the process.
    file = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False, page_checksum_verification=True)
    table = file.read(columns, use_threads=False)
    if len(table) != file.metadata.num_rows:
        raise ValueError("rows are missing")
    return table, _footer(file.metadata)


def _rows(table: pa.Table, footer: Footer) -> list[PredictionRow]:
    rows, seen = table.to_pylist(), set(numbers_in(footer.seen))
    for row in rows:
        row["seen"] = row["row"] in seen
    return rows


def _footer(metadata: pq.FileMetaData) -> Footer:
    return _FOOTER.validate_json(metadata.metadata[_FOOTER_KEY])


@contextmanager
def _damage_explained(uri: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise DamagedSlice(f"{uri} is damaged. Delete it, and run the scoring command again.") from error


def _row(question: Question, answer: Answer) -> PredictionRow:
    return {
        "source": question.source,
        "row": question.row,
        "id": question.id,
        "subtask": question.subtask,
        "label": question.label,
        "question": question.text,
        "options": question.options,
        "passage_words": len(question.passage.split()),
        **answer.columns(question),
    }
