"""One set of file operations for local paths and s3:// URIs."""

import errno
import glob
import hashlib
import io
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import lru_cache
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock

from recam.core import heartbeat
from recam.core.errors import RecamError, ShardError, UsageError, first_line
from recam.core.records import chunks
from recam.storage import s3

S3 = s3.SCHEME
PARALLEL_REQUESTS = 16
DRAFT = r"\.[0-9a-f]{32}\.draft"  # what a killed process leaves of a local write
_JOB_FOLDER = "/runtime_resources/working_dir_files/"
_BUFFER_BYTES = 8 << 20
_DELETES_AT_ONCE = 1000
_IF_ABSENT = {"IfNoneMatch": "*"}

Result = TypeVar("Result")


class File(NamedTuple):
    uri: str
    size: int
    version: str  # the ETag, or size and time
    changed: int = 0  # when a local file's inode last did, which no program can set back

    @property
    def stamp(self) -> str:
        return f"{self.version}-{self.changed}"


def in_parallel(request: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    """`map`, with many requests going at once. Each is retried as one of the caller's own would be."""
    context = copy_context()
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(lambda *given: context.copy().run(request, *given), *arguments))


def is_s3(uri: str) -> bool:
    return uri.startswith(S3)


def in_job_folder(uri: str) -> bool:
    """Whether `uri` lies in the temporary copy of `--working-dir` that Ray makes on each node."""
    return not is_s3(uri) and _JOB_FOLDER in f"{os.path.realpath(uri)}/"


def normalize(location: str) -> str:
    """The one spelling of a location that means the same to every worker and in every run."""
    # Neither message repeats the location, which may hold a key.
    if location.lower().startswith(S3):
        if re.search("[:@]", s3.split(location[len(S3) :])[0]):
            raise UsageError("An s3:// URI takes no keys or port. Use the AWS key variables and AWS_ENDPOINT_URL.")
        return S3 + location[len(S3) :].rstrip("/")
    if "://" in location or not location:
        raise UsageError(f"'{''.join(location.partition('://')[:2])}' is neither a local path nor an s3:// URI.")
    path = Path(os.path.realpath(Path(location).expanduser()))  # `resolve` would raise for a link to itself
    # Each node and each job has its own copy of the working folder, and runs inside it.
    return os.path.relpath(path) if in_job_folder(str(path)) else str(path)


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *filter(None, names)])


def basename(uri: str) -> str:
    return uri.rpartition("/")[2]


def relative(uri: str, folder: str) -> str:
    return uri.removeprefix(f"{folder}/")


def identity(uri: str) -> object:
    """The same for every path that leads to one file."""
    with suppress(OSError):
        if not is_s3(uri) and (status := Path(uri).stat()).st_ino:
            return status.st_dev, status.st_ino
    return uri


def stat(uri: str) -> File | None:
    """The file at `uri`, or None if there is a folder or nothing."""
    if not is_s3(uri):
        with explained(uri):
            return _local_file(Path(uri)) if Path(uri).is_file() else None
    bucket, key = s3.split(uri)
    # A listing, since HEAD answers alike for a missing key and a missing bucket.
    first = s3.request(uri, lambda client: client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1))
    return next((_s3_file(bucket, entry) for entry in first.get("Contents", []) if entry["Key"] == key), None)


def completion(start: str) -> str | None:
    """The rest of some file's or folder's name that begins so. With a slash at its end, an empty folder gives ""."""
    if is_s3(start):
        bucket, key = s3.split(start)
        prefix = start.removeprefix(f"{S3}{bucket}/")
        found = s3.request(start, lambda client: client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1))
        return next((one["Key"][len(prefix) :].split("/")[0] for one in found.get("Contents", ())), None if key else "")
    folder, slash, name = start.rpartition("/")
    with explained(start):
        if not (place := Path(folder or slash or ".")).is_dir():
            return None
        return min((one.name[len(name) :] for one in place.glob(f"{glob.escape(name)}*")), default=None) if name else ""


def walk(folder: str, recursive: bool = True) -> list[File]:
    """The files in `folder` by name; none if it does not exist."""
    found = []
    if is_s3(folder):
        bucket, key = s3.split(folder)
        query = {"Bucket": bucket, "Prefix": key and f"{key}/", "Delimiter": "" if recursive else "/"}
        while True:
            page = s3.request(folder, lambda client: client.list_objects_v2(**query))
            found += [_s3_file(bucket, entry) for entry in page.get("Contents", []) if not entry["Key"].endswith("/")]
            if not page["IsTruncated"]:
                break
            query["ContinuationToken"] = page["NextContinuationToken"]
    else:
        with explained(folder):
            entries = _local_entries(str(Path(folder)), recursive) if Path(folder).is_dir() else ()
            found = [_file_of(path, status) for path, status in entries if status and S_ISREG(status.st_mode)]
    return sorted(found, key=lambda file: file.uri)


