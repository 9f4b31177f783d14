"""Provide one set of file operations for local paths and s3:// URIs."""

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
    """A `File` identifies one version of a file, as it was listed."""

    uri: str
    size: int
    version: str  # the ETag, or size and time
    changed: int = 0  # a local file's ctime, which no program can set back

    @property
    def stamp(self) -> str:
        return f"{self.version}-{self.changed}"


def in_parallel(request: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    """Map `request` over the arguments in a pool of threads, and return the results in order.

    Each call runs in a copy of the caller's context, so it has the caller's limits on retries.
    """
    context = copy_context()
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(lambda *given: context.copy().run(request, *given), *arguments))


def is_s3(uri: str) -> bool:
    return uri.startswith(S3)


def in_job_folder(uri: str) -> bool:
    """Return whether `uri` lies in the temporary copy of `--working-dir` that Ray makes on each node."""
    return not is_s3(uri) and _JOB_FOLDER in f"{os.path.realpath(uri)}/"


def normalize(location: str) -> str:
    """Return the canonical form of a path or s3:// URI, which means the same to every worker and in every run."""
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
    """Return a value that is equal for all paths to one file: its device and inode, or else the URI itself."""
    with suppress(OSError):
        if not is_s3(uri) and (status := Path(uri).stat()).st_ino:
            return status.st_dev, status.st_ino
    return uri


def stat(uri: str) -> File | None:
    """Return the size and version of the local or S3 file at `uri`, or None if there is a folder or nothing."""
    if not is_s3(uri):
        with disk_errors_explained(uri):
            return _local_file(Path(uri)) if Path(uri).is_file() else None
    bucket, key = s3.split(uri)
    # A listing, since HEAD answers alike for a missing key and a missing bucket.
    first = s3.request(uri, lambda client: client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1))
    return next((_s3_file(bucket, entry) for entry in first.get("Contents", []) if entry["Key"] == key), None)


def complete_name(start: str) -> str | None:
    """Return the rest of the name of the first file or folder whose path begins with `start`, or None if none does.

    If `start` ends in a slash, any result but None says that the folder exists. An empty folder or bucket gives "".
    """
    if is_s3(start):
        bucket, key = s3.split(start)
        prefix = start.removeprefix(f"{S3}{bucket}/")
        listing = s3.request(start, lambda client: client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1))
        if entries := listing.get("Contents"):
            return entries[0]["Key"][len(prefix) :].split("/")[0]
        return None if key else ""
    parent, slash, name = start.rpartition("/")
    folder = Path(parent or slash or ".")
    with disk_errors_explained(start):
        if not folder.is_dir():
            return None
        if not name:
            return ""
        return min((path.name[len(name) :] for path in folder.glob(f"{glob.escape(name)}*")), default=None)


def walk(folder: str, recursive: bool = True) -> list[File]:
    """List the files in `folder`, sorted by URI. A folder that does not exist has none."""
    found = []
    if is_s3(folder):
        bucket, key = s3.split(folder)
        query = {"Bucket": bucket, "Prefix": f"{key}/" if key else "", "Delimiter": "" if recursive else "/"}
        while True:
            page = s3.request(folder, lambda client: client.list_objects_v2(**query))
            found += [_s3_file(bucket, entry) for entry in page.get("Contents", []) if not entry["Key"].endswith("/")]
            if not page["IsTruncated"]:
                break
            query["ContinuationToken"] = page["NextContinuationToken"]
    else:
        with disk_errors_explained(folder):
            entries = _local_entries(str(Path(folder)), recursive) if Path(folder).is_dir() else ()
            found = [_file_of(path, status) for path, status in entries if status and S_ISREG(status.st_mode)]
    return sorted(found, key=lambda file: file.uri)


def broken_links(folder: str) -> list[str]:
    """List the symbolic links below `folder` that lead nowhere, such as to a disk that is not mounted."""
    with disk_errors_explained(folder):
        if is_s3(folder) or not Path(folder).is_dir():
            return []
        entries = _local_entries(str(Path(folder)), recursive=True)
        return sorted(path for path, status in entries if not status and Path(path).is_symlink())


