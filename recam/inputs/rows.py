"""From one row of any format to a checked question, or the reason why it is none."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, TypeVar

from recam.core.errors import first_line
from recam.core.records import EXCERPT_LENGTH, GAP, UNSPECIFIED, Passage, Question, Rejection

MAX_ROW_BYTES = 1 << 20
TOO_LONG = "the row is longer than the limit of 1 MiB"
MAX_OPTIONS = 26
MAX_NESTING = 100
MAX_NAME_LENGTH = 4096  # of an id or a subtask, which are kept for all rows of a slice
_MAX_PYTHON_LIST = 64 << 10  # Python's parser takes some hundred bytes for each character
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_OPTION_FIELD = re.compile(r"option_?(\d{1,9})")
_SUBTASK_IN_PATH = re.compile(r"/subtask=([^/]+)(?=/)|(?<![a-z])(?:sub)?task[ _-]?([123])(?![0-9])", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(\.0*)?")
_BETWEEN_QUOTED = re.compile(r"""(?<=['"])\s+(?=['"])""")
_FIELDS = {name: name for name in ("article", "question", "options", "label", "id", "subtask")} | {"passage": "article"}
_PASSAGE_FIELDS = {name: name for name in ("article", "summary", "id", "subtask")} | {"passage": "article"}
_JSON = json.JSONDecoder(strict=False, object_pairs_hook=tuple)  # pairs, so that a repeated key shows


@dataclass(frozen=True)
class UnparsedRow:
    """What a reader gives for a row that it cannot divide into fields."""

    reason: str
    start: bytes


# One JSON object, or a table's column names with this row's cells.
RawRow = bytes | Iterable[tuple[str, Any]] | UnparsedRow
Record = TypeVar("Record")


class _BadRow(ValueError):
    pass


@lru_cache(maxsize=64)
def subtask_from_path(uri: str) -> str:
    """The mention that is nearest to the file's own name decides."""
    mentions = _SUBTASK_IN_PATH.findall(f"/{uri}")
    return "".join(mentions[-1]) if mentions else UNSPECIFIED


def field_name(written: str, of_passages: bool = False) -> str | None:
    """The field that a key or a column stands for, or None if it is of no use to us."""
    name = "_".join(written.lower().replace("-", " ").split())
    if of_passages:
        return _PASSAGE_FIELDS.get(name)
    return f"option_{int(match[1])}" if (match := _OPTION_FIELD.fullmatch(name)) else _FIELDS.get(name)


_recent_field_name = lru_cache(maxsize=256)(field_name)


def parse_row(raw: RawRow, source: str, row: int, subtask: str | None) -> Question | Rejection:
    """`subtask`, if given, overrules the row's own and the path's."""

    def build(fields: dict[str, Any]) -> tuple[Question, Iterable[str]]:
        options = _options(fields)
        question = Question(
            passage=_text(fields, "article"),
            text=_question(fields),
            options=options,
            label=_label(fields.get("label"), len(options)),
            subtask=subtask or _subtask(fields) or subtask_from_path(source),
            source=source,
            row=row,
            id=_name(fields, "id") or str(row),
        )
        return question, (question.passage, question.text, question.id, question.subtask, *options)

    return _parse(raw, source, row, build, of_passages=False)


def parse_passage(raw: RawRow, source: str, row: int) -> Passage | Rejection:
    def build(fields: dict[str, Any]) -> tuple[Passage, Iterable[str]]:
        text, summary, name = (
            _text(fields, "article"),
            _optional_text(fields, "summary"),
            _name(fields, "id") or str(row),
        )
        if not text:
            raise _BadRow("the passage is empty")
        subtask = _subtask(fields) or subtask_from_path(source)
        return Passage(text, summary, subtask, source, row, name), (text, summary, subtask, name)

    return _parse(raw, source, row, build, of_passages=True)


def _parse(
    raw: RawRow,
    source: str,
    row: int,
    build: Callable[[dict[str, Any]], tuple[Record, Iterable[str]]],
    of_passages: bool,
) -> Record | Rejection:
    """`build` gives the record and the texts that it holds."""
    if isinstance(raw, UnparsedRow):
        return Rejection(source, row, raw.reason, _excerpt(raw.start))
    fields: dict[str, Any] = {}
    try:
        _collect(_json_pairs(raw) if isinstance(raw, bytes) else raw, fields, of_passages)
        record, texts = build(fields)
        if not isinstance(raw, bytes) and sum(len(text.encode()) for text in texts) > MAX_ROW_BYTES:
            raise _BadRow(TOO_LONG)
        return record
    except Exception as error:  # whatever a value brings about, it costs only its row
        reason = str(error) if isinstance(error, _BadRow) else f"a field cannot be read ({first_line(error)})"
        if isinstance(error, UnicodeDecodeError):
            reason = "the row is not UTF-8; save the file as UTF-8"
        if not isinstance(raw, bytes):
            raw = ", ".join(f"{name}: {value!r:.60}" for name, value in fields.items()).encode()
        return Rejection(source, row, reason, _excerpt(raw))


def _excerpt(start: bytes) -> str:
    return start[: 4 * EXCERPT_LENGTH].decode(errors="replace").strip()[:EXCERPT_LENGTH]


def _json_pairs(line: bytes) -> tuple[tuple[str, Any], ...]:
    if len(line) > MAX_ROW_BYTES:
        raise _BadRow(TOO_LONG)
    text = line.decode("utf-8-sig")
    if _is_too_deep(text):
        raise _BadRow(f"the row is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        record = _JSON.decode(text)
    except ValueError as error:
        raise _BadRow(f"the row is not JSON ({error}); write one object a line, in UTF-8") from error
    if not isinstance(record, tuple):
        raise _BadRow("the row is not a JSON object; write one object a line")
    return record


def _is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    steps = ((mark[0] in "[{") - (mark[0] in "]}") for mark in _STRING_OR_BRACKET.finditer(text))
    return any(depth > MAX_NESTING for depth in accumulate(steps))


def _collect(pairs: Iterable[tuple[str, Any]], fields: dict[str, Any], of_passages: bool) -> None:
    has_passage = False
    for key, value in pairs:
        name = _recent_field_name(key, of_passages)
        has_passage |= name == "article"
        # Python writes a missing number as NaN.
        if name is None or value is None or value == [] or (isinstance(value, float) and math.isnan(value)):
            continue
        value = value.decode() if isinstance(value, bytes) else value
        if fields.setdefault(name, value) != value:
            raise _BadRow(f"two fields stand for {name!r} and differ; keep one")
    if has_passage:
        fields.setdefault("article", "")  # tables do not tell an empty text from none


def _text(fields: dict[str, Any], name: str) -> str:
    if name not in fields:
        raise _BadRow(f"'{name}' is missing")
    return _as_text(fields[name], name)


def _as_text(value: Any, name: str) -> str:
    if value is None or isinstance(value, bool | list | tuple | dict) or value != value:
        raise _BadRow(f"'{name}' is not text")
    value = value.decode() if isinstance(value, bytes) else value
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can spell it, but neither a tokenizer nor Parquet takes it
        raise _BadRow(f"'{name}' holds half of a Unicode surrogate pair") from error
    return text.strip()


def _optional_text(fields: dict[str, Any], name: str) -> str:
    return _text(fields, name) if name in fields else ""


def _name(fields: dict[str, Any], name: str) -> str:
    if len(text := _optional_text(fields, name)) > MAX_NAME_LENGTH:
        raise _BadRow(f"'{name}' is longer than the limit of {MAX_NAME_LENGTH:,} characters")
    return text


def _subtask(fields: dict[str, Any]) -> str:
    name = _name(fields, "subtask")
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(name)) else name


def _question(fields: dict[str, Any]) -> str:
    text = _text(fields, "question")
    if (gaps := text.count(GAP)) != 1:
        raise _BadRow(f"the question holds {GAP} {gaps} times, not once")
    return text


def _options(fields: dict[str, Any]) -> tuple[str, ...]:
    numbered = [name for name in fields if _OPTION_FIELD.fullmatch(name)]
    options = [_text(fields, f"option_{index}") for index in range(len(numbered))]
    if "options" in fields:
        listed = [_as_text(option, "options") for option in _as_list(fields["options"])]
        if options and options != listed:
            raise _BadRow("'options' and 'option_0', 'option_1', ... differ; keep one form")
        options = listed
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise _BadRow(f"the row has {len(options)} options, not 2 to {MAX_OPTIONS}")
    if "" in options:
        raise _BadRow(f"option {options.index('')} is empty")
    texts = [" ".join(unicodedata.normalize("NFC", option).split()) for option in options]
    for index, text in enumerate(texts):
        if texts.index(text) != index:
            raise _BadRow(f"options {texts.index(text)} and {index} are the same text")
    return tuple(options)


def _as_list(options: Any) -> list[Any]:
    """A cell of text holds a list as JSON or, from pandas, as Python or NumPy writes it."""
    if isinstance(options, str) and "," not in options:
        options = _BETWEEN_QUOTED.sub(",", options)
    for parse in (json.loads, ast.literal_eval):
        if isinstance(options, str) and (parse is json.loads or len(options) <= _MAX_PYTHON_LIST):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                options = parse(options.strip())
    if not isinstance(options, list):
        raise _BadRow("""'options' is not a list such as ["one", "two"]""")
    return options


def _label(value: Any, option_count: int) -> int | None:
    if value is None or not str(value).strip():
        return None
    match = _WHOLE_NUMBER.fullmatch(str(value).strip())
    if not match or int(match[1]) >= option_count:
        raise _BadRow(f"the label {value!r:.40} is not an option's number, 0 to {option_count - 1}")
    return int(match[1])
