"""Which version of a shard a slice was made from."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from recam.core.digests import digest
from recam.core.errors import ShardError
from recam.core.formats import RowFormat
from recam.outputs.slices.names import Origin
from recam.storage import files
from recam.storage.files import File
from recam.storage.journal import Journal

_STAMPS = ".stamps"


@dataclass(frozen=True)
class _Stamp:
    stamp: str
    content: str
    version: str  # `content`, unless the file's slices were named after its size and time, as in 0.1.0


class ShardVersions:
    """What stands for a shard's content in the names of its slices.

    In S3 that is the ETag. On a disk it is a digest of the bytes, since a file can be rewritten with its size and time,
    or touched without a change. .stamps/ spares a rerun from reading a file whose inode has not changed.

    Read with other flags, the same bytes are another version. So a shard is read again; its rows keep their answers.
    """

    def __init__(
        self, folder: str, shards: Collection[File], stored: Iterable[Origin], formats: Sequence[RowFormat] = ()
    ) -> None:
        """`formats` are this run's, and then an earlier one's."""
        self._formats = [form.fingerprint for form in (*formats, RowFormat())]
        self._folder = files.join(folder, _STAMPS)
        self._stored = {(origin.source, origin.version) for origin in stored}
        local = {digest(shard.uri): shard for shard in shards if not files.is_s3(shard.uri)}
        self._journal = Journal(self._folder, _Stamp)  # by the digest of the shard's URI
        self._known = self._journal.values
        changed = [
            key for key, shard in local.items() if key not in self._known or self._known[key].stamp != shard.stamp
        ]
        examined = files.in_parallel(self._examine, map(local.get, changed))
        stamps = self._known | dict(zip(changed, examined, strict=True))
        needed = local.keys() | {source for source, _ in self._stored}
        self._stamps = {key: stamp for key, stamp in stamps.items() if key in needed}

    def origin(self, shard: File, fingerprint: str, afresh: bool = False) -> Origin:
        """`afresh` gives a version of its own even to a shard that is read without flags."""
        source = digest(shard.uri)
        plain = digest(shard.version) if files.is_s3(shard.uri) else self._stamps[source].version
        as_read = digest([plain, self._formats[0]])
        is_plain = self._formats[0] == self._formats[-1] and not afresh and (source, as_read) not in self._stored
        return Origin(source, plain if is_plain else as_read, fingerprint)

    def all_of(self, shard: File) -> set[str]:
        """The versions that slices of this very file may have, under this name or another."""
        by_time = digest(shard.version)
        plain = {by_time}
        if not files.is_s3(shard.uri):
            own = self._stamps[digest(shard.uri)]
            if self._content_of.get(by_time, own.content) != own.content:  # it is known to stand for other content
                plain.clear()
            plain |= {own.content, *self._by_content[own.content]}
        return plain | {digest([version, form]) for version in plain for form in self._formats}

    def save(self) -> None:
        content, merged = self._journal.update(self._stamps)
        if content is not None:
            files.write(files.join(self._folder, self._journal.next_name), content)
        for name in merged:
            files.delete(files.join(self._folder, name))

    @cached_property
    def _content_of(self) -> dict[str, str]:
        return {stamp.version: stamp.content for stamp in self._known.values()}

    @cached_property
    def _by_content(self) -> dict[str, set[str]]:
        versions = defaultdict(set)
        for stamp in (*self._known.values(), *self._stamps.values()):
            versions[stamp.content].add(stamp.version)
        return versions

    def _examine(self, shard: File) -> _Stamp:
        source, by_time = digest(shard.uri), digest(shard.version)
        try:
            content = digest(files.sha256(shard))
        except ShardError:  # whoever reads its rows meets the same, and reports it
            return self._known.get(source) or _Stamp("", by_time, by_time)
        if known := self._known.get(source):
            return _Stamp(shard.stamp, content, known.version if known.content == content else content)
        is_named_by_time = (source, by_time) in self._stored and (source, content) not in self._stored
        return _Stamp(shard.stamp, content, by_time if is_named_by_time else content)