def broken_links(folder: str) -> list[str]:
    """Those below `folder`, which `walk` cannot list: to a disk that is not mounted, say."""
    with explained(folder):
        entries = _local_entries(str(Path(folder)), True) if not is_s3(folder) and Path(folder).is_dir() else ()
        return sorted(path for path, status in entries if not status and Path(path).is_symlink())


def _local_entries(
    folder: str, recursive: bool, above: frozenset[object] = frozenset()
) -> Iterator[tuple[str, os.stat_result | None]]:
    """All but folders, through links, and with None for what is not there. A link back up is not followed."""
    if (own := identity(folder)) in above:
        return
    with suppress(FileNotFoundError), os.scandir(folder) as entries:  # another process may be tidying up
        for entry in entries:
            path, status = os.fsencode(entry.path).decode().removeprefix("./"), None
            try:
                status = entry.stat()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ELOOP):
                    raise
            if not (status and S_ISDIR(status.st_mode)):
                yield path, status
            elif recursive:
                yield from _local_entries(path, True, above | {own})


class RangeReader(io.RawIOBase):
    """Bytes `start` to `stop` of one version of a file. It fetches only what is asked of it, and holds nothing open.

    It raises only recam's own errors, so an OSError from a parser on top of it means that the content is damaged.
    """

    def __init__(self, file: File, start: int = 0, stop: int | None = None) -> None:
        self._file, self._position, self._stop = file, start, file.size if stop is None else stop

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._stop)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        heartbeat.tick()
        size = min(len(buffer), self._stop - self._position)
        if size <= 0:
            return 0
        try:
            content = _read_range(self._file, self._position, size)
        except UsageError as refusal:  # this file is forbidden or archived, and others may not be
            raise ShardError(self._file.uri, str(refusal).removeprefix(f"{self._file.uri}: ").rstrip(".")) from None
        if content is None:
            raise ShardError(self._file.uri, "it changed or vanished while it was being read; run the command again")
        memoryview(buffer).cast("B")[: len(content)] = content
        self._position += len(content)
        return len(content)


def stream(file: File, start: int = 0, stop: int | None = None, buffer_bytes: int = _BUFFER_BYTES) -> io.BufferedReader:
    """A RangeReader for many small reads, each of which would else be a request."""
    return io.BufferedReader(RangeReader(file, start, stop), min(buffer_bytes, file.size + 1))


def read(uri: str) -> bytes:
    found = read_versioned(uri)
    if found is None:
        raise RecamError(f"{uri} does not exist.")
    return found[0]


@lru_cache(maxsize=256)
def sha256(file: File) -> str:
    with stream(file) as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def read_versioned(uri: str) -> tuple[bytes, str] | None:
    """The content, and what `write_if` takes for it. None if there is no such file."""
    if is_s3(uri):
        return _get(uri)
    with explained(uri), suppress(FileNotFoundError):
        content = Path(uri).read_bytes()
        return content, hashlib.sha256(content).hexdigest()
    return None


def write(uri: str, content: bytes) -> None:
    """Readers see the old file or the whole new one, never a part."""
    if is_s3(uri):
        bucket, key = s3.split(uri)
        s3.request(uri, lambda client: client.put_object(Bucket=bucket, Key=key, Body=content))
    else:
        with explained(uri), _replacing(Path(uri)) as draft:
            draft.write_bytes(content)


def write_if(uri: str, content: bytes, version: str | None) -> bool:
    """Write only if the file still has that version, or with None, only if there is none. Says whether it wrote."""
    if is_s3(uri):
        bucket, key = s3.split(uri)
        put = {"Bucket": bucket, "Key": key, "Body": content, **({"IfMatch": version} if version else _IF_ABSENT)}
        return s3.request(uri, lambda client: s3.conditional(lambda: client.put_object(**put))) is not None
    with explained(uri), FileLock(Path(uri).with_name(f".{basename(uri)}.lock"), timeout=10):
        found = read_versioned(uri)
        if unchanged := (found and found[1]) == version:
            write(uri, content)
        return unchanged


def replace_if(uri: str, content: bytes, version: str | None) -> str | None:
    """Write as `write_if` does, and return the new version. Return None if another writer has got in between.

    `content` must be unlike any other writer's, since it is how a write whose answer was lost is known again.
    """
    write_if(uri, content, version)
    found = read_versioned(uri)
    return found[1] if found and found[0] == content else None


def copy(source: str, target: str) -> None:
    """Copy one file of any size, atomically like `write`."""
    if not is_s3(target):
        with explained(f"{source} -> {target}"), _replacing(Path(target)) as draft:
            if is_s3(source):
                s3.request(source, lambda client: client.download_file(*s3.split(source), str(draft)), in_parts=True)
            else:
                shutil.copyfile(source, draft)
    elif is_s3(source):
        bucket, key = s3.split(source)
        s3.request(target, lambda client: client.copy({"Bucket": bucket, "Key": key}, *s3.split(target)), in_parts=True)
    else:
        with explained(source):
            s3.request(target, lambda client: client.upload_file(source, *s3.split(target)), in_parts=True)


