"""The schema of predictions has recam's built-in columns, ending with `published_by`, and then the kept columns.

Plain readers take a folder's columns from one of its files, so all published files must have the same.
"""

import base64
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa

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
        "passage_excerpt": pa.string(),  # only ever copied from stored results
        "run": pa.string(),
        "gap_number": pa.int32(),
        "published_by": pa.string(),
    }
)
SUMMARY_SCHEMA = pa.schema(
    [
        *map(SCHEMA.field, ("source", "row", "id", "subtask", "summary", "truncated", "passage_words", "run")),
        ("rouge_scores", pa.list_(pa.float32())),
        SCHEMA.field("published_by"),
    ]
)
EMPTY_ROW: dict[str, Any] = {field.name: () if pa.types.is_list(field.type) else None for field in SCHEMA}


def builtin_names(schema: pa.Schema) -> Sequence[str]:
    """Return the names of the columns that recam writes itself, without those kept from the input."""
    return schema.names[: schema.names.index("published_by") + 1]


def kept_schema(schema: pa.Schema) -> pa.Schema:
    """Return the part of a schema that `--keep-columns` has copied from the input."""
    return pa.schema(list(schema)[len(builtin_names(schema)) :])


def whole_schema(stored: pa.Schema, kept: pa.Schema) -> pa.Schema:
    """Return the built-in columns of the schema `stored`, followed by the columns `kept`."""
    return pa.schema([*list(stored)[: len(builtin_names(stored))], *kept])


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode() if schema.names else ""


@lru_cache(maxsize=64)
def decode_schema(encoded: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded))) if encoded else pa.schema([])
