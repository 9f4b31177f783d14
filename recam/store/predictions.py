"""A scored slice as one Parquet file. Its counts, tallies and rejected rows are in the footer, and commit with it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from heapq import nlargest
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from recam.breakdown import Breakdown, confidence_of, is_mistake
from recam.errors import RecamError, UsageError
from recam.metrics import FORMAT_VERSION, Counts
from recam.records import Answer, Question, Rejection
from recam.store import files
from recam.store.documents import read_document
from recam.store.files import File, Opened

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

Prediction = dict[str, Any]  # one row of SCHEMA


@dataclass
class Footer:
    format_version: int
    source: str
    counts: Counts
    rejections: list[Rejection]
    breakdown: Breakdown | None = None  # where it is not stored, it is taken from the rows


_FOOTER = TypeAdapter(Footer)


def write_slice(
    uri: str,
    source: str,
    answered: Sequence[tuple[Question, Answer]],
    rejections: Sequence[Rejection],
    kept: Sequence[Prediction] = (),
) -> None:
    """`kept` are rows of the same slice, from `read_predictions`."""
    rows = [*kept, *(_row(question, answer) for question, answer in answered)]
    in_order = sorted(rejections, key=lambda rejection: rejection.row)
    footer = Footer(1, source, _count(rows, len(rejections)), in_order, Breakdown.of(rows))
    content = pa.BufferOutputStream()
    with pq.ParquetWriter(content, SCHEMA, compression="zstd") as writer:
        writer.write_table(pa.Table.from_pylist(rows, SCHEMA).sort_by("row"))
        writer.add_key_value_metadata({_FOOTER_KEY: _FOOTER.dump_json(footer)})
    files.write(uri, content.getvalue().to_pybytes())


def read_predictions(uri: str) -> list[Prediction]:
    with _damage_explained(uri):
        return _table(files.read(uri)).to_pylist()


def read_surest_mistakes(uris: Sequence[str], count: int) -> list[Prediction]:
    """Slices are fetched side by side but decoded in turn, since each takes far more memory once it is decoded."""
    surest: list[Prediction] = []
    with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
        contents = pool.map(files.read, uris)
        for uri in uris:
            with _damage_explained(uri):
                table = _table(next(contents))
            verdicts = table.select(["label", "prediction", "probabilities"]).to_pylist()
            wrong = {index: confidence_of(row) for index, row in enumerate(verdicts) if is_mistake(row)}
            rows = table.take(pa.array(nlargest(count, wrong, key=wrong.__getitem__), pa.int64())).to_pylist()
            surest = nlargest(count, surest + rows, key=confidence_of)
    return surest


def read_rejections(uri: str) -> list[Rejection]:
    with _damage_explained(uri):
        return _footer(pa.BufferReader(files.read(uri))).rejections


def each_prediction(results: str) -> Iterator[Prediction]:
    """Of a finished run, one slice at a time."""
    for file in published_slices(results):
        yield from read_predictions(file.uri)


def read_outcomes(results: str) -> Iterator[tuple[int, Answer | Rejection]]:
    """Of a finished run over one shard, each with its row's number."""
    for file in published_slices(results):
        for row in read_predictions(file.uri):
            details = row["decided_by"], row["truncated"], row["summary"], tuple(row["top_words"])
            yield row["row"], Answer(row["prediction"], tuple(row["probabilities"]), *details)
        yield from ((rejection.row, rejection) for rejection in read_footer(file).rejections)


def read_footer(file: File) -> Footer:
    with _damage_explained(file.uri):
        footer = _footer(Opened(file))
    if not footer.breakdown:
        rows = read_predictions(file.uri)
        footer.counts, footer.breakdown = _count(rows, footer.counts.rejected), Breakdown.of(rows)
    return footer


def published_slices(results: str) -> list[File]:
    if not read_document(files.join(results, "metrics.json"), FORMAT_VERSION):
        raise UsageError(f"{results} holds no finished run. Give the --output of a `recam score` that has ended.")
    return files.matching(files.join(results, "predictions"), r"[^.].*\.parquet")


def _table(content: bytes) -> pa.Table:
    # A thread of Arrow's that still holds Python's bytes when the interpreter ends aborts the process.
    return pq.ParquetFile(pa.BufferReader(content), pre_buffer=False).read(use_threads=False)


def _footer(content: Any) -> Footer:
    return _FOOTER.validate_json(pq.read_metadata(content).metadata[_FOOTER_KEY])


@contextmanager
def _damage_explained(uri: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise RecamError(f"{uri} is damaged. Delete it and run the command again.") from error


def _count(rows: Sequence[Prediction], rejected: int) -> Counts:
    counts = Counts(rejected=rejected)
    for row in rows:
        counts.record(row["subtask"], row["label"], row["prediction"], confidence_of(row))
    return counts


def _row(question: Question, answer: Answer) -> Prediction:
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
