"""The log of a folder of results alone says what is published.

A commit replaces data/log.json, and only if that is still what its writer last saw. A writer begins with a commit, so
an earlier writer can make no other. The entries of the shards are in pages, which never change and which commits share.
"""

import re
import uuid
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any, Self

from pydantic import model_validator

from recam.core.formats import RESULTS_FORMAT_VERSION, Stored
from recam.outputs.state import Entries, Entry, Head, State, holds_in_use
from recam.storage import files
from recam.storage.documents import parse_document
from recam.storage.lease import LeaseLost
from recam.storage.swap import LeaseCheck

DATA = "data"
LOG = f"{DATA}/log.json"
REACH = 7  # how many publications can be undone
NAME = r"(\d{8})-[0-9a-f]{24}"  # of a part or a page. It begins with the commit with which its writer began.
DATA_FILE = rf"{NAME}\.(parquet|jsonl|json)"
_PAGE_GROWTH = 8  # a page is merged into the next unless it is so many times as large, which keeps pages few


class _Page(Stored):
    newest_format = RESULTS_FORMAT_VERSION
    shards: dict[str, Entry | None]  # None removes the entry of an earlier page

    @model_validator(mode="after")
    def _entries_have_rows(self) -> Self:
        if any(entry and not entry.versions for entry in self.shards.values()):
            raise ValueError("an entry has no version")
        return self


def new_name(writer: int) -> str:
    return f"{writer:08}-{uuid.uuid4().hex[:24]}"


class Log:
    """A `Log` reads and commits the state of a folder of results, and caches the pages that it has read."""

    def __init__(self, folder: str, head: Head, version: str | None = None) -> None:
        self.folder, self.head = folder, head
        self._version = version  # of log.json as last seen, or None if the folder has no log yet
        self.data = files.join(folder, DATA)
        self.writer = head.number  # the commit with which this writer began
        self.guard: LeaseCheck = lambda: None
        self.scratch: object = None  # a temporary folder that has to live as long as the log does
        self._pages: dict[str, dict[str, Entry | None]] = {}

    @classmethod
    def read(cls, folder: str) -> "Log | None":
        found = files.read_versioned(uri := files.join(folder, LOG))
        return cls(folder, parse_document(uri, found[0], Head)[1], found[1]) if found else None

    @property
    def state(self) -> State:
        return self.head.state

    def entries(self, pages: Iterable[str] | None = None) -> Entries:
        """Return the commit log's record of each shard by its id, for the present state or for the given `pages`.

        A page is a file of such records, and a later page overrules the earlier ones.
        """
        names = list(self.state.pages if pages is None else pages)
        unread = [name for name in names if name not in self._pages]
        self._pages.update(zip(unread, files.in_parallel(self._read_page, unread), strict=True))
        merged = {shard_id: entry for name in names for shard_id, entry in self._pages[name].items()}
        return {shard_id: entry for shard_id, entry in merged.items() if entry}

    def begin(self, guard: LeaseCheck) -> None:
        """Become the folder's writer, by a commit that makes any further commit of an earlier writer fail."""
        self.guard = guard
        self.commit()
        self.writer = self.head.number

    def commit(self, **changes: Any) -> None:
        """Commit `changes` to a results folder's log, by replacing log.json in one conditional write.

        Raise `LeaseLost` if another writer came first.
        """
        head = self.head.model_copy(update={**changes, "number": self.head.number + 1})
        self.guard()
        content = _encode(head, f'"write":"{uuid.uuid4().hex}",')
        if not (version := files.replace_if(files.join(self.folder, LOG), content, self._version)):
            raise LeaseLost(f"Another run has taken over {self.folder}, so this one has stopped.")
        self.head, self._version = head, version

    def commit_state(self, state: State, entries: Entries, **changes: Any) -> None:
        """Write the shards' records `entries` to the log, and commit `state` with them as the folder's new state.

        A shard whose published files change is stamped with this commit's number, so that the readers' copies get new
        names.
        """
        before = self.entries()

        def named(shard_id: str, entry: Entry) -> Entry:
            old = before.get(shard_id)
            number = self.head.number + 1
            if old and old.published_parts == entry.published_parts:
                number = old.published_in
            return entry if entry.published_in == number else replace(entry, published_in=number)

        entries = {shard_id: named(shard_id, entry) for shard_id, entry in entries.items()}
        state = replace(state, pages=self.store(entries, state.pages), holds=holds_in_use(state.holds, entries))
        self.commit(state=state, **changes)

    def store(self, entries: Entries, base: tuple[str, ...] = ()) -> tuple[str, ...]:
        """Write a page of the commit log with the shard records that differ from those in the pages `base`.

        Return the names of all the pages that together hold `entries`. Small earlier pages are merged into the new one.
        """
        before, shared = self.entries(base), list(base)
        changed = {shard_id for shard_id, entry in entries.items() if entry is not before.get(shard_id)}
        changed |= before.keys() - entries.keys()
        if not changed:
            return base
        while shared and len(self._pages[shared[-1]]) <= _PAGE_GROWTH * len(changed):
            changed |= self._pages[shared.pop()].keys()
        page = {shard_id: entries.get(shard_id) for shard_id in sorted(changed) if shared or shard_id in entries}
        if not page:
            return ()
        name = new_name(self.writer)
        files.write(files.join(self.data, f"{name}.json"), _encode(_Page.model_construct(shards=page)))
        self._pages[name] = page
        return (*shared, name)

    def delete_dead_files(self, listing: Iterable[files.File]) -> list[files.File]:
        """Delete and return the files in data/ that neither the present results nor a rollback needs.

        A later writer's files are left alone.
        """
        dead: dict[str, list[files.File]] = {}
        for file in listing:
            found = re.fullmatch(DATA_FILE, name := files.relative(file.uri, self.data))
            if found and int(found[1]) <= self.writer:
                dead.setdefault(name.partition(".")[0], []).append(file)
        page_lists = [state.pages for state in self.head.states]
        page_lists += [refusal.pages for state in self.head.states for refusal in state.refusals.values()]
        for name in chain.from_iterable(page_lists):
            dead.pop(name, None)
        for pages in page_lists:
            if not dead:  # so that a night with nothing to delete reads no old page
                break
            versions = (version for entry in self.entries(pages).values() for version in entry.versions)
            for part in (part for version in versions for part in version.parts):
                dead.pop(part.name, None)
        deleted = [file for group in dead.values() for file in group]
        files.delete_all([file.uri for file in deleted])
        return deleted

    def _read_page(self, name: str) -> dict[str, Entry | None]:
        uri = files.join(self.data, f"{name}.json")
        return parse_document(uri, files.read(uri), _Page)[1].shards


def _encode(document: Stored, first_keys: str = "") -> bytes:
    fields = document.model_dump_json(exclude_defaults=True).removeprefix("{")
    return f'{{"format_version":{RESULTS_FORMAT_VERSION},{first_keys}{fields}'.encode()
