"""Labels in the organisers' format: subtask1.csv and subtask2.csv, in a folder or a zip, with lines of `row,option`."""

import csv
import re
import zlib
from io import BytesIO
from zipfile import BadZipFile, ZipFile

from recam.errors import UsageError, first_line
from recam.store import files

_MOST_BYTES = 64 << 20
_NUMBER = re.compile(r"\s*(\d{1,18})(\.0*)?\s*")


def read_labels(location: str, subtask: str) -> dict[int, int]:
    """By row."""
    name = f"subtask{subtask}.csv"
    where = f"{name} in {location}"
    try:
        text = _content(files.normalize(location), name).decode("utf-8-sig")
        # The cells are numbers, so none of them holds a separator.
        lines = re.sub("[;\t]", ",", text).splitlines()
        rows = [(number, cells) for number, cells in enumerate(csv.reader(lines), 1) if "".join(cells).strip()]
    except (BadZipFile, RuntimeError, zlib.error, UnicodeDecodeError, csv.Error) as error:
        raise UsageError(
            f"{where} cannot be read: {first_line(error)}. Give a folder or zip of UTF-8 files."
        ) from error
    labels: dict[int, int] = {}
    for number, cells in rows:
        found = [_NUMBER.fullmatch(cell) for cell in ",".join(cells).rstrip(", ").split(",")]
        if number == rows[0][0] and not any(found):
            continue  # a header
        if len(found) != 2 or not all(found):
            raise UsageError(f"Line {number} of {where} is not a row's number and an option's, such as 0,3.")
        row, label = (int(match[1]) for match in found if match)
        if labels.setdefault(row, label) != label:
            raise UsageError(f"Line {number} of {where} gives row {row} a second label.")
    return labels


def _content(location: str, name: str) -> bytes:
    def only(paths: list[str]) -> str:
        named = [path for path in paths if files.basename(path).casefold() == name]
        if len(named) != 1:
            raise UsageError(f"{location} holds {len(named)} files called {name}. Give a folder or zip with one.")
        return named[0]

    if not files.stat(location):
        return files.read(only([file.uri for file in files.walk(location)]))
    with ZipFile(BytesIO(files.read(location))) as archive:
        member = archive.getinfo(only(archive.namelist()))
        if member.file_size > _MOST_BYTES:
            raise UsageError(f"{name} in {location} is larger than {_MOST_BYTES >> 20} MiB, and so holds no labels.")
        return archive.read(member)
