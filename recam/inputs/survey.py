"""What is wrong with a whole file, or with the flags, and would else show in every row or in none."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from recam.core.errors import ShardError, UsageError
from recam.core.records import Question, chunks
from recam.inputs.choices import FROM_ONE
from recam.inputs.columns import Columns, listed, path_columns, plain_name
from recam.inputs.readers import open_reader
from recam.inputs.readers.base import HEAD_BYTES, ROW_STEP, Reader, Span
from recam.inputs.rows import parse_row
from recam.storage import files
from recam.storage.files import File

SURVEYED_ROWS = 1000
_MOST_NAMES = 1000


def open_checked(shard: File, columns: Columns) -> Reader:
    reader = open_reader(shard, columns)
    _require_fields(reader)
    if columns.kind == "questions" and columns.format.label_format == "auto":
        _require_labels_from_zero(reader)
    return reader


def require_named_columns(shards: Sequence[File], columns: Columns) -> None:
    """A file may lack a column that is not required. If all lack one that a flag names, that is a slip."""
    lacking = {plain_name(name): name for name in columns.named}
    found: dict[str, None] = {}

    def names_in(shard: File) -> dict[str, None]:
        names = dict.fromkeys(path_columns(shard.uri))
        with suppress(ShardError):  # the run reports it
            for own in islice(open_reader(shard, columns).names(), SURVEYED_ROWS):
                names |= dict.fromkeys(own)
                if lacking.keys() <= set(map(plain_name, names)) or len(names) > _MOST_NAMES:
                    break
            return names
        return {}

    def batches() -> Iterator[Sequence[File]]:
        yield shards[-1:]  # the newest, as a rule
        yield from chunks(shards[:-1], files.PARALLEL_REQUESTS)

    for some in batches() if lacking else ():
        for names in files.in_parallel(names_in, some):
            found |= names if len(found) < _MOST_NAMES else {}
            lacking = {plain: name for plain, name in lacking.items() if plain not in set(map(plain_name, names))}
        if not lacking:
            return
    if found:
        raise UsageError(
            f"No input has a column {listed(lacking.values())} in its first {SURVEYED_ROWS:,} rows. They have "
            f"{listed(found)}. Check --column and --keep-columns."
        )


def _require_fields(reader: Reader) -> None:
    found, has_rows = dict.fromkeys(path_columns(reader.shard.uri)), False
    for names in reader.names():
        has_rows |= bool(names)
        if new := [
            name for name in names if name not in found and (len(found) < _MOST_NAMES or reader.columns.use(name))
        ]:
            found |= dict.fromkeys(new)
            if not reader.columns.missing(found):
                return
    if has_rows and reader.columns.missing(found):
        raise ShardError(reader.shard.uri, reader.columns.why_missing(found))


def _require_labels_from_zero(reader: Reader) -> None:
    """Labels from 1 are all valid but the highest, and each names the wrong option."""
    is_labelled, has_one_too_high = False, False
    for number, raw in enumerate(islice(reader.rows(Span(), HEAD_BYTES), SURVEYED_ROWS)):
        row = parse_row(raw, reader.shard.uri, number, None, reader.columns)
        if isinstance(row, Question) and row.label == 0:
            return
        has_one_too_high |= not isinstance(row, Question) and row.reason.endswith(FROM_ONE)
        is_labelled |= has_one_too_high or (isinstance(row, Question) and row.label is not None)
        if number >= ROW_STEP and not is_labelled:
            return
    if has_one_too_high:
        raise ShardError(
            reader.shard.uri,
            "no label is 0, and one is as high as the number of options. Do they count from 1? "
            "Then pass --label-format from-1, and else from-0",
        )
