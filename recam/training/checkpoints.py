"""Write and read the checkpoints of an unfinished training run. The last two are kept, in case one is damaged."""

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
_BRIEF_SECONDS = 2  # a pause this short does not put off the next checkpoint
_MAX_TIME_SHARE = 1 / 20  # of the training's time, for longer pauses


def latest(workspace: str) -> File | None:
    """Return the newest checkpoint file in the workspace, or None if there is none."""
    return next(reversed(files.matching(workspace, _NAME)), None)


class Writer:
    """A `Writer` saves checkpoints in the background.

    Training stops only while a checkpoint goes to a temporary file. Another thread copies that file to the storage.
    """

    def __init__(self, workspace: str) -> None:
        self._workspace, self._thread = workspace, ThreadPoolExecutor(1)
        self._storing: Future[None] | None = None
        self._next_time = -math.inf

    @property
    def is_ready(self) -> bool:
        """Return whether a checkpoint may be saved now.

        It may not while the last one is still being stored, or if saving so soon would take too much of the training's
        time.
        """
        return time.monotonic() >= self._next_time and (not self._storing or self._storing.done())

    def save(self, write: Callable[[IO[bytes]], None]) -> None:
        """Let `write` fill a temporary file, and start to store that file as the next checkpoint."""
        with heartbeat.waiting("a checkpoint to be written"), ExitStack() as cleanup:
            self._wait_until_stored()
            started = time.monotonic()
            with files.disk_errors_explained(tempfile.gettempdir()):
                draft = cleanup.enter_context(tempfile.NamedTemporaryFile())
                write(draft)
                draft.flush()
            self._storing = self._thread.submit(self._store, draft.name, cleanup.pop_all())
            wait([self._storing], _BRIEF_SECONDS)  # so that a small one is safe at once
        if (seconds := time.monotonic() - started) > _BRIEF_SECONDS:
            self._next_time = started + seconds / _MAX_TIME_SHARE

    def close(self) -> None:
        """Wait until the last checkpoint is stored, and raise any error from storing it."""
        with heartbeat.waiting("a checkpoint to be written"), self._thread:
            self._wait_until_stored()

    def _wait_until_stored(self) -> None:
        if self._storing:
            self._storing.result()

    def _store(self, draft: str, cleanup: ExitStack) -> None:
        """Copy the temporary file to the next checkpoint's name, and delete all but the last two checkpoints."""
        with cleanup:
            earlier = files.matching(self._workspace, _NAME)
            last = re.search(r"-(\d{6})\.pt$", earlier[-1].uri) if earlier else None
            number = int(last[1]) + 1 if last else 1
            files.copy(draft, files.join(self._workspace, f"state-{number:06}.pt"))
            files.delete_all([old.uri for old in earlier[:-1]])


def load(workspace: str, read: Callable[[Path], State], damaged: dict[str, str]) -> State | None:
    """Return what `read` makes of the newest undamaged checkpoint, or None if there is none.

    Each newer checkpoint is added to `damaged`, with what is wrong with it.
    """
    for file in reversed(files.matching(workspace, _NAME)):
        with heartbeat.waiting("a checkpoint to be read"), tempfile.TemporaryDirectory() as scratch:
            local = files.downloaded(file, Path(scratch))
            damage = _damage(local)
            if not damage:
                return read(Path(local.uri))
        damaged[file.uri] = damage
    return None


def _damage(file: File) -> str | None:
    """Return what is wrong with a checkpoint file, or None if it is whole.

    A checkpoint is a ZIP file, whose checksums torch writes but does not check.
    """
    # `files.stream` raises an error of its own for a failing disk, so a sound file is never deleted as damaged.
    try:
        with zipfile.ZipFile(files.stream(file)) as archive:
            return "a checksum is wrong" if archive.testzip() else None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
        return first_line(error)
