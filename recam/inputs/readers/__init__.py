"""This package chooses the reader for an input file, by the file's name or else by --file-type."""

import re

from recam.core.formats import RowFormat
from recam.inputs.columns import Columns
from recam.inputs.readers.arrow import open_arrow
from recam.inputs.readers.base import Reader
from recam.inputs.readers.delimited import open_delimited
from recam.inputs.readers.json_text import open_json
from recam.inputs.readers.parquet import open_parquet_reader
from recam.storage import files
from recam.storage.files import File

KNOWN_TYPES = ".jsonl, .ndjson, .json, .csv or .tsv, also with .gz or .zst, .parquet, .arrow and .feather"
_CODECS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"}
# Unless told otherwise, Firehose gives no extension: STREAM-VERSION-TIME-UUID.
_FIREHOSE = re.compile(r"-\d{4}(-\d\d){5}-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(\.gz)?$")
_OPENERS = {
    "jsonl": open_json,
    "ndjson": open_json,
    "json": open_json,
    "csv": open_delimited,
    "tsv": open_delimited,
    "parquet": open_parquet_reader,
    "arrow": open_arrow,
    "arrows": open_arrow,
    "feather": open_arrow,
}


def is_readable(uri: str, form: RowFormat) -> bool:
    return type_and_codec(uri, form)[0] in _OPENERS


def is_delimited(uri: str, form: RowFormat) -> bool:
    return _OPENERS[type_and_codec(uri, form)[0]] is open_delimited


def is_plain_text(uri: str, form: RowFormat) -> bool:
    """Return whether a file is JSON, CSV or TSV without compression."""
    kind, codec = type_and_codec(uri, form)
    return not codec and _OPENERS[kind] in (open_json, open_delimited)


def open_reader(shard: File, columns: Columns) -> Reader:
    kind, codec = type_and_codec(shard.uri, columns.format)
    return _OPENERS[kind](shard, columns, codec)


def type_and_codec(uri: str, form: RowFormat) -> tuple[str, str | None]:
    """Return a file's format, such as "csv", and its compression codec, going by its name or by --file-type.

    The format is empty if nothing says it, and the codec is None for an uncompressed file.
    """
    extensions = [part.strip() for part in files.basename(uri).lower().split(".")[1:]]
    codec = None
    if extensions and extensions[-1] in _CODECS:
        codec = _CODECS[extensions.pop()]
    kind = extensions[-1] if extensions else ""
    if form.file_type and not kind:
        return form.file_type, codec
    if kind not in _OPENERS and _FIREHOSE.search(uri):
        return "json", codec
    return kind, codec
