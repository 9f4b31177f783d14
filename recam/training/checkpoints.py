"""The checkpoints of an unfinished training run. The last two are kept, in case one is damaged."""

import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

from recam.core import heartbeat
from recam.core.errors import first_line
from recam.storage import files
from recam.storage.files import File

State = TypeVar("State")

_NAME = r"state-\d{6}\.pt|checkpoint_[^/]+/state\.pt"  # 0.1.0 wrote the second, which sorts first


def latest(workspace: str) -> File | None:
    return next(reversed(files.matching(workspace, _NAME)), None)


def save(workspace: str, write: Callable[[IO[bytes]], None]) -> None:
    earlier = files.matching(workspace, _NAME)
    last = re.search(r"-(\d{6})\.pt$", earlier[-1].uri) if earlier else None
    uri = files.join(workspace, f"state-{int(last[1]) + 1 if last else 1:06}.pt")
    with heartbeat.waiting("a checkpoint to be written"), files.drafted(uri) as draft, draft.open("wb") as file:
        write(file)
    for old in earlier[:-1]:
        files.delete(old.uri)


def load(workspace: str, read: Callable[[Path], State], damaged: dict[str, str]) -> State | None:
    """From the newest that is whole. `damaged` gets the later ones, each with what is wrong."""
    for file in reversed(files.matching(workspace, _NAME)):
        with heartbeat.waiting("a checkpoint to be read"), tempfile.TemporaryDirectory() as scratch:
            local = files.downloaded(file, Path(scratch))
            if not (damage := _damage(local)):
                return read(Path(local.uri))
        damaged[file.uri] = damage
    return None


def _damage(file: File) -> str | None:
    """It is a ZIP file, whose checksums torch writes but does not check."""
    try:  # this stream tells a failing disk from damage, for which the file is deleted
        with zipfile.ZipFile(files.stream(file)) as archive:
            return "a checksum is wrong" if archive.testzip() else None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
        return first_line(error)
