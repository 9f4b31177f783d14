"""From one line of JSON to a checked question, or the reason why it is none."""

import json
import re
from typing import Any

from recam.records import EXCERPT_LENGTH, GAP, UNSPECIFIED, Question, Rejection

MAX_ROW_BYTES = 1 << 20
MAX_OPTIONS = 26
_OPTION_FIELD = re.compile(r"option_?(\d{1,9})")
_SUBTASK_IN_PATH = re.compile(r"/subtask=([^/]+)(?=/)|(?<![a-z])(?:sub)?task[ _-]?([123])(?![0-9])", re.IGNORECASE)
_ALIASES = {"passage": "article"}


class _BadRow(ValueError):
    pass


def subtask_from_path(uri: str) -> str:
    """The mention that is nearest to the file's own name decides."""
    mentions = _SUBTASK_IN_PATH.findall(f"/{uri}")
    return "".join(mentions[-1]) if mentions else UNSPECIFIED


def parse_row(line: bytes, source: str, row: int, subtask: str | None) -> Question | Rejection:
    """`subtask`, if given, overrules the row's own and the path's."""
    try:
        fields = _fields(line)
        options = _options(fields)
        return Question(
            passage=_text(fields, "article"),
            text=_question(fields),
            options=options,
            label=_label(fields.get("label"), len(options)),
            subtask=subtask or _name(fields, "subtask").strip() or subtask_from_path(source),
            source=source,
            row=row,
            id=_name(fields, "id") or str(row),
        )
    except _BadRow as error:
        excerpt = line[: 4 * EXCERPT_LENGTH].decode(errors="replace").strip()[:EXCERPT_LENGTH]
        return Rejection(source, row, str(error), excerpt)


def _fields(line: bytes) -> dict[str, Any]:
    if len(line) > MAX_ROW_BYTES:
        raise _BadRow("the row is longer than the limit of 1 MiB")
    try:
        record = json.loads(line.decode("utf-8-sig"), strict=False, parse_constant=_constant)
    except UnicodeDecodeError as error:
        raise _BadRow("the row is not UTF-8; save the file as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise _BadRow(f"the row is not JSON ({error}); write one object a line, in UTF-8") from error
    if not isinstance(record, dict):
        raise _BadRow("the row is not a JSON object; write one object a line")
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = "_".join(key.lower().replace("-", " ").split())
        name = f"option_{int(match[1])}" if (match := _OPTION_FIELD.fullmatch(name)) else _ALIASES.get(name, name)
        if value is not None and fields.setdefault(name, value) != value:
            raise _BadRow(f"two fields stand for {name!r} and differ; keep one")
    return fields


def _constant(name: str) -> str | None:
    return None if name == "NaN" else name  # Python writes a missing number as NaN


def _text(fields: dict[str, Any], name: str) -> str:
    if name not in fields:
        raise _BadRow(f"'{name}' is missing")
    return _as_text(fields[name], name)


def _as_text(value: Any, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _BadRow(f"'{name}' is not text")
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can spell it, but neither a tokenizer nor Parquet takes it
        raise _BadRow(f"'{name}' holds half of a Unicode surrogate pair") from error
    return text.strip()


def _name(fields: dict[str, Any], name: str) -> str:
    return _text(fields, name) if name in fields else ""


def _question(fields: dict[str, Any]) -> str:
    text = _text(fields, "question")
    if (gaps := text.count(GAP)) != 1:
        raise _BadRow(f"the question holds {GAP} {gaps} times, not once")
    return text


def _options(fields: dict[str, Any]) -> tuple[str, ...]:
    numbered = [name for name in fields if _OPTION_FIELD.fullmatch(name)]
    options = [_text(fields, f"option_{index}") for index in range(len(numbered))]
    if "options" in fields:
        if not isinstance(fields["options"], list):
            raise _BadRow("'options' is not a list")
        listed = [_as_text(option, "options") for option in fields["options"]]
        if options and options != listed:
            raise _BadRow("'options' and 'option_0', 'option_1', ... differ; keep one form")
        options = listed
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise _BadRow(f"the row has {len(options)} options, not 2 to {MAX_OPTIONS}")
    if "" in options:
        raise _BadRow(f"option {options.index('')} is empty")
    return tuple(options)


def _label(value: Any, option_count: int) -> int | None:
    if value is None or not str(value).strip():
        return None
    match = re.fullmatch(r"(\d{1,9})(\.0*)?", str(value).strip())
    if not match or int(match[1]) >= option_count:
        raise _BadRow(f"the label {value!r:.40} is not an option's number, 0 to {option_count - 1}")
    return int(match[1])
