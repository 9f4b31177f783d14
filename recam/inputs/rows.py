"""From one row of any format to a checked question, or the reason why it is none."""

import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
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
OTHER_GAP = "if another text marks the gap, pass it as --gap"
MAX_OPTIONS = 26
MAX_NESTING = 100
MAX_NAME_LENGTH = 4096  # of an id or a subtask, which are kept for all rows of a slice
_KEYED_CHARACTERS = 200  # of a rejected row. Keys are stored, so a change needs a new format.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_SUBTASK_IN_PATH = re.compile(r"/subtask=([^/]+)(?=/)|(?<![a-z])(?:sub)?task[ _-]?([123])(?![0-9])", re.IGNORECASE)
_JSON = json.JSONDecoder(strict=False, object_pairs_hook=tuple)  # pairs, so that a repeated key shows


@dataclass(frozen=True)
class UnparsedRow:
    """What a reader gives for a row that it cannot divide into fields."""

    reason: str
    start: bytes


# One JSON object, or a table's column names with this row's cells.
RawRow = bytes | Iterable[tuple[str, Any]] | UnparsedRow
Record = TypeVar("Record")
Fields = dict[str, Any]


@lru_cache(maxsize=64)
def subtask_from_path(uri: str) -> str:
    """The mention that is nearest to the file's own name decides."""
    mentions = _SUBTASK_IN_PATH.findall(f"/{uri}")
    return "".join(mentions[-1]) if mentions else UNSPECIFIED


def subtask_name(written: str) -> str:
    """A column of numbers with a gap in it is saved as 1.0."""
    return str(number) if "." in written and (number := whole_number(written)) is not None else written


def parse_row(
    raw: RawRow, source: str, row: int, subtask: str | None, columns: Columns = QUESTIONS
) -> list[Question | Rejection]:
    """Return a question or a rejection for each gap of a row, or one rejection of all of it.

    `subtask`, if given, overrules the row's own and the path's.
    """

    def build(fields: Fields, kept: Fields | None) -> tuple[list[Question | Rejection], Iterable[str]]:
        options: tuple[str, ...] = ()
        label, by_gap = None, []
        if columns.kind != "questions":
            passage, text = _passage(fields, required=True), ""
        elif by_gap := _options_by_gap(fields):
            passage, text = _passage(fields), _question(fields, columns.format.gap, len(by_gap))
        else:
            options, plain = _options(fields)
            passage, text = _passage(fields), _question(fields, columns.format.gap)
            label = option_number(fields.get("label"), plain, columns.format.label_format)
        its_subtask = subtask or _subtask(fields) or subtask_from_path(source)
        name = _name(fields, "id") or str(row)
        reference = _optional_text(fields, "summary")
        question = Question(passage, text, options, label, its_subtask, source, row, name, kept, reference)
        if not by_gap:
            return [question], (passage, text, name, its_subtask, reference, *options)
        gaps = _each_gap(question, by_gap, fields.get("label"), columns.format.label_format)
        return gaps, (passage, text, name, its_subtask, *map(str, by_gap))

    parsed = _parse(raw, source, row, build, columns)
    return [parsed] if isinstance(parsed, Rejection) else parsed


def parse_passage(raw: RawRow, source: str, row: int, columns: Columns) -> Passage | Rejection:
    def build(fields: Fields, _: Fields | None) -> tuple[Passage, Iterable[str]]:
        text, summary = _passage(fields, required=True), _optional_text(fields, "summary")
        subtask, name = _subtask(fields) or subtask_from_path(source), _name(fields, "id") or str(row)
        return Passage(text, summary, subtask, source, row, name), (text, summary, subtask, name)

    return _parse(raw, source, row, build, columns)


def written_label(raw: RawRow, columns: Columns) -> Any:
    """Return a row's label as it is written, or None if it has none or cannot be read."""
    fields: Fields = {}
    if not isinstance(raw, UnparsedRow):
        with suppress(ValueError, OverflowError):
            _collect(_json_pairs(raw) if isinstance(raw, bytes) else raw, columns, fields, {})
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
) -> Record | Rejection:
    """`build` gives the record and the texts that it holds."""
    fields: Fields = {}
    kept: Fields = {}
    try:
        if "=" in source:
            _from_path(source, columns, {}, kept)
        if isinstance(raw, UnparsedRow):
            return Rejection(source, row, raw.reason, kept=kept or None, key=_key_of_start(raw.start))
        _collect(_json_pairs(raw) if isinstance(raw, bytes) else raw, columns, fields, kept)
        if "=" in source:
            _from_path(source, columns, fields, {})
        record, texts = build(fields, kept or None)
        if not isinstance(raw, bytes) and sum(len(text.encode()) for text in texts) > MAX_ROW_BYTES:
            raise BadRow(TOO_LONG)
        return record
    except (MemoryError, SystemError):  # no fault of the row, which a rejection would leave out of every rerun
        raise
    except Exception as error:  # whatever a value brings about, it costs only its row
        reason = str(error) if isinstance(error, BadRow) else f"a field cannot be read ({type(error).__name__})"
        if isinstance(error, UnicodeDecodeError):
            reason = "the row is not UTF-8; save the file as UTF-8"
        if not isinstance(raw, bytes):
            raw = ", ".join(f"{name}: {value!r:.60}" for name, value in fields.items()).encode()
        return Rejection(source, row, reason, kept=kept or None, key=_key_of_start(raw))


def _key_of_start(start: bytes) -> int:
    return key_of(start[: 4 * _KEYED_CHARACTERS].decode(errors="replace").strip()[:_KEYED_CHARACTERS])


