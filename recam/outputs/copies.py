"""Plain readers of a folder of results see copies of the published files, and documents that describe them.

A copy is named after the commit that published it. So no name returns, and a stale driver's delete hits nothing live.
"""

import hashlib
import re
from contextlib import suppress
from typing import NamedTuple

from recam.core.digests import digest
from recam.core.errors import RecamError
from recam.core.formats import RESULTS_FORMAT_VERSION
from recam.outputs.log import DATA, NAME, Log
from recam.outputs.state import PUBLISHED
from recam.storage import files
from recam.storage.documents import document_bytes
from recam.storage.files import File

PREDICTIONS, REJECTED = "predictions", "rejected"
RUN, METRICS, REPORT, MANIFEST = "run.json", "metrics.json", "report.html", f"{DATA}/published.json"
REPORT_MEMO = f"{DATA}/report.json"  # what the last report has read, which the next need not read again
COPY = rf"({PREDICTIONS}|{REJECTED})/(\d{{8}})-{NAME}\.(parquet|jsonl)"
_STAMP = ".stamps/checked"  # a digest of the sizes and times of files that are known to be intact


class _DataFile(NamedTuple):
    """A `_DataFile` is a file in data/ that the present state needs, with the name of its copy."""

    shard_id: str
    original: str
    copy: str | None  # None if it is not published
    md5: str


class Copies:
    """A `Copies` keeps predictions/, rejected/ and the documents in step with the log, for the log's writer."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._present = self._list()
        self._documents: dict[str, bytes | None] = {}  # as they are stored, once they have been read
        self.damaged: dict[str, str] = {}  # for each shard that has lost a file for good, that file

    @property
    def strays(self) -> list[str]:
        """Return the URIs of the files in predictions/ that recam did not write, but that look like results."""
        visible = (name for name in self._present if re.fullmatch(rf"{PREDICTIONS}(/[^._/][^/]*)+", name))
        return [self._uri(name) for name in visible if not re.fullmatch(COPY, name)]

    def repair(self) -> None:
        """Restore each damaged file of results from its duplicate, and finish a publication that was interrupted.

        The original in data/ and its copy for readers mend each other. A shard that has lost both is noted in
        `damaged`. A writer calls this first.
        """
        data_files = self._data_files()
        if self._read(_STAMP) != self._stamp(data_files):
            for file, is_mended in zip(data_files, files.in_parallel(self._mend, data_files), strict=True):
                if not is_mended:
                    self.damaged[file.shard_id] = self._uri(file.original)
        self._match_log(data_files)

    def update(self) -> list[File]:
        """Bring the readers' copies of the results in line with the commit log, and delete the unneeded files.

        Return the deleted data files, which neither the present results nor a rollback needs. A writer calls this last.
        """
        data_files = self._data_files()
        originals = {self._uri(file.original) for file in data_files}
        self.damaged = {shard_id: uri for shard_id, uri in self.damaged.items() if uri in originals}
        has_changed = self._match_log(data_files)
        if not has_changed and any(file.original not in self._present for file in data_files):
            self._present = self._list()
        if not self.damaged:
            self._write(_STAMP, self._stamp(data_files))
        deleted = self._log.delete_dead_files(self._present.values())
        has_drafts = any(re.fullmatch(files.DRAFT, files.basename(name)) for name in self._present)
        if has_changed or deleted or has_drafts:
            for place in (DATA, PREDICTIONS, REJECTED):
                files.tidy(self._uri(place))
        return deleted

    def _match_log(self, data_files: list[_DataFile]) -> bool:
        """Make the readers' copies of the result files, and the JSON documents, agree with the commit log.

        Return whether any copy was added or deleted. There is no metrics.json while the copies change.
        """
        head, wanted = self._log.head, {file.copy: file for file in data_files if file.copy}
        missing = [
            file for name, file in wanted.items() if name not in self._present and file.shard_id not in self.damaged
        ]
        copies = filter(None, (re.fullmatch(COPY, name) for name in self._present))
        extra = [found[0] for found in copies if found[0] not in wanted and int(found[2]) <= head.number]
        if missing or extra:
            self._log.guard()
            files.delete(self._uri(METRICS))
            with suppress(RecamError):  # it shows what was published, but must not stand in the way
                files.delete(self._uri(REPORT))
            self._documents[METRICS] = None
            files.delete_all(list(map(self._uri, extra)))
            files.in_parallel(lambda file: files.duplicate(self._uri(file.original), self._uri(file.copy)), missing)
            self._present = self._list()
        self._write(RUN, document_bytes(head.state.description))
        if head.metrics is not None:
            names = [files.basename(file.original) for file in wanted.values() if file.original.endswith(".parquet")]
            manifest = {"format_version": RESULTS_FORMAT_VERSION, "run": head.state.run, "files": names}
            self._write(MANIFEST, document_bytes(manifest))
            self._write(METRICS, document_bytes(head.metrics))
        return bool(missing or extra)

    def _data_files(self) -> list[_DataFile]:
        data_files = []
        for shard_id, entry in sorted(self._log.entries().items(), key=lambda item: item[1].uri):
            for role, version in entry.by_role.items():
                for part in version.parts:
                    part_files = [(PREDICTIONS, f"{part.name}.parquet", part.md5)]
                    if part.rejected_md5:
                        part_files.append((REJECTED, f"{part.name}.jsonl", part.rejected_md5))
                    for place, name, md5 in part_files:
                        copy = f"{place}/{entry.published_in:08}-{name}" if role == PUBLISHED else None
                        data_files.append(_DataFile(shard_id, f"{DATA}/{name}", copy, md5))
        return data_files

    def _mend(self, file: _DataFile) -> bool:
        """Repair one file of results from its duplicate, and return whether an intact one of the two exists.

        A damaged original is restored from its published copy. A damaged copy is marked as missing, so that it is made
        again.
        """
        has_original = is_intact(self._present.get(file.original), file.md5)
        if not file.copy:
            return has_original
        has_copy = is_intact(self._present.get(file.copy), file.md5)
        if has_copy and not has_original:
            files.duplicate(self._uri(file.copy), self._uri(file.original))
        if has_original and not has_copy:
            self._present.pop(file.copy, None)
        return has_original or has_copy

    def _stamp(self, data_files: list[_DataFile]) -> bytes:
        """Return a digest of the names and storage versions of all result files and their published copies.

        While it stays the same, the files need not be checked for damage again.
        """
        found = (self._present.get(name) for file in data_files for name in (file.original, file.copy) if name)
        return digest([file and (files.basename(file.uri), file.version) for file in found]).encode()

    def _list(self) -> dict[str, File]:
        found = (file for place in (DATA, PREDICTIONS, REJECTED) for file in files.walk(self._uri(place)))
        return {files.relative(file.uri, self._log.folder): file for file in found}

    def _read(self, name: str) -> bytes | None:
        if name not in self._documents:
            found = files.read_versioned(self._uri(name))
            self._documents[name] = found[0] if found else None
        return self._documents[name]

    def _write(self, name: str, content: bytes) -> None:
        if self._read(name) != content:
            self._log.guard()
            files.write(self._uri(name), content)
            self._documents[name] = content

    def _uri(self, name: str) -> str:
        return files.join(self._log.folder, name)


def md5_of(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def is_intact(file: File | None, md5: str) -> bool:
    """Return whether a file exists and has this MD5. In most buckets its ETag tells, and it need not be read."""
    return bool(file and (file.version == md5 or md5_of(files.read(file.uri)) == md5))
