"""This module resolves and checks the folders that a job writes: its output and its caches."""

from recam.core.errors import UsageError
from recam.inputs.shards import OutputFolder
from recam.storage import cache_files, files
from recam.storage.cache_files import Caches

_CACHE_FILES = rf"v1/[^/]+/{cache_files.NAME}"
CACHES_IN_OUTPUT = f"(summaries|embeddings)/{_CACHE_FILES}"


def output_folder(location: str) -> str:
    """Return the canonical form of an output folder's path or URI.

    Raise UsageError if it is a file, or lies in a temporary folder that Ray deletes after the job.
    """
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
    """Return the folders of the summary and embedding caches. By default, summaries are kept in the output."""
    summary_folder = output_folder(summaries) if summaries else files.join(output, "summaries")
    return Caches(summary_folder, output_folder(embeddings) if embeddings else embeddings)


def written_folders(output: str, own_files: str, caches: Caches) -> list[OutputFolder]:
    """Return each folder that a job writes, with a pattern for the files in it that are recam's."""
    in_output = f"{own_files}|{CACHES_IN_OUTPUT}"  # earlier runs, with other flags, may have left caches there
    return [OutputFolder(output, in_output), *(OutputFolder(folder, _CACHE_FILES) for folder in caches.folders)]
