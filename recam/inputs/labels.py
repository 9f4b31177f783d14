"""This module reads labels that are kept apart from the questions, a line at a time."""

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

_ORGANISERS_FILE = re.compile(r"subtask(\d+)\.csv", re.IGNORECASE)
_SEPARATOR = re.compile("[,;\t]")
_HEADER_LINES = 20
_KINDS = "a .csv, .tsv or .jsonl file, or a folder or zip with subtask1.csv and so on"


class Match(Enum):
    """A `Match` says how a label names the row that it is for. Messages show the values."""

    NUMBER = "its number within its subtask"
    LINE = "the order of the lines"
    ID = "its id"
    PLACE = "its source and row"


class Label(NamedTuple):
    """A `Label` is the right option of one gap, as a file of labels gives it, with what names the gap's row."""

    match: Match
    scope: str | None  # the source for PLACE, and else the subtask, if that is given
    key: int | str
    option: int | str | None  # a text is read when the row's options are known
    where: str  # for messages
    gap_number: int = 0
    is_of_whole_row: bool = True  # False if the line names one gap by its gap_number


def each_label(location: str, form: RowFormat) -> Iterator[Label]:
    """Yield the labels in a CSV or JSON Lines file, or in a folder or zip of the organisers' subtaskN.csv files."""
    uri = files.normalize(location)
    file, suffix = files.stat(uri), uri.strip().rpartition(".")[2].lower()
    if file and suffix in ("csv", "tsv", "txt", "jsonl", "ndjson"):
        subtask = subtask_from_path(files.basename(uri))
        with _read_errors_explained(location), _as_utf8(files.stream(file)) as text:
            if suffix in ("jsonl", "ndjson"):
                rows = _json_rows(text, location)
            else:
                rows = _delimited_rows(text, location, _is_organisers(uri), form)
            yield from _labels_in(rows, None if subtask == UNSPECIFIED else subtask, form)
        return
    if file and suffix != "zip":
        raise UsageError(f"{location} is of another type. Give {_KINDS}.")
    with _read_errors_explained(location):
        for subtask, open_file in _organisers_files(uri).items():
            with _as_utf8(open_file()) as text:
                yield from _labels_in(
                    _delimited_rows(text, f"subtask{subtask}.csv in {location}", True, form), subtask, form
                )


def read_labels(location: str, subtask: str) -> dict[int, int]:
    """Return one subtask's labels by row number. It is for the organisers' test files, whose ids are row numbers."""
    labels: dict[int, int] = {}
    for label in each_label(location, RowFormat()):
        if label.scope != subtask or label.option is None:
            continue
        option = _require_number(str(label.option), label.where)
        row = _require_number(str(label.key), label.where)
        if labels.setdefault(row, option) != option:
            raise UsageError(f"{label.where} gives row {label.key} a second label.")
    if not labels:
        raise UsageError(f"{location} holds no subtask{subtask}.csv with labels. Give a folder or zip with one.")
    return labels


_LabelRows = Iterator[tuple[str, dict[str, Any]]]  # each line's place for messages, and its cells by their names


def _labels_in(rows: _LabelRows, file_subtask: str | None, form: RowFormat) -> Iterator[Label]:
    """Yield a label for each gap from the parsed lines of a file of labels, with what identifies its row.

    `file_subtask` is for the lines that name no subtask.
    """
    lines_by_subtask: Counter[str | None] = Counter()
    for where, written in rows:
        cells = {_field_of(name, form): value for name, value in written.items()}
        if len(cells) < len(written):
            raise UsageError(f"{where} names a field twice. Keep one.")
        fields = {field: _cell_text(value) for field, value in cells.items()}
        subtask = subtask_name(fields.get("subtask", "")) or file_subtask
        if fields.get("source") and "row" in fields:
            label = Label(Match.PLACE, fields["source"], _require_number(fields["row"], where), None, where)
        elif fields.get("id"):
            label = Label(Match.ID, subtask, fields["id"], None, where)
        elif "row" in fields:
            label = Label(Match.NUMBER, subtask, _require_number(fields["row"], where), None, where)
        elif "question" in fields or fields.keys() <= {"label", "subtask"}:
            label = Label(Match.LINE, subtask, lines_by_subtask[subtask], None, where)
            lines_by_subtask[subtask] += 1
        else:
            raise UsageError(f"{where} does not say which row it is for. Call that field 'row' or 'id'.")
        if fields.get("gap_number"):
            label = label._replace(gap_number=_require_number(fields["gap_number"], where), is_of_whole_row=False)
        options = as_labels(cells.get("label")) or [None]
        for gap_number, option in enumerate(options, label.gap_number):
            yield label._replace(option=_parse_option(option, form), gap_number=gap_number)


def _cell_text(value: Any) -> str:
    is_missing = value is None or value != value  # Python writes a missing number as NaN
    return "" if is_missing else str(value).strip()


def _parse_option(written: Any, form: RowFormat) -> int | str | None:
    """Return a label as a number if it spells one and labels are not texts, else as text, or None if it is blank."""
    text = _cell_text(written)
    if form.label_format != "text" and (number := _from_zero(text)) is not None:
        return number
    return text or None