def duplicate(source: str, target: str) -> None:
    """Copy a file of less than 5 GB within one disk or bucket, in one request."""
    if not is_s3(source):
        return copy(source, target)
    (bucket, key), target_key = s3.split(source), s3.split(target)[1]
    origin = {"Bucket": bucket, "Key": key}
    s3.request(target, lambda client: client.copy_object(CopySource=origin, Bucket=bucket, Key=target_key))


def downloaded(file: File, folder: Path) -> File:
    """A local file is itself, and one in S3 is copied into `folder`."""
    if not is_s3(file.uri):
        return file
    copy(file.uri, str(path := folder / basename(file.uri)))
    return _local_file(path)


@contextmanager
def drafted(uri: str) -> Iterator[Path]:
    """A local path for a file of any size. It becomes `uri` if the block ends without an error."""
    with explained(tempfile.gettempdir()), tempfile.NamedTemporaryFile() as draft:
        yield Path(draft.name)
        copy(draft.name, uri)


def move(source: str, target: str) -> None:
    """Within one disk or bucket. If it is interrupted, both may exist."""
    if is_s3(source):
        copy(source, target)
        delete(source)
    else:
        with explained(f"{source} -> {target}"):
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            Path(source).replace(target)


def delete(uri: str) -> None:
    """A file that is already gone is no error."""
    if is_s3(uri):
        bucket, key = s3.split(uri)
        s3.request(uri, lambda client: client.delete_object(Bucket=bucket, Key=key))
    else:
        with explained(uri):
            Path(uri).unlink(missing_ok=True)


def delete_all(uris: Sequence[str]) -> None:
    """Delete files of one disk or bucket, in one request for each thousand."""

    def delete_batch(batch: list[str]) -> None:
        bucket, keys = s3.split(batch[0])[0], {s3.split(uri)[1]: uri for uri in batch}
        objects = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        answer = s3.request(batch[0], lambda client: client.delete_objects(Bucket=bucket, Delete=objects))
        for failure in answer.get("Errors", []):  # alone, it is retried or its refusal is explained
            delete(keys[failure["Key"]])

    if uris and is_s3(uris[0]):
        in_parallel(delete_batch, chunks(uris, _DELETES_AT_ONCE))
    else:
        for uri in uris:
            delete(uri)


def matching(folder: str, pattern: str) -> list[File]:
    """The files whose path below `folder` matches the regular expression."""
    return [file for file in walk(folder) if re.fullmatch(pattern, relative(file.uri, folder))]


def delete_matching(folder: str, pattern: str) -> None:
    """By pattern, since a user's own files may be in a folder of the same name. Emptied folders go too."""
    for file in matching(folder, pattern):
        delete(file.uri)
    for emptied, _, _ in [] if is_s3(folder) else os.walk(folder, topdown=False):
        with suppress(OSError):  # it is not empty
            Path(emptied).rmdir()


def tidy(folder: str) -> None:
    """Remove what killed writers left below a local folder, and the folders that are empty."""
    if not is_s3(folder):
        delete_matching(folder, rf"(.*/)?{DRAFT}")


def _s3_file(bucket: str, entry: dict[str, Any]) -> File:
    return File(f"{S3}{bucket}/{entry['Key']}", entry["Size"], entry["ETag"].strip('"'))


def _local_file(path: Path) -> File:
    return _file_of(str(path), path.stat())


def _file_of(path: str, status: os.stat_result) -> File:
    return File(path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}", status.st_ctime_ns)


def _get(uri: str, **conditions: str) -> tuple[bytes, str] | None:
    bucket, key = s3.split(uri)

    def send(client: Any) -> tuple[bytes, str] | None:
        response = s3.conditional(lambda: client.get_object(Bucket=bucket, Key=key, **conditions))
        return response and (response["Body"].read(), response["ETag"])

    return s3.request(uri, send)


def _read_range(file: File, start: int, size: int) -> bytes | None:
    """None if the file is no longer that version."""
    if is_s3(file.uri):
        found = _get(file.uri, Range=f"bytes={start}-{start + size - 1}", IfMatch=f'"{file.version}"')
        return found[0] if found else None
    with explained(file.uri), suppress(FileNotFoundError), Path(file.uri).open("rb") as opened:
        content = os.pread(opened.fileno(), size, start)
        # Ray gives each node its own copy of a job's files, with its own modification times.
        if _local_file(Path(file.uri)) == file or in_job_folder(file.uri):
            return content
    return None


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")  # Parquet readers pass over hidden files
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())  # or a power cut could leave the name without the content
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Turn a local disk's errors into ours."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} holds a file whose name is not UTF-8: {error.object!r}. Rename it.") from error
    except OSError as error:
        cause = f"{path}: {error.strerror or first_line(error)}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RecamError(f"{cause} Free some space and run the command again; finished work is kept.") from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise UsageError(f"{cause} Check the path and your rights to it.") from error
        raise RecamError(cause) from error
