"""Where a job runs and writes. Ray is not imported, so that a run with nothing to do never pays for it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from recam.core.errors import UsageError
from recam.core.settings import Caches
from recam.inputs.shards import OutputFolder
from recam.storage import cache_files, files

_CACHE_FILES = rf"v1/[^/]+/{cache_files.NAME}"
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"


def is_local() -> bool:
    """Whether the job starts its own Ray. `ray job submit` sets RAY_ADDRESS."""
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not connected and os.environ.get("RAY_ADDRESS", "") in ("", "local")


def forbid_cloud_lookups() -> None:
    """Call before S3 is first used. Off a cluster, the AWS clients would probe EC2's metadata address."""
    if is_local():
        os.environ.setdefault(_NO_METADATA, "true")


@contextmanager
def cloud_lookups_forbidden() -> Iterator[None]:
    """The same for our own S3 client alone, which is made once, within a program that may have others."""
    was_set = _NO_METADATA in os.environ
    forbid_cloud_lookups()
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_NO_METADATA, None)


def output_folder(location: str) -> str:
    output = files.normalize(location)
    if files.in_job_folder(output):
        raise UsageError(
            f"{location} is inside Ray's temporary working folder, which is deleted after the job. "
            "Give an s3:// URI or an absolute path."
        )
    if files.stat(output):
        raise UsageError(f"{location} is a file. Give a folder to write to.")
    return output


def cache_folders(output: str, summaries: str | None, embeddings: str | None) -> Caches:
    in_output = files.join(output, "summaries")
    return Caches(output_folder(summaries) if summaries else in_output, embeddings and output_folder(embeddings))


def written_folders(output: str, own_files: str, caches: Caches) -> list[OutputFolder]:
    """The output may also hold the caches of earlier runs, which had other flags."""
    in_output = f"{own_files}|(summaries|embeddings)/{_CACHE_FILES}"
    return [OutputFolder(output, in_output), *(OutputFolder(folder, _CACHE_FILES) for folder in caches.folders)]
