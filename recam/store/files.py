"""One set of file operations for local paths and s3:// URIs."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import boto3
import pyarrow as pa
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from pyarrow import fs

from recam.errors import RecamError, UsageError, first_line

S3 = "s3://"
_JOB_FOLDER = "/runtime_resources/working_dir_files/"
_S3_MISTAKES = {"NoSuchBucket", "InvalidAccessKeyId", "SignatureDoesNotMatch", "AccessDenied", "403"}


@dataclass(frozen=True)
class File:
    uri: str
    size: int
    version: str  # changes when the content does: the ETag, or size and time


def is_s3(uri: str) -> bool:
    return uri.startswith(S3)


def in_job_folder(uri: str) -> bool:
    """Whether `uri` lies in the temporary copy of `--working-dir` that Ray makes on each node."""
    return not is_s3(uri) and _JOB_FOLDER in f"{Path(uri).resolve()}/"


def normalize(location: str) -> str:
    """The one spelling of a location that means the same to every worker and in every run."""
    if location.lower().startswith(S3):
        return S3 + location[len(S3) :].rstrip("/")
    if "://" in location or not location:
        raise UsageError(f"'{location}' is neither a local path nor an s3:// URI.")
    path = Path(location).expanduser().resolve()
    # Each node and each job has its own copy of the working folder, and runs inside it.
    return os.path.relpath(path) if in_job_folder(str(path)) else str(path)


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *filter(None, names)])


def basename(uri: str) -> str:
    return uri.rpartition("/")[2]


def stat(uri: str) -> File | None:
    """The file at `uri`, or None if there is a folder or nothing."""
    with _explained(uri):
        if not is_s3(uri):
            return _local_file(Path(uri)) if Path(uri).is_file() else None
        bucket, key = _split(uri)
        # A listing, since HEAD answers alike for a missing key and a missing bucket.
        first = _client().list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", [])
        return next((_s3_file(bucket, entry) for entry in first if entry["Key"] == key), None)


def walk(folder: str, recursive: bool = True) -> list[File]:
    """The files in `folder` by name; none if it does not exist."""
    with _explained(folder):
        if is_s3(folder):
            bucket, key = _split(folder)
            pages = (
                _client()
                .get_paginator("list_objects_v2")
                .paginate(Bucket=bucket, Prefix=key and f"{key}/", Delimiter="" if recursive else "/")
            )
            entries = (entry for page in pages for entry in page.get("Contents", []))
            found = [_s3_file(bucket, entry) for entry in entries if not entry["Key"].endswith("/")]
        elif Path(folder).is_dir():
            listing = fs.LocalFileSystem().get_file_info(fs.FileSelector(folder, recursive=recursive))
            found = [_local_file(Path(entry.path)) for entry in listing if entry.is_file]
        else:
            found = []
    return sorted(found, key=lambda file: file.uri)


@contextmanager
def open_file(uri: str) -> Iterator[pa.NativeFile]:
    """A file that can seek, and reads only what is asked of it."""
    with _explained(uri):
        filesystem, path = arrow_location(uri)
        with filesystem.open_input_file(path) as file:
            yield file


def read(uri: str) -> bytes:
    with open_file(uri) as file:
        return file.read()


def write(uri: str, content: bytes) -> None:
    """Readers see the old file or the whole new one, never a part."""
    with _explained(uri):
        if is_s3(uri):
            bucket, key = _split(uri)
            _client().put_object(Bucket=bucket, Key=key, Body=content)
        else:
            with _replacing(Path(uri)) as draft:
                draft.write_bytes(content)


def copy(source: str, target: str) -> None:
    """Copy one file of any size, atomically like `write`."""
    with _explained(f"{source} -> {target}"):
        if not is_s3(target):
            with _replacing(Path(target)) as draft:
                if is_s3(source):
                    _client().download_file(*_split(source), str(draft))
                else:
                    shutil.copyfile(source, draft)
        elif is_s3(source):
            bucket, key = _split(source)
            _client().copy({"Bucket": bucket, "Key": key}, *_split(target))
        else:
            _client().upload_file(source, *_split(target))


def delete(uri: str) -> None:
    """A file that is already gone is no error."""
    with _explained(uri):
        if is_s3(uri):
            bucket, key = _split(uri)
            _client().delete_object(Bucket=bucket, Key=key)
        else:
            Path(uri).unlink(missing_ok=True)


def matching(folder: str, pattern: str) -> list[File]:
    """The files whose path below `folder` matches the regular expression."""
    return [file for file in walk(folder) if re.fullmatch(pattern, file.uri.removeprefix(f"{folder}/"))]


def delete_matching(folder: str, pattern: str) -> None:
    """By pattern, since a user's own files may be in a folder of the same name. Emptied folders go too."""
    for file in matching(folder, pattern):
        delete(file.uri)
        if not is_s3(folder):
            with suppress(OSError):  # the first that is not empty
                for parent in Path(file.uri).relative_to(folder).parents:
                    (folder / parent).rmdir()


def arrow_location(uri: str) -> tuple[fs.FileSystem, str]:
    if is_s3(uri):
        return _arrow_bucket(_split(uri)[0]), uri.removeprefix(S3)
    return fs.LocalFileSystem(), str(Path(uri).absolute())


@cache
def _arrow_bucket(bucket: str) -> fs.FileSystem:
    # Only `from_uri` honours AWS_ENDPOINT_URL. It gets the bucket alone, since keys may hold ?, # or %.
    return fs.FileSystem.from_uri(S3 + bucket)[0]


@cache
def _client() -> Any:
    return boto3.Session().client("s3", config=Config(retries={"mode": "standard"}, max_pool_connections=32))


def _split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix(S3).partition("/")
    return bucket, key


def _s3_file(bucket: str, entry: dict[str, Any]) -> File:
    return File(f"{S3}{bucket}/{entry['Key']}", entry["Size"], entry["ETag"].strip('"'))


def _local_file(path: Path) -> File:
    status = path.stat()
    return File(str(path), status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")  # Parquet readers pass over hidden files
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    try:
        yield
    except NoCredentialsError as error:
        raise UsageError(
            f"No AWS credentials for {uri}. Set AWS_PROFILE or the AWS key variables; "
            "to use this machine's EC2 role, set AWS_EC2_METADATA_DISABLED=false."
        ) from error
    except ClientError as error:
        kind = UsageError if error.response["Error"]["Code"] in _S3_MISTAKES else RecamError
        raise kind(f"{uri}: {first_line(error)}. Check the bucket's name and your rights to it.") from error
    except (BotoCoreError, Boto3Error) as error:
        raise RecamError(f"{uri}: {first_line(error)}. Check the URI and AWS_ENDPOINT_URL.") from error
    except OSError as error:
        kind = UsageError if isinstance(error, PermissionError | NotADirectoryError | FileExistsError) else RecamError
        raise kind(f"{uri}: {error.strerror or first_line(error)}.") from error
