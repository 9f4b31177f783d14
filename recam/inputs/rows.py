"""This module turns one row of any format into a checked question, or into a rejection that says what is wrong."""

import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

import pyarrow as pa

from recam.core.digests import key_of
from recam.core.formats import LabelFormat
from recam.core.records import GAP, MAX_GAPS, UNSPECIFIED, Gap, Passage, Question, Rejection
from recam.inputs.choices import (
    BadRow,
    as_labels,
    as_list,
    as_sentences,
    is_no_label,
    option_number,
    plain_text,
    whole_number,
)
from recam.inputs.columns import QUESTIONS, Columns, path_columns
from recam.inputs.kept import kept_value
from recam.inputs.nested import with_nested

MAX_ROW_BYTES = 1 << 20
TOO_LONG = "the row is longer than the limit of 1 MiB"
MAX_OPTIONS = 26
MAX_NESTING = 100
MAX_NAME_LENGTH = 4096  # of an id or a subtask, which are kept for all rows of a slice
_KEYED_CHARACTERS = 200  # of a rejected row. Keys are stored, so a change needs a new format.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_SUBTASK_IN_PATH = re.compile(r"/subtask=([^/]+)(?=/)|(?<![a-z])(?:sub)?task[ _-]?([123])(?![0-9])", re.IGNORECASE)
_JSON = json.JSONDecoder(strict=False, object_pairs_hook=tuple)  # pairs, so that a repeated key shows


@dataclass(frozen=True)
class UnparsedRow:
    """An `UnparsedRow` is what a reader gives for a row that it cannot divide into fields."""

    reason: str
    start: bytes


# A raw row is the bytes of one JSON object, or a table's column names with this row's cells.
RawRow = bytes | Iterable[tuple[str, Any]] | UnparsedRow
Record = TypeVar("Record")
Fields = dict[str, Any]


@lru_cache(maxsize=64)
def subtask_from_path(uri: str) -> str:
    """Return the subtask that a path mentions, as in Task_1 or subtask=news/. Of several mentions, the last counts."""
    mentions = _SUBTASK_IN_PATH.findall(f"/{uri}")
    return "".join(mentions[-1]) if mentions else UNSPECIFIED


def subtask_name(written: str) -> str:
    """Return a subtask's name, with "1.0" as "1". pandas saves numbers so in a column that has a missing value."""
    if "." in written and (number := whole_number(written)) is not None:
        return str(number)
    return written


def parse_row(
    raw: RawRow,
    source: str,
    row: int,
    subtask: str | None,
    columns: Columns = QUESTIONS,
    errors: list[Exception] | None = None,
) -> list[Question | Rejection]:
    """Parse and validate one input row, and return a question or a rejection for each gap in its text.

    A row that is unusable as a whole gives one rejection. `subtask`, if given, overrules the row's own and the path's.
    `errors`, if given, collects the exceptions behind the rejections, whose types tell the causes apart.
    """

    def build(fields: Fields, kept: Fields | None) -> tuple[list[Question | Rejection], Iterable[str]]:
        options: tuple[str, ...] = ()
        label, by_gap = None, []
        if columns.kind != "questions":
            passage, text = _passage(fields, required=True), ""
        elif by_gap := _options_by_gap(fields):
            passage, text = _passage(fields), _question_text(fields, columns.format.gap, len(by_gap))
        else:
            options, plain_options = _options(fields)
            passage, text = _passage(fields), _question_text(fields, columns.format.gap)
            label = option_number(fields.get("label"), plain_options, columns.format.label_format)
        row_subtask = subtask or _subtask(fields) or subtask_from_path(source)
        row_id = _short_text(fields, "id") or str(row)
        reference = _optional_text(fields, "summary")
        question = Question(passage, text, options, label, row_subtask, source, row, row_id, kept, reference)
        if not by_gap:
            return [question], (passage, text, row_id, row_subtask, reference, *options)
        gaps = _split_into_gaps(question, by_gap, fields.get("label"), columns.format.label_format, errors)
        return gaps, (passage, text, row_id, row_subtask, *map(str, by_gap))

    parsed = _parse(raw, source, row, build, columns, errors)
    return [parsed] if isinstance(parsed, Rejection) else parsed