def _local_entries(
    folder: str, recursive: bool, ancestors: frozenset[object] = frozenset()
) -> Iterator[tuple[str, os.stat_result | None]]:
    """Yield the path and status of everything in a local folder except subfolders, following links.

    The status is None for a broken link or a file that has vanished. A link to an ancestor is not followed.
    """
    folder_id = identity(folder)
    if folder_id in ancestors:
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
                yield from _local_entries(path, True, ancestors | {folder_id})


class RangeReader(io.RawIOBase):
    """A `RangeReader` reads bytes `start` to `stop` of one version of a file, fetching only what is asked for.

    It holds nothing open. It raises only recam's own errors, so an OSError from a parser on top of it means that the
    content is damaged.
    """

    def __init__(self, file: File, start: int = 0, stop: int | None = None) -> None:
        self._file, self._position, self._stop = file, start, file.size if stop is None else stop

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._stop}
        self._position = origins[whence] + offset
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
    """Open a buffered reader on a file or a range of it, so that small reads do not each make a request."""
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
    """Return a file's content and the version that `write_if` takes, or None if there is no such file."""
    if is_s3(uri):
        return _get(uri)
    with disk_errors_explained(uri), suppress(FileNotFoundError):
        content = Path(uri).read_bytes()
        return content, hashlib.sha256(content).hexdigest()
    return None


def write(uri: str, content: bytes) -> None:
    """Write a file atomically, so that readers see the old content or all of the new."""
    if is_s3(uri):
        bucket, key = s3.split(uri)
        s3.request(uri, lambda client: client.put_object(Bucket=bucket, Key=key, Body=content))
    else:
        with disk_errors_explained(uri), _replacing(Path(uri)) as draft:
            draft.write_bytes(content)


def write_if(uri: str, content: bytes, version: str | None) -> bool:
    """Write a file only if it still has `version`, and return whether it was written.

    A `version` of None requires that the file does not exist.
    """
    if is_s3(uri):
        bucket, key = s3.split(uri)
        put = {"Bucket": bucket, "Key": key, "Body": content, **({"IfMatch": version} if version else _IF_ABSENT)}
        return s3.request(uri, lambda client: s3.conditional(lambda: client.put_object(**put))) is not None
    with disk_errors_explained(uri), FileLock(Path(uri).with_name(f".{basename(uri)}.lock"), timeout=10):
        found = read_versioned(uri)
        present_version = found[1] if found else None
        if present_version != version:
            return False
        write(uri, content)
        return True


def replace_if(uri: str, content: bytes, version: str | None) -> str | None:
    """Write a file only if it still has `version`, and return its new version, or None if another writer came between.

    `content` must differ from any other writer's, since it is how a write whose response was lost is recognized.
    """
    write_if(uri, content, version)
    found = read_versioned(uri)
    return found[1] if found and found[0] == content else None


def copy(source: str, target: str) -> None:
    """Copy a file of any size atomically, between any two places on a disk or in S3."""
    if not is_s3(target):
        with disk_errors_explained(f"{source} -> {target}"), _replacing(Path(target)) as draft:
            if is_s3(source):
                s3.request(source, lambda client: client.download_file(*s3.split(source), str(draft)), in_parts=True)
            else:
                shutil.copyfile(source, draft)
    elif is_s3(source):
        bucket, key = s3.split(source)
        s3.request(target, lambda client: client.copy({"Bucket": bucket, "Key": key}, *s3.split(target)), in_parts=True)
    else:
        with disk_errors_explained(source):
            s3.request(target, lambda client: client.upload_file(source, *s3.split(target)), in_parts=True)


def duplicate(source: str, target: str) -> None:
    """Copy a file of less than 5 GB within one disk or bucket, in one request."""
    if not is_s3(source):
        return copy(source, target)
    (bucket, key), target_key = s3.split(source), s3.split(target)[1]
    origin = {"Bucket": bucket, "Key": key}
    s3.request(target, lambda client: client.copy_object(CopySource=origin, Bucket=bucket, Key=target_key))


def downloaded(file: File, folder: Path) -> File:
    """Download a file in S3 into `folder`, and return the local copy. A local file is returned as it is."""
    if not is_s3(file.uri):
        return file
    path = folder / basename(file.uri)
    copy(file.uri, str(path))
    return _local_file(path)


