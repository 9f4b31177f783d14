"""Labels that are kept apart from the questions, read a line at a time."""

import csv
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from io import TextIOWrapper
from itertools import chain, islice
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from recam.core.errors import UsageError, first_line
from recam.core.formats import RowFormat
from recam.core.records import UNSPECIFIED
from recam.inputs.choices import as_labels, whole_number
from recam.inputs.columns import plain_name
from recam.inputs.rows import MAX_ROW_BYTES, TOO_LONG, subtask_from_path, subtask_name
from recam.storage import files

_ORGANISERS = re.compile(r"subtask(\d+)\.csv", re.IGNORECASE)
_SEPARATOR = re.compile("[,;\t]")
_HEADER_LINES = 20
_KINDS = "a .csv, .tsv or .jsonl file, or a folder or zip with subtask1.csv and so on"


class Match(Enum):
    """What tells the row that a label is for."""

    NUMBER = "its number within its subtask"
    LINE = "the order of the lines"
    ID = "its id"
    PLACE = "its source and row"


class Label(NamedTuple):
    match: Match
    scope: str | None  # the source for PLACE, and else the subtask, if that is given
    key: int | str
    option: int | str | None  # a text is read when the row's options are known
    where: str  # for messages
    gap_number: int = 0
    is_of_whole_row: bool = True  # its line has all the labels of its row


def each_label(location: str, form: RowFormat) -> Iterator[Label]:
    uri = files.normalize(location)
    file, suffix = files.stat(uri), uri.strip().rpartition(".")[2].lower()
    if file and suffix in ("csv", "tsv", "txt", "jsonl", "ndjson"):
        subtask = subtask_from_path(files.basename(uri))
        with _explained(location), _text(files.stream(file)) as text:
            rows = _objects(text, location) if "json" in suffix else _table(text, location, _is_organisers(uri), form)
            yield from _labels(rows, None if subtask == UNSPECIFIED else subtask, form)
        return
    if file and suffix != "zip":
        raise UsageError(f"{location} is of another type. Give {_KINDS}.")
    with _explained(location):
        for subtask, content in _organisers_files(uri).items():
            with _text(content()) as text:
                yield from _labels(_table(text, f"subtask{subtask}.csv in {location}", True, form), subtask, form)


def read_labels(location: str, subtask: str) -> dict[int, int]:
    """By row, for one of the organisers' test files, whose ids are their rows' numbers."""
    labels: dict[int, int] = {}
    for label in each_label(location, RowFormat()):
        if label.scope != subtask or label.option is None:
            continue
        option = _number(str(label.option), label.where)
        if labels.setdefault(_number(str(label.key), label.where), option) != option:
            raise UsageError(f"{label.where} gives row {label.key} a second label.")
    if not labels:
        raise UsageError(f"{location} holds no subtask{subtask}.csv with labels. Give a folder or zip with one.")
    return labels


_LabelRows = Iterator[tuple[str, dict[str, Any]]]  # where each is, and its fields


def _labels(rows: _LabelRows, subtask: str | None, form: RowFormat) -> Iterator[Label]:
    lines: Counter[str | None] = Counter()
    for where, written in rows:
        # Python writes a missing number as NaN.
        fields = {
            _name(name, form): "" if value is None or value != value else str(value).strip()
            for name, value in written.items()
        }
        if len(fields) < len(written):
            raise UsageError(f"{where} names a field twice. Keep one.")
        own = subtask_name(fields.get("subtask", "")) or subtask
        if fields.get("source") and "row" in fields:
            label = Label(Match.PLACE, fields["source"], _number(fields["row"], where), None, where)
        elif fields.get("id"):
            label = Label(Match.ID, own, fields["id"], None, where)
        elif "row" in fields:
            label = Label(Match.NUMBER, own, _number(fields["row"], where), None, where)
        elif "question" in fields or fields.keys() <= {"label", "subtask"}:
            label = Label(Match.LINE, own, lines[own], None, where)
            lines[own] += 1
        else:
            raise UsageError(f"{where} does not say which row it is for. Call that field 'row' or 'id'.")
        cell = next((value for name, value in written.items() if _name(name, form) == "label"), None)
        if fields.get("gap_number"):
            label = label._replace(gap_number=_number(fields["gap_number"], where), is_of_whole_row=False)
        for number, one in enumerate(as_labels(cell) or [None], label.gap_number):
            yield label._replace(option=_option(one, form), gap_number=number)


def _option(written: Any, form: RowFormat) -> int | str | None:
    text = "" if written is None or written != written else str(written).strip()
    number = None if form.label_format == "text" else _from_zero(text)
    return text or None if number is None else number


