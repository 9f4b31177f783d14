"""A stored dictionary that is changed by adding a file, so that what a run writes grows with what it has changed.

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
    """It holds only what can be worked out again. If one of its files is damaged, so is all that came before."""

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
        self.next_name = f"{int(files.basename(stored[-1].uri)[:8]) + 1 if stored else 1:08}.json"

    def update(self, values: Mapping[str, Value]) -> tuple[bytes | None, list[str]]:
        """What makes it hold `values`: the content of the file `next_name`, and the files to delete after that."""
        keys = {key for key, value in values.items() if value is not (old := self.values.get(key)) and value != old}
        keys |= self.values.keys() - values.keys()
        if not keys:
            return None, []
        # As in counting in binary, so there are few files, and a value is written again only a few times.
        earlier, merged = list(self._keys), []
        while earlier and len(self._keys[earlier[-1]]) <= len(keys):
            merged.append(earlier.pop())
            keys |= self._keys[merged[-1]]
        changes = {key: values.get(key) for key in sorted(keys) if key in values or key in self._stored}
        return self._adapter.dump_json(changes, exclude_defaults=True), self._unusable + merged

    def _read(self, file: files.File) -> dict[str, Value | None] | None:
        # Not pydantic's own parser, whose memory Python could not use again.
        with suppress(ValueError, RecursionError):
            found = files.read_versioned(file.uri)
            return self._adapter.validate_python(json.loads(found[0])) if found else None
        return None
