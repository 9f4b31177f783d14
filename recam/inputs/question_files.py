"""Checked questions as a Parquet shard that recam reads back."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from recam.core.errors import ShardError
from recam.core.records import UNSPECIFIED, Question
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
_GROUP_ROWS = 1024


def write_questions(uri: str, questions: Iterator[Question], count: int, generated: bool = False) -> None:
    """Take the next `count` of `questions`."""
    taken = islice(questions, count)
    schema = _SCHEMA.append(pa.field("generated", pa.bool_())) if generated else _SCHEMA
    with files.drafted(uri) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as writer:
        while group := list(islice(taken, _GROUP_ROWS)):
            rows = [{**_row(question), "generated": generated} for question in group]
            writer.write_table(pa.Table.from_pylist(rows, schema))


def is_shard(file: File) -> bool:
    """Whether `write_questions` wrote it."""
    with suppress(ShardError), open_parquet(file) as table:
        return bool(table.schema_arrow.names == _SCHEMA.names)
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
