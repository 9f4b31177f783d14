"""Where a job writes."""

from recam.core.errors import UsageError
from recam.inputs.shards import OutputFolder
from recam.storage import cache_files, files
from recam.storage.cache_files import Caches

_CACHE_FILES = rf"v1/[^/]+/{cache_files.NAME}"
CACHES_IN_OUTPUT = f"(summaries|embeddings)/{_CACHE_FILES}"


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
    in_output = f"{own_files}|{CACHES_IN_OUTPUT}"
    return [OutputFolder(output, in_output), *(OutputFolder(folder, _CACHE_FILES) for folder in caches.folders)]