def parse_passage(raw: RawRow, source: str, row: int, columns: Columns) -> Passage | Rejection:
    """Return a row's passage with any summary, or a rejection if the row cannot be used."""

    def build(fields: Fields, _: Fields | None) -> tuple[Passage, Iterable[str]]:
        text, summary = _passage(fields, required=True), _optional_text(fields, "summary")
        subtask, row_id = _subtask(fields) or subtask_from_path(source), _short_text(fields, "id") or str(row)
        return Passage(text, summary, subtask, source, row, row_id), (text, summary, subtask, row_id)

    return _parse(raw, source, row, build, columns)


def written_label(raw: RawRow, columns: Columns) -> Any:
    """Return a row's label as it is written, or None if it has none or cannot be read."""
    fields: Fields = {}
    if not isinstance(raw, UnparsedRow):
        with suppress(ValueError, OverflowError):
            _collect_cells(_json_pairs(raw) if isinstance(raw, bytes) else raw, columns, fields, {})
    return fields.get("label")


def field_names(raw: RawRow, columns: Columns) -> list[str]:
    """Return the names of a row's fields, with the nested ones that the flags name, or none if it cannot be read."""
    if not isinstance(raw, UnparsedRow):
        with suppress(ValueError, OverflowError):
            return [name for name, _ in with_nested(_json_pairs(raw) if isinstance(raw, bytes) else raw, columns)]
    return []


def _parse(
    raw: RawRow,
    source: str,
    row: int,
    build: Callable[[Fields, Fields | None], tuple[Record, Iterable[str]]],
    columns: Columns,
    errors: list[Exception] | None = None,
) -> Record | Rejection:
    """Collect a raw row's fields and make a record of them with `build`, or return a rejection if either fails.

    `build` gets the fields and the kept cells. It returns the record, and the texts that count towards the row's size.
    """
    fields: Fields = {}
    kept: Fields = {}
    try:
        if "=" in source:  # the path's kept values go first, so that the row's own cells replace them
            _fill_from_path(source, columns, {}, kept)
        if isinstance(raw, UnparsedRow):
            return Rejection(source, row, raw.reason, kept=kept or None, key=_key_of_start(raw.start))
        _collect_cells(_json_pairs(raw) if isinstance(raw, bytes) else raw, columns, fields, kept)
        if "=" in source:  # the path's fields go last, and fill only what the row lacks
            _fill_from_path(source, columns, fields, {})
        record, texts = build(fields, kept or None)
        if not isinstance(raw, bytes) and sum(len(text.encode()) for text in texts) > MAX_ROW_BYTES:
            raise BadRow(TOO_LONG)
        return record
    except (MemoryError, SystemError):  # no fault of the row, which a rejection would leave out of every rerun
        raise
    except Exception as error:  # whatever a value brings about, it costs only its row
        if errors is not None:
            errors.append(error)
        if not isinstance(raw, bytes):
            raw = ", ".join(f"{name}: {value!r:.60}" for name, value in fields.items()).encode()
        return Rejection(source, row, _reason_for(error), kept=kept or None, key=_key_of_start(raw))


def _reason_for(error: Exception) -> str:
    if isinstance(error, BadRow):
        return str(error)
    if isinstance(error, UnicodeDecodeError):
        return "the row is not UTF-8; save the file as UTF-8"
    return f"a field cannot be read ({type(error).__name__})"


def _key_of_start(start: bytes) -> int:
    """Return a hash of a rejected row's first characters, by which a later run knows the row again."""
    return key_of(start[: 4 * _KEYED_CHARACTERS].decode(errors="replace").strip()[:_KEYED_CHARACTERS])


