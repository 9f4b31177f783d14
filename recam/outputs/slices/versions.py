"""This module identifies the version of a shard's content, which is part of the names of its slices."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from recam.core.digests import digest
from recam.core.errors import ShardError
from recam.core.formats import RowFormat
from recam.storage import files
from recam.storage.files import File
from recam.storage.journal import Journal

_STAMPS = ".stamps"


@dataclass(frozen=True)
class _Stamp:
    stamp: str
    content: str
    version: str  # `content`, unless the file's slices were named after its size and time


class ShardVersions:
    """A `ShardVersions` gives each shard a digest that changes when the shard's content does.

    In S3 that comes from the ETag. On a disk it comes from the bytes, since a file can be rewritten with its size and
    time, or touched without a change. .stamps/ spares a rerun from reading a file whose inode has not changed.

    Read with other flags, the same bytes are another version. So a shard is read again; its rows keep their answers.
    """

    def __init__(self, folder: str, shards: Collection[File], stored: Iterable[tuple[str, str]]) -> None:
        """Work out a content digest for each local input shard, hashing only the files changed since the last run.

        `stored` has (shard id, version) for each stored result.
        """
        self._folder = files.join(folder, _STAMPS)
        self._stored = set(stored)
        local = {digest(shard.uri): shard for shard in shards if not files.is_s3(shard.uri)}
        self._journal = Journal(self._folder, _Stamp)  # by shard id
        self._known = self._journal.values
        changed = [
            shard_id
            for shard_id, shard in local.items()
            if shard_id not in self._known or self._known[shard_id].stamp != shard.stamp
        ]
        examined = files.in_parallel(self._examine, map(local.get, changed))
        stamps = self._known | dict(zip(changed, examined, strict=True))
        needed = local.keys() | {shard_id for shard_id, _ in self._stored}
        self._stamps = {shard_id: stamp for shard_id, stamp in stamps.items() if shard_id in needed}

    def of(self, shard: File, format_hash: str = "") -> str:
        """Return a digest that identifies an input shard's content, together with the flags that it is read with.

        `format_hash` is the `format_digest` of those flags.
        """
        plain = digest(shard.version) if files.is_s3(shard.uri) else self._stamps[digest(shard.uri)].version
        return digest([plain, format_hash]) if format_hash else plain

    def save(self) -> None:
        """Save the content digests of the local input shards in .stamps/, so the next run need not hash them again."""
        content, merged = self._journal.update(self._stamps)
        if content is not None:
            files.write(files.join(self._folder, self._journal.next_name), content)
        for name in merged:
            files.delete(files.join(self._folder, name))

    def _examine(self, shard: File) -> _Stamp:
        """Hash a local input file, and return a record of its size and times, its content digest and its version.

        Unchanged content keeps the version that it had.
        """
        shard_id, by_time = digest(shard.uri), digest(shard.version)
        try:
            content = digest(files.sha256(shard))
        except ShardError:  # whoever reads its rows meets the same, and reports it
            return self._known.get(shard_id) or _Stamp("", by_time, by_time)
        if known := self._known.get(shard_id):
            return _Stamp(shard.stamp, content, known.version if known.content == content else content)
        is_named_by_time = (shard_id, by_time) in self._stored and (shard_id, content) not in self._stored
        return _Stamp(shard.stamp, content, by_time if is_named_by_time else content)


def format_digest(row_format: RowFormat) -> str:
    """Return a digest of the flags that say how input rows are read, or an empty string for the defaults.

    It becomes part of a shard's version.
    """
    return "" if row_format == RowFormat() else row_format.fingerprint