def _delimited_rows(text: IO[str], name: str, is_organisers: bool, form: RowFormat) -> _LabelRows:
    """Yield each line of a CSV or TSV file of labels as a pair: "Line N of FILE", and its cells by column name."""
    lines = _lines(text, name)
    leading = list(islice(lines, _HEADER_LINES))
    header, separator, skipped = _find_header(leading, name, is_organisers, form)
    lines = chain(leading[skipped:], lines)
    is_bare = {_field_of(cell, form) for cell in header} == {"row", "label"}
    if is_bare and form.label_format != "text":  # no cell holds a separator, except in a list
        lines = (line if "[" in line else _SEPARATOR.sub(separator, line) for line in lines)
    reader = csv.reader(lines, delimiter=separator)
    for cells in reader:
        where = f"Line {skipped + reader.line_num} of {name}"
        is_lone_cell = len(cells) == len(header) == 1  # if empty, it is a row without a label, and no blank line
        if not "".join(cells).strip() and not is_lone_cell:
            continue
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise UsageError(f"{where} does not have the cells {','.join(header)}.")
        yield where, dict(zip(header, cells, strict=False))


def _find_header(leading: list[str], name: str, is_organisers: bool, form: RowFormat) -> tuple[list[str], str, int]:
    """Find the header in the first lines of a CSV or TSV file of labels.

    Return the column names, the separator, and the number of lines before the first row. A title above the header is
    passed over. A file without a header has the columns row and label.
    """
    headless = ["row", *(form.column.get("label") or ["label"])]
    for number, line in enumerate(leading):
        separator = max(",;\t", key=line.count)
        written = next(csv.reader([line.rstrip(",;\t\r\n")], delimiter=separator), [])
        cells = [_field_of(cell, form) for cell in written]
        if any(_from_zero(cell) is not None for cell in cells):
            return headless, ",", number
        if "label" in cells and (not is_organisers or {"row", "id"} & set(cells)):
            if len(set(cells)) < len(cells):
                raise UsageError(f"Line {number + 1} of {name} names a field twice. Keep one.")
            return written, separator, number + 1
        if len(cells) > 1 and not is_organisers:
            raise UsageError(f"Line {number + 1} of {name} has no {headless[1]!r}. Pass --column label=NAME.")
    return headless, ",", len(leading)


def _field_of(written: str, form: RowFormat) -> str:
    """Return the name of the field that a column of a file of labels stands for."""
    for field, names in form.column.items():
        if plain_name(written) in map(plain_name, names) and field != "options":
            return field
    name = written.strip().lower()
    if name == "option":
        name = "label"
    if name in form.column:  # --column gives this field to another column
        return f"other {name}"
    return name


def _json_rows(text: IO[str], name: str) -> _LabelRows:
    """Yield each line of a JSON Lines file of labels as a pair: "Line N of FILE", and its parsed object."""
    for number, line in enumerate(_lines(text, name), 1):
        if line.strip():
            try:
                yield f"Line {number} of {name}", {**json.loads(line)}
            except (ValueError, TypeError, RecursionError):
                raise UsageError(f"Line {number} of {name} is no JSON object. Write one object a line.") from None


def _lines(text: IO[str], name: str) -> Iterator[str]:
    """Yield a file's lines, and raise UsageError at one that is longer than a row may be."""
    for line in iter(partial(text.readline, MAX_ROW_BYTES + 1), ""):
        if len(line) > MAX_ROW_BYTES:
            raise UsageError(f"In {name}, {TOO_LONG}.")
        yield line


def _require_number(text: str, where: str) -> int:
    if (number := _from_zero(text)) is None:
        raise UsageError(f"{where} has {text!r:.40} where a number from 0 belongs.")
    return number


def _from_zero(text: str) -> int | None:
    """Return the whole number that a text spells, or None if it spells none or a negative one."""
    return None if text.startswith("-") else whole_number(text)


def _organisers_files(uri: str) -> dict[str, Callable[[], IO[bytes]]]:
    """Find the subtaskN.csv files in a folder or zip, and return a function that opens each, by its subtask."""
    openers: dict[str, Callable[[], IO[bytes]]]
    if file := files.stat(uri):
        archive = ZipFile(files.stream(file))
        openers = {name: partial(archive.open, name) for name in archive.namelist()}
    else:
        openers = {file.uri: partial(files.stream, file) for file in files.walk(uri)}
    found: dict[str, Callable[[], IO[bytes]]] = {}
    for name in filter(_is_organisers, openers):
        subtask = files.basename(name)[len("subtask") : -len(".csv")]
        if subtask in found:
            raise UsageError(f"{uri} holds two files called {files.basename(name)}. Give a folder or zip with one.")
        found[subtask] = openers[name]
    if not found:
        raise UsageError(f"There are no labels at {uri}. Give {_KINDS}.")
    return found


def _is_organisers(name: str) -> bool:
    return bool(_ORGANISERS_FILE.fullmatch(files.basename(name)))


def _as_utf8(content: IO[bytes]) -> IO[str]:
    return TextIOWrapper(content, "utf-8-sig", newline="")


@contextmanager
def _read_errors_explained(location: str) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, RuntimeError, EOFError, OSError, zlib.error, UnicodeDecodeError, csv.Error) as error:
        raise UsageError(f"{location} cannot be read: {first_line(error)}. Give {_KINDS}, in UTF-8.") from error
