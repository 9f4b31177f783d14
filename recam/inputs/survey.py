"""This module finds faults of a whole file, or of the flags, which would otherwise show in every row or in none."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import chain, compress, islice
from typing import Any

from recam.core.errors import ShardError, UsageError
from recam.core.formats import RowFormat
from recam.core.records import Question, chunks
from recam.inputs.choices import LabelOneTooHigh, as_labels, is_no_label, whole_number
from recam.inputs.columns import Columns, listed, path_columns, plain_name
from recam.inputs.readers import open_reader
from recam.inputs.readers.base import HEAD_BYTES, Reader, Span
from recam.inputs.rows import RawRow, UnparsedRow, parse_row, written_label
from recam.storage import files
from recam.storage.files import File

SURVEYED_ROWS = 1000
_ROWS_SEARCHED_FOR_LABELS = 65_536
_MAX_NAMES = 1000
_ASK_FROM_ONE = "Do they count from 1? Then pass --label-format from-1, and else from-0"


class LabelsMayCountFromOne(ShardError):
    """A file is not read until --label-format says whether its labels count from 0 or from 1."""


class _Numbering(Enum):
    """A `_Numbering` is what a file's first labels show of the number that they count from."""

    NO_NUMBERS = auto()
    HAS_ZERO = auto()
    NO_ZERO = auto()
    ONE_TOO_HIGH = auto()  # no label is 0, and one equals its row's number of options


def open_checked(shard: File, columns: Columns) -> Reader:
    """Return a reader for an input file, after checking the file's columns and labels.

    Raise ShardError if it lacks a required column, or if its labels seem to count from 1.
    """
    reader = open_reader(shard, columns)
    _require_fields(reader)
    guesses_label_format = columns.kind == "questions" and columns.format.label_format == "auto"
    if guesses_label_format and _numbering_of(reader) is _Numbering.ONE_TOO_HIGH:
        reason = f"no label is 0, and one is as high as the number of options. {_ASK_FROM_ONE}"
        raise LabelsMayCountFromOne(shard.uri, reason)
    return reader


def with_doubted_siblings(unreadable: list[ShardError], shards: Iterable[File], columns: Columns) -> list[ShardError]:
    """Return the errors `unreadable`, adding one for each other file whose labels may count from 1.

    That happens only if one error already says so of its file. Any file without a label 0 is then in doubt, since it
    may merely never name the last option.
    """
    if not any(isinstance(error, LabelsMayCountFromOne) for error in unreadable):
        return unreadable

    def is_doubted(shard: File) -> bool:
        with suppress(ShardError):
            return _numbering_of(open_reader(shard, columns)) is _Numbering.NO_ZERO
        return False

    known = {error.source for error in unreadable}
    others = [shard for shard in shards if shard.uri not in known]
    doubted = compress(others, files.in_parallel(is_doubted, others))
    reason = f"no label is 0, as in a file beside it. {_ASK_FROM_ONE}"
    return [*unreadable, *(LabelsMayCountFromOne(shard.uri, reason) for shard in doubted)]


def require_named_columns(shards: Sequence[File], columns: Columns) -> None:
    """Raise UsageError if a flag names an optional column that no shard has, since that is a slip in the flag."""
    lacking = {plain_name(name): name for name in columns.optional_in_flags}
    if not lacking:
        return
    found: dict[str, None] = {}

    def names_in(shard: File) -> dict[str, None]:
        names = dict.fromkeys(path_columns(shard.uri))
        with suppress(ShardError):  # the run reports it
            for row_names in islice(open_reader(shard, columns).names(), SURVEYED_ROWS):
                names |= dict.fromkeys(row_names)
                if lacking.keys() <= set(map(plain_name, names)) or len(names) > _MAX_NAMES:
                    break
            return names
        return {}

    newest_first = chain([shards[-1:]], chunks(shards[:-1], files.PARALLEL_REQUESTS))  # the last is newest, as a rule
    for batch in newest_first:
        for names in files.in_parallel(names_in, batch):
            if len(found) < _MAX_NAMES:
                found |= names
            for name in names:
                lacking.pop(plain_name(name), None)
        if not lacking:
            return
    if found:
        raise UsageError(
            f"No input has a column {listed(lacking.values())} in its first {SURVEYED_ROWS:,} rows. They have "
            f"{listed(found)}. Check --column and --keep-columns."
        )


def holds_summaries(shard: File, form: RowFormat) -> bool:
    """Return whether a shard is to be read as passages with summaries, and not as questions."""
    columns = Columns(form, "passages and summaries")
    names = {name for row_names in islice(open_reader(shard, columns).names(), SURVEYED_ROWS) for name in row_names}
    has_summary = any("summary" in use.fields for use in map(columns.use, names) if use)
    return (has_summary and "summary" in form.column) or "question" in Columns(form).missing(names)


def _require_fields(reader: Reader) -> None:
    """Raise ShardError if a file has rows, and a required field is in none of them and not in its path."""
    found = dict.fromkeys(path_columns(reader.shard.uri))
    has_rows = False
    for names in reader.names():
        if names:
            has_rows = True
        has_room = len(found) < _MAX_NAMES
        new_names = [name for name in names if name not in found and (has_room or reader.columns.use(name))]
        if new_names:
            found |= dict.fromkeys(new_names)
            if not reader.columns.missing(found):
                return
    if has_rows and reader.columns.missing(found):
        raise ShardError(reader.shard.uri, reader.columns.why_missing(found))


def _numbering_of(reader: Reader) -> _Numbering:
    """Return what a file's first labels show of whether they count from 0 or from 1.

    Labels from 1 would each name the wrong option, and only the highest would be rejected.
    """
    numbering = _Numbering.NO_NUMBERS
    for raw, label in islice(_labelled_rows(reader), SURVEYED_ROWS):
        numbers = {whole_number(str(gap_label).strip()) for gap_label in as_labels(label)}
        numbers.discard(None)  # a letter or a text tells nothing
        if 0 in numbers:
            return _Numbering.HAS_ZERO
        if not numbers or numbering is _Numbering.ONE_TOO_HIGH:
            continue
        errors: list[Exception] = []
        gaps = parse_row(raw, reader.shard.uri, 0, None, reader.columns, errors)
        if any(isinstance(error, LabelOneTooHigh) for error in errors):
            numbering = _Numbering.ONE_TOO_HIGH
        elif any(isinstance(gap, Question) for gap in gaps):
            numbering = _Numbering.NO_ZERO
    return numbering


def _labelled_rows(reader: Reader) -> Iterator[tuple[RawRow, Any]]:
    """Yield each of a file's first rows that has a label, with that label. A file without the column gives none."""
    uses = (reader.columns.use(name) for names in islice(reader.names(), _ROWS_SEARCHED_FOR_LABELS) for name in names)
    if not any(use and "label" in use.fields for use in uses):
        return
    for raw in islice(reader.rows(Span(), HEAD_BYTES), _ROWS_SEARCHED_FOR_LABELS):
        cells = raw if isinstance(raw, bytes | UnparsedRow) else list(raw)  # an iterator gives them only once
        label = written_label(cells, reader.columns)
        if not is_no_label(label):
            yield cells, label
