"""This module writes checked questions as a Parquet shard that recam reads back."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from recam.core.errors import ShardError
from recam.core.records import UNSPECIFIED, Question, by_row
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
_BY_GAP = pa.schema({"options_by_gap": pa.list_(pa.list_(pa.string())), "labels_by_gap": pa.list_(pa.int32())})
GROUP_ROWS = 1024
GENERATED = pa.schema({"generated": pa.bool_()})
_NAMES_KEY = b"recam.columns"  # so that a copy with a column more is not taken for ours


def write_questions(uri: str, questions: Iterator[Question], count: int, others: pa.Schema | None = None) -> None:
    """Write the next `count` of `questions` to one Parquet file, each with all the gaps of its row.

    `others` is the schema of their `other_columns`, if they have any.
    """
    taken, schema = islice(questions, count), pa.schema([*_SCHEMA, *(others or ())])
    schema = schema.with_metadata({_NAMES_KEY: json.dumps(schema.names)})
    with files.drafted(uri) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as writer:
        while group := list(islice(taken, GROUP_ROWS)):
            table = pa.Table.from_pylist(list(map(_row, group)), _SCHEMA)
            kept = other_columns(group) if others else pa.table({})
            table = pa.table([*table.columns, *kept.columns], table.column_names + kept.column_names)
            writer.write_table(conformed(table, schema))


def other_columns(questions: Sequence[Question]) -> pa.Table:
    """Return an Arrow table of the extra columns that these questions need when they are written as a shard.

    Those are the cells copied from the input, and the options and labels of rows with many gaps. A copied column whose
    name would be read back as a field's gets a prefix.
    """
    names = {name for question in questions for name in question.kept or ()}
    taken = {*_SCHEMA.names, *(name.lower() for name in names if QUESTIONS.use(name))}
    columns = kept_columns([question.kept for question in questions], taken)
    if any(question.gaps for question in questions):
        options, labels = _BY_GAP
        gaps_by_row = [question.gaps for question in questions]
        columns[options.name] = pa.array([[gap.options for gap in gaps] or None for gaps in gaps_by_row], options.type)
        columns[labels.name] = pa.array([[gap.label for gap in gaps] or None for gaps in gaps_by_row], labels.type)
    return pa.table(columns)


def one_of_each_row(questions: Iterable[Question]) -> Iterator[Question]:
    """Yield one question for each input row, which is the first of a row that has many gaps.

    It stands for the whole row in `write_questions`.
    """
    return (gaps[0] for gaps in by_row(questions))


def is_shard(file: File) -> bool:
    """Return whether a file is a Parquet shard that `write_questions` wrote."""
    with suppress(ShardError), open_parquet(file) as table:
        schema = table.schema_arrow
        names_as_written = json.loads((schema.metadata or {}).get(_NAMES_KEY, "null"))
        return schema.names in (names_as_written, _SCHEMA.names)
    return False


def _row(question: Question) -> dict[str, object]:
    return {
        "article": question.passage,
        "question": question.text,
        "options": None if question.gaps else question.options,
        "label": None if question.gaps else question.label,
        "id": question.id,
        "subtask": None if question.subtask == UNSPECIFIED else question.subtask,
        "original_source": question.source,
        "original_row": question.row,
    }