def _json_pairs(line: bytes) -> tuple[tuple[str, Any], ...]:
    """Parse one JSON object into its names and values, or raise BadRow if it is none or is past a limit."""
    if len(line) > MAX_ROW_BYTES:
        raise BadRow(TOO_LONG)
    text = line.decode("utf-8-sig")
    if _is_too_deep(text):
        raise BadRow(f"the row is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        record = _JSON.decode(text)
    except ValueError as error:
        raise BadRow(f"the row is not JSON ({error}); write one object a line, in UTF-8") from error
    if not isinstance(record, tuple):
        raise BadRow("the row is not a JSON object; write one object a line")
    return record


def _is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    depth = 0
    for mark in _STRING_OR_BRACKET.finditer(text):
        if mark[0] in ("[", "{"):
            depth += 1
            if depth > MAX_NESTING:
                return True
        elif mark[0] in ("]", "}"):
            depth -= 1
    return False


def _collect_cells(pairs: Iterable[tuple[str, Any]], columns: Columns, fields: Fields, kept: Fields) -> None:
    """Sort a row's cells into the dict `fields`, which recam reads, and `kept`, which it copies to the results.

    `columns` says which cell goes where. The error of a bad cell is raised only at the end, so that the rejected row
    has its kept columns.
    """
    first_error = None
    exactly_named: set[str] = set()
    for key, cell in with_nested(pairs, columns):
        if not (use := columns.use(key)):
            continue
        try:
            if key == use.kept_as:  # of `doc_id` and `doc-id`, the one that the flag spells is kept
                exactly_named.add(key)
            if use.kept_as and cell is not None and (key in exactly_named or use.kept_as not in exactly_named):
                kept[use.kept_as] = kept_value(cell)
            elif use.kept_as:
                kept.setdefault(use.kept_as, None)
            for name in use.fields:
                value = cell[0].as_py() if isinstance(cell, pa.Array) else cell
                # Python writes a missing number as NaN.
                if value is None or value == [] or (isinstance(value, float) and math.isnan(value)):
                    continue
                value = value.decode() if isinstance(value, bytes) else value
                if fields.setdefault(name, value) != value:
                    raise BadRow(f"two fields stand for {name!r} and differ; keep one")
        except (ValueError, OverflowError) as error:
            first_error = first_error or error
    if first_error:
        raise first_error


def _fill_from_path(source: str, columns: Columns, fields: Fields, kept: Fields) -> None:
    """Add the partition values in a file's path, such as dt=2026-03-01/, to a row's fields and copied cells.

    They replace the values in `kept`, and fill only what `fields` lacks.
    """
    for key, value in path_columns(source).items():
        use = columns.use(key)
        if not use:
            continue
        if use.kept_as:
            kept[use.kept_as] = value
        if value is None or key.lower() == "subtask":  # `subtask_from_path` weighs subtask=1/ against the file's name
            continue
        for name in use.fields:
            if name != "id" or name in columns.format.column:  # id=42/ is an experiment's folder, and no row's
                fields.setdefault(name, value)


def _passage(fields: Fields, required: bool = False) -> str:
    """Return a row's passage, with a list of sentences joined into one text.

    A missing passage is an empty one, since tables do not tell the two apart and Spark leaves a null out.
    """
    text = " ".join([_as_text(sentence, "article") for sentence in as_sentences(fields.get("article", ""))])
    if required and not text:
        raise BadRow("the passage is empty")
    return text


def _required_text(fields: Fields, name: str) -> str:
    if name not in fields:
        raise BadRow(f"'{name}' is missing")
    return _as_text(fields[name], name)


def _as_text(value: Any, name: str) -> str:
    """Return a text or a number as stripped text, or raise BadRow that names the field `name`."""
    if value is None or isinstance(value, bool | list | tuple | dict) or value != value:
        raise BadRow(f"'{name}' is not text")
    value = value.decode() if isinstance(value, bytes) else value
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can spell it, but neither a tokenizer nor Parquet takes it
        raise BadRow(f"'{name}' holds half of a Unicode surrogate pair") from error
    return text.strip()


def _optional_text(fields: Fields, name: str) -> str:
    return _required_text(fields, name) if name in fields else ""


def _short_text(fields: Fields, name: str) -> str:
    """Return an optional field such as the id as text, or raise BadRow if it is longer than a name may be."""
    text = _optional_text(fields, name)
    if len(text) > MAX_NAME_LENGTH:
        raise BadRow(f"'{name}' is longer than the limit of {MAX_NAME_LENGTH:,} characters")
    return text


def _subtask(fields: Fields) -> str:
    return subtask_name(_short_text(fields, "subtask"))


def _question_text(fields: Fields, gap: str, listed_gaps: int | None = None) -> str:
    """Return a row's question text, with the standard placeholder GAP in place of the user's mark `gap`.

    Raises BadRow unless the text has `listed_gaps` such marks, or one if that is None.
    """

    def require_count(mark: str, count: int) -> None:
        if count == (listed_gaps or 1):
            return
        wanted = f"and the row has options for {listed_gaps} gaps" if listed_gaps else "not once"
        reason = f"the question holds {mark} {count} times, {wanted}"
        if mark == GAP and count == 0:
            reason += "; if another text marks the gap, pass it as --gap"
        raise BadRow(reason)

    text = _required_text(fields, "question")
    if gap != GAP:
        pattern = re.escape(gap)
        if len(set(gap)) == 1 and not gap.isalnum():  # a blank such as ___ is drawn as long as its writer likes
            pattern += "+"
        text, marks = re.subn(pattern, GAP, text)
        require_count(gap, marks)
    require_count(GAP, text.count(GAP))
    return text


def _options_by_gap(fields: Fields) -> list[Any]:
    """Return the list of options for each gap of a row with many gaps, as they are written.

    Return an empty list if the row has one plain list of options.
    """
    if "options" not in fields:
        return []
    fields["options"] = listed = as_list(fields["options"])
    if not (listed and isinstance(listed[0], list)):
        return []
    if len(listed) > MAX_GAPS:
        raise BadRow(f"the row has more gaps than the limit of {MAX_GAPS:,}")
    return listed


def _split_into_gaps(
    whole: Question, by_gap: list[Any], label: Any, form: LabelFormat, errors: list[Exception] | None
) -> list[Question | Rejection]:
    """Return a question or a rejection for each gap of a row, from each gap's options and the row's list of labels."""
    labels = [] if is_no_label(label) else as_labels(label)
    if not labels:
        labels = [None] * len(by_gap)
    if len(labels) != len(by_gap):
        raise BadRow(f"the row has {len(labels)} labels for {len(by_gap)} gaps; give a list with one for each")
    gaps, reasons = [], {}
    for number, (written, gap_label) in enumerate(zip(by_gap, labels, strict=True)):
        try:
            options, plain_options = _options({"options": written}, "the gap")
            gaps.append(Gap(options, option_number(gap_label, plain_options, form)))
        except BadRow as error:
            gaps.append(Gap((), None))
            reasons[number] = str(error)
            if errors is not None:
                errors.append(error)
    whole = replace(whole, gaps=tuple(gaps))
    outcomes: list[Question | Rejection] = []
    for number, gap in enumerate(gaps):
        question = replace(whole, gap_number=number, options=gap.options, label=gap.label)
        if number in reasons:
            outcomes.append(replace(question.rejected(reasons[number]), key=key_of(whole.text, number)))
        else:
            outcomes.append(question)
    return outcomes


def _options(fields: Fields, subject: str = "the row") -> tuple[tuple[str, ...], list[str]]:
    """Check a row's options, and return them both as they are written and as plain texts for comparing."""
    numbered = sum(name.startswith("option_") for name in fields)
    options = [_required_text(fields, f"option_{index}") for index in range(numbered)]
    if "options" in fields:
        listed = [_as_text(option, "options") for option in as_list(fields["options"])]
        if options and options != listed:
            raise BadRow("'options' and 'option_0', 'option_1', ... differ; keep one form")
        options = listed
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise BadRow(f"{subject} has {len(options)} options, not 2 to {MAX_OPTIONS}")
    if "" in options:
        raise BadRow(f"option {options.index('')} is empty")
    texts = list(map(plain_text, options))
    if len(set(texts)) < len(texts):
        repeat = next(index for index, text in enumerate(texts) if text in texts[:index])
        raise BadRow(f"options {texts.index(texts[repeat])} and {repeat} are the same text")
    return tuple(options), texts
