"""Store a dictionary as a series of files of changes, so that a run writes only about as much as it has changed.

A later file overrules the earlier ones, and null removes a key. Now and then the latest files are merged.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from recam.storage import files

Value = TypeVar("Value")

FILE = r"\d{8}\.json"


class Journal(Generic[Value]):
    """A `Journal` is a dictionary that is read from a folder of files of changes.

    It must hold only what can be worked out again, since a damaged file discards all files before it too.
    """

    def __init__(self, folder: str, kind: type[Value]) -> None:
        self._adapter: TypeAdapter[dict[str, Value | None]] = TypeAdapter(dict[str, kind | None])  # type: ignore[valid-type]
        stored = files.matching(folder, FILE)
        self.values: dict[str, Value] = {}
        self._keys: dict[str, set[str]] = {}  # by file
        self._unusable: list[str] = []
        self._stored: set[str] = set()  # keys with a value in any file, which may outlast its merge if a run dies
        for file, changes in zip(stored, files.in_parallel(self._read, stored), strict=True):
            if changes is None:
                self._unusable += [*self._keys, files.basename(file.uri)]
                self.values, self._keys = {}, {}
                continue
            self._keys[files.basename(file.uri)] = set(changes)
            self._stored |= {key for key, value in changes.items() if value is not None}
            merged = self.values | changes
            self.values = {key: value for key, value in merged.items() if value is not None}
        last_number = int(files.basename(stored[-1].uri)[:8]) if stored else 0
        self.next_name = f"{last_number + 1:08}.json"

    def update(self, values: Mapping[str, Value]) -> tuple[bytes | None, list[str]]:
        """Work out the file of changes that would make a stored dictionary equal `values`, without writing it.

        Return the content for the file `next_name`, or None if nothing has changed, and the files to delete after that.
        """
        keys = {key for key, value in values.items() if value is not (old := self.values.get(key)) and value != old}
        keys |= self.values.keys() - values.keys()
        if not keys:
            return None, []
        # Files merge like carries in binary counting, so there are few, and a value is rewritten only a few times.
        earlier, merged = list(self._keys), []
        while earlier and len(self._keys[earlier[-1]]) <= len(keys):
            merged.append(earlier.pop())
            keys |= self._keys[merged[-1]]
        changes = {key: values.get(key) for key in sorted(keys) if key in values or key in self._stored}
        return self._adapter.dump_json(changes, exclude_defaults=True), self._unusable + merged

    def _read(self, file: files.File) -> dict[str, Value | None] | None:
        """Return the keys and values that one file of changes sets or removes, or None if it is damaged or gone."""
        # `json` parses it, since Python could not reuse the memory that pydantic's own parser takes.
        with suppress(ValueError, RecursionError):
            found = files.read_versioned(file.uri)
            return self._adapter.validate_python(json.loads(found[0])) if found else None
        return None