def _table(text: IO[str], name: str, is_organisers: bool, form: RowFormat) -> _LabelRows:
    lines = _lines(text, name)
    leading = list(islice(lines, _HEADER_LINES))
    header, separator, skipped = _layout(leading, name, is_organisers, form)
    lines = chain(leading[skipped:], lines)
    is_bare = {_name(cell, form) for cell in header} == {"row", "label"}
    if is_bare and form.label_format != "text":  # no cell holds a separator, except in a list
        lines = (line if "[" in line else _SEPARATOR.sub(separator, line) for line in lines)
    reader = csv.reader(lines, delimiter=separator)
    for cells in reader:
        where = f"Line {skipped + reader.line_num} of {name}"
        if not "".join(cells).strip() and not len(cells) == len(header) == 1:
            continue
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise UsageError(f"{where} does not have the cells {','.join(header)}.")
        yield where, dict(zip(header, cells, strict=False))


def _layout(leading: list[str], name: str, is_organisers: bool, form: RowFormat) -> tuple[list[str], str, int]:
    """The columns, the separator, and how many lines come before the rows. A title is passed over."""
    headless = ["row", *(form.column.get("label") or ["label"])]
    for number, line in enumerate(leading):
        separator = max(",;\t", key=line.count)
        written = next(csv.reader([line.rstrip(",;\t\r\n")], delimiter=separator), [])
        cells = [_name(cell, form) for cell in written]
        if any(_from_zero(cell) is not None for cell in cells):
            return headless, ",", number
        if "label" in cells and (not is_organisers or {"row", "id"} & set(cells)):
            if len(set(cells)) < len(cells):
                raise UsageError(f"Line {number + 1} of {name} names a field twice. Keep one.")
            return written, separator, number + 1
        if len(cells) > 1 and not is_organisers:
            raise UsageError(f"Line {number + 1} of {name} has no {headless[1]!r}. Pass --column label=NAME.")
    return headless, ",", len(leading)


def _name(written: str, form: RowFormat) -> str:
    """The field that a column stands for."""
    for field, names in form.column.items():
        if plain_name(written) in map(plain_name, names) and field != "options":
            return field
    name = "label" if (name := written.strip().lower()) == "option" else name
    return f"other {name}" if name in form.column else name


def _objects(text: IO[str], name: str) -> _LabelRows:
    for number, line in enumerate(_lines(text, name), 1):
        if line.strip():
            try:
                yield f"Line {number} of {name}", {**json.loads(line)}
            except (ValueError, TypeError, RecursionError):
                raise UsageError(f"Line {number} of {name} is no JSON object. Write one object a line.") from None


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for line in iter(partial(text.readline, MAX_ROW_BYTES + 1), ""):
        if len(line) > MAX_ROW_BYTES:
            raise UsageError(f"In {name}, {TOO_LONG}.")
        yield line


def _number(text: str, where: str) -> int:
    if (number := _from_zero(text)) is None:
        raise UsageError(f"{where} has {text!r:.40} where a number from 0 belongs.")
    return number


def _from_zero(text: str) -> int | None:
    return None if text.startswith("-") else whole_number(text)


def _organisers_files(uri: str) -> dict[str, Callable[[], IO[bytes]]]:
    """By subtask."""
    openers: dict[str, Callable[[], IO[bytes]]]
    if file := files.stat(uri):
        archive = ZipFile(files.stream(file))
        openers = {name: partial(archive.open, name) for name in archive.namelist()}
    else:
        openers = {file.uri: partial(files.stream, file) for file in files.walk(uri)}
    found: dict[str, Any] = {}
    for name in filter(_is_organisers, openers):
        if found.setdefault(files.basename(name)[len("subtask") : -len(".csv")], openers[name]) is not openers[name]:
            raise UsageError(f"{uri} holds two files called {files.basename(name)}. Give a folder or zip with one.")
    if not found:
        raise UsageError(f"There are no labels at {uri}. Give {_KINDS}.")
    return found


def _is_organisers(name: str) -> bool:
    return bool(_ORGANISERS.fullmatch(files.basename(name)))


def _text(content: IO[bytes]) -> IO[str]:
    return TextIOWrapper(content, "utf-8-sig", newline="")


@contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, RuntimeError, EOFError, OSError, zlib.error, UnicodeDecodeError, csv.Error) as error:
        raise UsageError(f"{location} cannot be read: {first_line(error)}. Give {_KINDS}, in UTF-8.") from error
