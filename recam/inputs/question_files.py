"""Checked questions as a Parquet shard that recam reads back."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from recam.core.errors import ShardError
from recam.core.records import UNSPECIFIED, Question
from recam.inputs.columns import QUESTIONS
from recam.inputs.kept import conformed, kept_columns
from recam.storage import files
from recam.storage.files import File
from recam.storage.parquet import open_parquet

_SCHEMA = pa.schema(
    {
        "article": pa.string(),
        "question": pa.string(),
        "options": pa.list_(pa.string()),
        "label": pa.int32(),
        "id": pa.string(),
        "subtask": pa.string(),
        "original_source": pa.string(),
        "original_row": pa.int64(),
    }
)
GROUP_ROWS = 1024
GENERATED = pa.schema({"generated": pa.bool_()})
_NAMES_KEY = b"recam.columns"  # so that a copy with a column more is not taken for ours


def write_questions(uri: str, questions: Iterator[Question], count: int, others: pa.Schema | None = None) -> None:
    """Take the next `count` of `questions`. `others` are the columns for their kept cells."""
    taken, schema = islice(questions, count), pa.schema([*_SCHEMA, *(others or ())])
    schema = schema.with_metadata({_NAMES_KEY: json.dumps(schema.names)})
    with files.drafted(uri) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as writer:
        while group := list(islice(taken, GROUP_ROWS)):
            table = pa.Table.from_pylist(list(map(_row, group)), _SCHEMA)
            kept = other_columns(group) if others else pa.table({})
            writer.write_table(
                conformed(pa.table([*table.columns, *kept.columns], table.column_names + kept.column_names), schema)
            )


def other_columns(questions: Sequence[Question]) -> pa.Table:
    """One whose name would be read as a field's gets another."""
    names = {name for question in questions for name in question.kept or ()}
    taken = {*_SCHEMA.names, *(name.lower() for name in names if QUESTIONS.use(name))}
    return pa.table(kept_columns([question.kept for question in questions], taken))


def is_shard(file: File) -> bool:
    """Whether `write_questions` wrote it."""
    with suppress(ShardError), open_parquet(file) as table:
        schema = table.schema_arrow
        return bool(
            schema.names == json.loads((schema.metadata or {}).get(_NAMES_KEY, "0")) or schema.names == _SCHEMA.names
        )
    return False


def _row(question: Question) -> dict[str, object]:
    return {
        "article": question.passage,
        "question": question.text,
        "options": question.options,
        "label": question.label,
        "id": question.id,
        "subtask": None if question.subtask == UNSPECIFIED else question.subtask,
        "original_source": question.source,
        "original_row": question.row,
    }
