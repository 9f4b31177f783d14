"""The checkpoints of an unfinished training run. The last two are kept, in case one is damaged."""

import math
import re
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TypeVar

from recam.core import heartbeat
from recam.core.errors import first_line
from recam.storage import files
from recam.storage.files import File

State = TypeVar("State")

_NAME = r"state-\d{6}\.pt|checkpoint_[^/]+/state\.pt"  # 0.1.0 wrote the second, which sorts first
_BRIEF_SECONDS = 2
_MOST_TIME_SHARE = 1 / 20


def latest(workspace: str) -> File | None:
    return next(reversed(files.matching(workspace, _NAME)), None)


class Writer:
    """Training stops only while a checkpoint goes to a temporary file. Another thread takes that to the storage."""

    def __init__(self, workspace: str) -> None:
        self._workspace, self._thread = workspace, ThreadPoolExecutor(1)
        self._storing: Future[None] | None = None
        self._next_time = -math.inf

    @property
    def is_ready(self) -> bool:
        """False while the last checkpoint is on its way, or another would take too much of the training's time."""
        return time.monotonic() >= self._next_time and (not self._storing or self._storing.done())

    def save(self, write: Callable[[IO[bytes]], None]) -> None:
        with heartbeat.waiting("a checkpoint to be written"), ExitStack() as cleanup:
            self._finish()
            started = time.monotonic()
            with files.explained(tempfile.gettempdir()):
                draft = cleanup.enter_context(tempfile.NamedTemporaryFile())
                write(draft)
                draft.flush()
            self._storing = self._thread.submit(self._store, draft.name, cleanup.pop_all())
            wait([self._storing], _BRIEF_SECONDS)  # so that a small one is safe at once
        if (seconds := time.monotonic() - started) > _BRIEF_SECONDS:
            self._next_time = started + seconds / _MOST_TIME_SHARE

    def close(self) -> None:
        """Wait for the last checkpoint, and raise any error that it met."""
        with heartbeat.waiting("a checkpoint to be written"), self._thread:
            self._finish()

    def _finish(self) -> None:
        if self._storing:
            self._storing.result()

    def _store(self, draft: str, cleanup: ExitStack) -> None:
        with cleanup:
            earlier = files.matching(self._workspace, _NAME)
            last = re.search(r"-(\d{6})\.pt$", earlier[-1].uri) if earlier else None
            files.copy(draft, files.join(self._workspace, f"state-{int(last[1]) + 1 if last else 1:06}.pt"))
            files.delete_all([old.uri for old in earlier[:-1]])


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
