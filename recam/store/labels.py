"""Labels that are kept apart from the questions, read a line at a time."""

import csv
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from io import BufferedReader, TextIOWrapper
from itertools import chain
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from recam.errors import UsageError, first_line
from recam.records import UNSPECIFIED
from recam.store import files
from recam.store.files import File, Opened
from recam.store.rows import MAX_ROW_BYTES, TOO_LONG, subtask_from_path

_NUMBER = re.compile(r"(\d{1,18})(\.0*)?")
_ORGANISERS = re.compile(r"subtask(\d+)\.csv", re.IGNORECASE)
_KINDS = "a .csv, .tsv or .jsonl file, or a folder or zip with subtask1.csv and so on"


class Match(Enum):
    """What tells the row that a label is for."""

    NUMBER = "its number within its subtask"
    ID = "its id"
    PLACE = "its source and row"


class Label(NamedTuple):
    match: Match
    scope: str | None  # the source for PLACE, and else the subtask, if that is given
    key: int | str
    option: int
    where: str  # for messages


def each_label(location: str) -> Iterator[Label]:
    uri = files.normalize(location)
    file, suffix = files.stat(uri), uri.strip().rpartition(".")[2].lower()
    if file and suffix in ("csv", "tsv", "txt", "jsonl", "ndjson"):
        subtask = subtask_from_path(files.basename(uri))
        with _explained(location), _text(_opened(file)) as text:
            rows = _objects(text, location) if "json" in suffix else _table(text, location, _is_organisers(uri))
            yield from _labels(rows, None if subtask == UNSPECIFIED else subtask)
        return
    with _explained(location):
        for subtask, content in _organisers_files(uri).items():
            with _text(content()) as text:
                yield from _labels(_table(text, f"subtask{subtask}.csv in {location}", numbered=True), subtask)


def read_labels(location: str, subtask: str) -> dict[int, int]:
    """By row, of one of the organisers' files."""
    labels: dict[int, int] = {}
    for label in each_label(location):
        if (
            label.match is Match.NUMBER
            and label.scope == subtask
            and labels.setdefault(int(label.key), label.option) != label.option
        ):
            raise UsageError(f"{label.where} gives row {label.key} a second label.")
    if not labels:
        raise UsageError(f"{location} holds no subtask{subtask}.csv with labels. Give a folder or zip with one.")
    return labels


Rows = Iterator[tuple[str, dict[str, Any]]]  # where each is, and its fields


def _labels(rows: Rows, subtask: str | None) -> Iterator[Label]:
    for number, (where, written) in enumerate(rows):
        fields = {str(name).strip().lower(): str(value).strip() for name, value in written.items() if value is not None}
        if "label" not in map(str.lower, map(str.strip, written)):
            raise UsageError(f"{where} has no 'label'. Name that column, or write lines of row,option such as 0,3.")
        if not fields.get("label"):
            continue
        option, own = _number(fields["label"], where), _plain(fields.get("subtask", "")) or subtask
        if "source" in fields and "row" in fields:
            yield Label(Match.PLACE, fields["source"], _number(fields["row"], where), option, where)
        elif "id" in fields:
            yield Label(Match.ID, own, fields["id"], option, where)
        else:
            yield Label(Match.NUMBER, own, _number(fields["row"], where) if "row" in fields else number, option, where)


def _table(text: IO[str], name: str, numbered: bool) -> Rows:
    """In a file that is `numbered`, as the organisers' are, a header means nothing."""
    lines = _lines(text, name)
    leading = [next(lines, "")]
    while leading[-1].isspace():
        leading.append(next(lines, ""))
    reader = csv.reader(chain(leading, lines), delimiter=max(",;\t", key=leading[-1].count))
    header: list[str] = []
    for cells in filter(lambda cells: "".join(cells).strip(), reader):
        where = f"Line {reader.line_num} of {name}"
        if not header:
            is_header = not any(_NUMBER.fullmatch(cell.strip()) for cell in cells)
            header = cells if is_header and not numbered else ["row", "label"]
            if is_header:
                continue
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise UsageError(
                f"{where} does not have the cells {','.join(header)}. Without a header a line is like 0,3."
            )
        yield where, dict(zip(header, cells, strict=False))


def _objects(text: IO[str], name: str) -> Rows:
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
    if not (match := _NUMBER.fullmatch(text)):
        raise UsageError(f"{where} has {text!r:.40} where a number from 0 belongs.")
    return int(match[1])


def _plain(text: str) -> str:
    return match[1] if (match := _NUMBER.fullmatch(text)) else text


def _organisers_files(uri: str) -> dict[str, Callable[[], IO[bytes]]]:
    """By subtask."""
    if file := files.stat(uri):
        archive = ZipFile(_opened(file))
        openers = {name: partial(archive.open, name) for name in archive.namelist()}
    else:
        openers = {file.uri: partial(_opened, file) for file in files.walk(uri)}
    found: dict[str, Any] = {}
    for name in filter(_is_organisers, openers):
        if found.setdefault(files.basename(name)[len("subtask") : -len(".csv")], openers[name]) is not openers[name]:
            raise UsageError(f"{uri} holds two files called {files.basename(name)}. Give a folder or zip with one.")
    if not found:
        raise UsageError(f"There are no labels at {uri}. Give {_KINDS}.")
    return found


def _is_organisers(name: str) -> bool:
    return bool(_ORGANISERS.fullmatch(files.basename(name)))


def _opened(file: File) -> IO[bytes]:
    return BufferedReader(Opened(file), 8 << 20)


def _text(content: IO[bytes]) -> IO[str]:
    return TextIOWrapper(content, "utf-8-sig", newline="")


@contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, RuntimeError, EOFError, OSError, zlib.error, UnicodeDecodeError, csv.Error) as error:
        raise UsageError(f"{location} cannot be read: {first_line(error)}. Give {_KINDS}, in UTF-8.") from error
