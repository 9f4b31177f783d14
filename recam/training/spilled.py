"""This module holds a list that spills to disk, for training rows that do not fit in memory."""

import os
import pickle
import tempfile
from array import array
from collections.abc import Iterable
from typing import Generic, TypeVar

from recam.core.errors import RecamError

Item = TypeVar("Item")

BYTES_IN_MEMORY = 16 << 20  # pickled; the official training files fit


class SpilledList(Generic[Item]):
    """A `SpilledList` keeps its first items in memory, and the others pickled in a temporary file."""

    def __init__(self) -> None:
        self._first: list[Item] = []
        self._bytes = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it goes with this object
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._first) + len(self._offsets) - 1

    def __getitem__(self, index: int) -> Item:
        if index < len(self._first):
            return self._first[index]
        start, stop = self._offsets[index - len(self._first) : index - len(self._first) + 2]
        return pickle.loads(os.pread(self._file.fileno(), stop - start, start))

    def extend(self, items: Iterable[Item]) -> None:
        """Append a copy of each item to this list, in memory up to a size limit and in a temporary file beyond it.

        A copy keeps no larger array alive, as a view would.
        """
        for pickled in map(pickle.dumps, items):
            self._bytes += len(pickled)
            if self._bytes <= BYTES_IN_MEMORY:
                self._first.append(pickle.loads(pickled))
            else:
                self._spill(pickled)

    def _spill(self, pickled: bytes) -> None:
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(pickled))
            self._file.flush()
        except OSError as error:
            raise RecamError(f"{tempfile.gettempdir()}: {error.strerror}. Free some space, or set TMPDIR.") from error