@contextmanager
def drafted(uri: str) -> Iterator[Path]:
    """Yield a temporary local path to write, and copy that file to `uri` if the block ends without an error."""
    with disk_errors_explained(tempfile.gettempdir()), tempfile.NamedTemporaryFile() as draft:
        yield Path(draft.name)
        copy(draft.name, uri)


def move(source: str, target: str) -> None:
    """Move a file within one disk or bucket. If that is interrupted, both names may exist."""
    if is_s3(source):
        copy(source, target)
        delete(source)
    else:
        with disk_errors_explained(f"{source} -> {target}"):
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            Path(source).replace(target)


def delete(uri: str) -> None:
    """Delete a file, if it exists."""
    if is_s3(uri):
        bucket, key = s3.split(uri)
        s3.request(uri, lambda client: client.delete_object(Bucket=bucket, Key=key))
    else:
        with disk_errors_explained(uri):
            Path(uri).unlink(missing_ok=True)


def delete_all(uris: Sequence[str]) -> None:
    """Delete files of one disk or bucket, in one request for each thousand."""

    def delete_batch(batch: list[str]) -> None:
        bucket, keys = s3.split(batch[0])[0], {s3.split(uri)[1]: uri for uri in batch}
        objects = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        answer = s3.request(batch[0], lambda client: client.delete_objects(Bucket=bucket, Delete=objects))
        for failure in answer.get("Errors", []):  # a single delete is retried, and explains a refusal
            delete(keys[failure["Key"]])

    if uris and is_s3(uris[0]):
        in_parallel(delete_batch, chunks(uris, _DELETES_AT_ONCE))
    else:
        for uri in uris:
            delete(uri)


def matching(folder: str, pattern: str) -> list[File]:
    """List the files whose path relative to `folder` matches the regular expression `pattern`."""
    return [file for file in walk(folder) if re.fullmatch(pattern, relative(file.uri, folder))]


def delete_matching(folder: str, pattern: str) -> None:
    """Delete the files whose path relative to `folder` matches `pattern`, and then any empty folders.

    The pattern spares a user's own files in a folder of the same name.
    """
    for file in matching(folder, pattern):
        delete(file.uri)
    if is_s3(folder):
        return
    for emptied, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):  # it is not empty
            Path(emptied).rmdir()


def tidy(folder: str) -> None:
    """Delete the temporary files that killed writers left below a local folder, and the folders that are empty."""
    if not is_s3(folder):
        delete_matching(folder, rf"(.*/)?{DRAFT}")


def _s3_file(bucket: str, entry: dict[str, Any]) -> File:
    return File(f"{S3}{bucket}/{entry['Key']}", entry["Size"], entry["ETag"].strip('"'))


def _local_file(path: Path) -> File:
    return _file_of(str(path), path.stat())


def _file_of(path: str, status: os.stat_result) -> File:
    return File(path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}", status.st_ctime_ns)


def _get(uri: str, **conditions: str) -> tuple[bytes, str] | None:
    """Fetch an S3 object's content and ETag. Return None if it is missing, or fails one of the `conditions`."""
    bucket, key = s3.split(uri)

    def send(client: Any) -> tuple[bytes, str] | None:
        response = s3.conditional(lambda: client.get_object(Bucket=bucket, Key=key, **conditions))
        return (response["Body"].read(), response["ETag"]) if response else None

    return s3.request(uri, send)


def _read_range(file: File, start: int, size: int) -> bytes | None:
    """Read `size` bytes of a file from `start`. Return None if the file has changed or gone since it was listed."""
    if is_s3(file.uri):
        found = _get(file.uri, Range=f"bytes={start}-{start + size - 1}", IfMatch=f'"{file.version}"')
        return found[0] if found else None
    with disk_errors_explained(file.uri), suppress(FileNotFoundError), Path(file.uri).open("rb") as opened:
        content = os.pread(opened.fileno(), size, start)
        # Ray gives each node its own copy of a job's files, with its own modification times.
        if _local_file(Path(file.uri)) == file or in_job_folder(file.uri):
            return content
    return None


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yield the path of a temporary file, which atomically replaces `target` if the block ends without an error."""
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
def disk_errors_explained(path: str) -> Iterator[None]:
    """Turn the block's errors of the local disk into recam's errors, which name `path` and a remedy."""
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