def _json_pairs(line: bytes) -> tuple[tuple[str, Any], ...]:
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
    steps = ((mark[0] in "[{") - (mark[0] in "]}") for mark in _STRING_OR_BRACKET.finditer(text))
    return any(depth > MAX_NESTING for depth in accumulate(steps))


def _collect(pairs: Iterable[tuple[str, Any]], columns: Columns, fields: Fields, kept: Fields) -> None:
    """A bad cell is raised only at the end, so that the rejected row has its kept columns."""
    first_error, exact = None, set()
    for key, cell in with_nested(pairs, columns):
        if not (use := columns.use(key)):
            continue
        try:
            if key == use.kept_as:  # it goes before a column that is spelt otherwise
                exact.add(key)
            if use.kept_as and cell is not None and (key in exact or use.kept_as not in exact):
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


def _from_path(source: str, columns: Columns, fields: Fields, kept: Fields) -> None:
    """For what the row itself lacks. A folder subtask=1/ is one of the mentions that `subtask_from_path` weighs."""
    for key, value in path_columns(source).items():
        if use := columns.use(key):
            kept |= {use.kept_as: value} if use.kept_as else {}
            for name in use.fields if value is not None and key.lower() != "subtask" else ():
                if name != "id" or name in columns.format.column:  # id=42/ is an experiment's folder, and no row's
                    fields.setdefault(name, value)


def _passage(fields: Fields, required: bool = False) -> str:
    """Tables do not tell an empty text from none, and Spark leaves a null out. A list holds its sentences."""
    text = " ".join([_as_text(one, "article") for one in as_sentences(fields.get("article", ""))])
    if required and not text:
        raise BadRow("the passage is empty")
    return text


def _text(fields: Fields, name: str) -> str:
    if name not in fields:
        raise BadRow(f"'{name}' is missing")
    return _as_text(fields[name], name)


def _as_text(value: Any, name: str) -> str:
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
    return _text(fields, name) if name in fields else ""


def _name(fields: Fields, name: str) -> str:
    if len(text := _optional_text(fields, name)) > MAX_NAME_LENGTH:
        raise BadRow(f"'{name}' is longer than the limit of {MAX_NAME_LENGTH:,} characters")
    return text


def _subtask(fields: Fields) -> str:
    return subtask_name(_name(fields, "subtask"))


def _question(fields: Fields, gap: str, listed_gaps: int | None = None) -> str:
    """Return the question with GAP for each gap. It must have one, or as many as the row lists options for."""

    def require_count(mark: str, count: int) -> None:
        if count == (listed_gaps or 1):
            return
        wanted = f"and the row has options for {listed_gaps} gaps" if listed_gaps else "not once"
        hint = f"; {OTHER_GAP}" if mark == GAP and not count else ""
        raise BadRow(f"the question holds {mark} {count} times, {wanted}{hint}")

    text = _text(fields, "question")
    if gap != GAP:  # a blank is drawn as long as its writer likes
        text, marks = re.subn(re.escape(gap) + "+" * (len(set(gap)) == 1 and not gap.isalnum()), GAP, text)
        require_count(gap, marks)
    require_count(GAP, text.count(GAP))
    return text


def _options_by_gap(fields: Fields) -> list[Any]:
    """Return the options of each gap as they are written, or nothing if the row has one plain list of them."""
    if "options" not in fields:
        return []
    fields["options"] = listed = as_list(fields["options"])
    if not (listed and isinstance(listed[0], list)):
        return []
    if len(listed) > MAX_GAPS:
        raise BadRow(f"the row has more gaps than the limit of {MAX_GAPS:,}")
    return listed


def _each_gap(whole: Question, by_gap: list[Any], label: Any, form: LabelFormat) -> list[Question | Rejection]:
    labels = [None] * len(by_gap) if is_no_label(label) else as_labels(label) or [None] * len(by_gap)
    if len(labels) != len(by_gap):
        raise BadRow(f"the row has {len(labels)} labels for {len(by_gap)} gaps; give a list with one for each")
    gaps, reasons = [], {}
    for number, (written, its_label) in enumerate(zip(by_gap, labels, strict=True)):
        try:
            options, plain = _options({"options": written}, "the gap")
            gaps.append(Gap(options, option_number(its_label, plain, form)))
        except BadRow as error:
            gaps.append(Gap((), None))
            reasons[number] = str(error)
    whole = replace(whole, gaps=tuple(gaps))
    questions = (replace(whole, gap_number=number, **gap._asdict()) for number, gap in enumerate(gaps))
    return [
        replace(question.rejected(reasons[number]), key=key_of(whole.text, number)) if number in reasons else question
        for number, question in enumerate(questions)
    ]


def _options(fields: Fields, owner: str = "the row") -> tuple[tuple[str, ...], list[str]]:
    """As they are written, and as plain texts."""
    numbered = sum(name.startswith("option_") for name in fields)
    options = [_text(fields, f"option_{index}") for index in range(numbered)]
    if "options" in fields:
        listed = [_as_text(option, "options") for option in as_list(fields["options"])]
        if options and options != listed:
            raise BadRow("'options' and 'option_0', 'option_1', ... differ; keep one form")
        options = listed
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise BadRow(f"{owner} has {len(options)} options, not 2 to {MAX_OPTIONS}")
    if "" in options:
        raise BadRow(f"option {options.index('')} is empty")
    texts = list(map(plain_text, options))
    for index, text in enumerate(texts) if len(set(texts)) < len(texts) else ():
        if texts.index(text) != index:
            raise BadRow(f"options {texts.index(text)} and {index} are the same text")
    return tuple(options), texts
