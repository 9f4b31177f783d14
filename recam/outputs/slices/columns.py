"""The columns of a slice: recam's own, of which `run` is the last, and then the kept ones.

Plain readers take a folder's columns from one of its files, so all published slices must have the same.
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
        # 0.1.0 wrote neither of these.
        "passage_excerpt": pa.string(),
        "run": pa.string(),
    }
)
SUMMARY_SCHEMA = pa.schema(
    map(SCHEMA.field, ("source", "row", "id", "subtask", "summary", "truncated", "passage_words", "run"))
)
EMPTY_ROW: dict[str, Any] = {own.name: () if pa.types.is_list(own.type) else None for own in SCHEMA}


def own_names(schema: pa.Schema) -> Sequence[str]:
    return schema.names[: schema.names.index("run") + 1] if "run" in schema.names else schema.names


def kept_fields(schema: pa.Schema) -> list[pa.Field]:
    return list(schema)[len(own_names(schema)) :]


def whole_schema(stored: pa.Schema, kept: pa.Schema) -> pa.Schema:
    """What a slice with the columns `stored` has today, with the columns `kept`."""
    return pa.schema([*(SCHEMA if "prediction" in own_names(stored) else SUMMARY_SCHEMA), *kept])


def encode_kept(schema: pa.Schema) -> str | None:
    """For the ledger. None if 0.1.0 wrote the slice."""
    if "run" not in schema.names:
        return None
    kept = kept_fields(schema)
    return base64.b64encode(pa.schema(kept).serialize()).decode() if kept else ""


@lru_cache(maxsize=64)
def decode_kept(encoded: str | None) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded))) if encoded else pa.schema([])
