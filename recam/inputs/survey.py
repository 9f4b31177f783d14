"""What is wrong with a whole file, or with the flags, and would else show in every row or in none."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress, islice
from typing import Any, Literal

from recam.core.errors import ShardError, UsageError
from recam.core.formats import RowFormat
from recam.core.records import Question, Rejection, chunks
from recam.inputs.choices import FROM_ONE, as_labels, is_no_label, whole_number
from recam.inputs.columns import Columns, listed, path_columns, plain_name
from recam.inputs.readers import open_reader
from recam.inputs.readers.base import HEAD_BYTES, Reader, Span
from recam.inputs.rows import RawRow, UnparsedRow, parse_row, written_label
from recam.storage import files
from recam.storage.files import File

SURVEYED_ROWS = 1000
_ROWS_SEARCHED_FOR_LABELS = 65_536
_MOST_NAMES = 1000
_ASK_FROM_ONE = "Do they count from 1? Then pass --label-format from-1, and else from-0"


def open_checked(shard: File, columns: Columns) -> Reader:
    reader = open_reader(shard, columns)
    _require_fields(reader)
    if columns.kind == "questions" and columns.format.label_format == "auto" and _labels_of(reader) == "too high":
        raise ShardError(shard.uri, f"no label is 0, and one is as high as the number of options. {_ASK_FROM_ONE}")
    return reader


def with_doubted_siblings(unreadable: list[ShardError], shards: Iterable[File], columns: Columns) -> list[ShardError]:
    """If one file's labels seem to count from 1, so may those of the others that have no 0."""
    if not any(error.reason.endswith(_ASK_FROM_ONE) for error in unreadable):
        return unreadable

    def is_doubted(shard: File) -> bool:
        with suppress(ShardError):
            return _labels_of(open_reader(shard, columns)) == "no zero"
        return False

    known = {error.source for error in unreadable}
    others = [shard for shard in shards if shard.uri not in known]
    doubted = compress(others, files.in_parallel(is_doubted, others))
    return unreadable + [
        ShardError(one.uri, f"no label is 0, as in a file beside it. {_ASK_FROM_ONE}") for one in doubted
    ]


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

    newest_first = chain([shards[-1:]], chunks(shards[:-1], files.PARALLEL_REQUESTS))  # the last is newest, as a rule
    for some in newest_first if lacking else ():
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


def holds_summaries(shard: File, form: RowFormat) -> bool:
    """In place of questions."""
    pairs = Columns(form, "passages and summaries")
    names = {name for own in islice(open_reader(shard, pairs).names(), SURVEYED_ROWS) for name in own}
    has_summary = any("summary" in use.fields for use in map(pairs.use, names) if use)
    return (has_summary and "summary" in form.column) or "question" in Columns(form).missing(names)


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


def _labels_of(reader: Reader) -> Literal["none", "zero", "no zero", "too high"]:
    """Labels from 1 are all valid but the highest, and each names the wrong option."""
    has_numbers, has_one_too_high = False, False
    for raw, label in islice(_labelled_rows(reader), SURVEYED_ROWS):
        numbers = {whole_number(str(one).strip()) for one in as_labels(label)} - {None}  # a letter tells nothing
        if 0 in numbers:
            return "zero"
        if numbers and not has_one_too_high:
            rows = parse_row(raw, reader.shard.uri, 0, None, reader.columns)
            has_one_too_high = any(isinstance(row, Rejection) and row.reason.endswith(FROM_ONE) for row in rows)
            has_numbers |= has_one_too_high or any(isinstance(row, Question) for row in rows)
    return "too high" if has_one_too_high else "no zero" if has_numbers else "none"


def _labelled_rows(reader: Reader) -> Iterator[tuple[RawRow, Any]]:
    """Yield the rows that have a label, each with it. A file without that column is not read."""
    uses = (reader.columns.use(name) for names in islice(reader.names(), _ROWS_SEARCHED_FOR_LABELS) for name in names)
    if not any(use and "label" in use.fields for use in uses):
        return
    for raw in islice(reader.rows(Span(), HEAD_BYTES), _ROWS_SEARCHED_FOR_LABELS):
        cells = raw if isinstance(raw, bytes | UnparsedRow) else list(raw)  # a table's can be read only once
        if not is_no_label(label := written_label(cells, reader.columns)):
            yield cells, label
