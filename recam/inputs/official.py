"""This module downloads the organisers' data files, and finds them in a folder."""

import hashlib
from dataclasses import dataclass
from http.client import HTTPException
from urllib.request import urlopen

from recam.core.errors import RecamError, UsageError, first_line
from recam.core.papers import Split
from recam.storage import files

REPOSITORY = "boyuanzheng010/SemEval2021-Reading-Comprehension-of-Abstract-Meaning"
COMMIT = "93dff63af52d031980da8a8c8ea71f5a399031dc"
SOURCE = f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}/data"
_MAX_BYTES = 64 << 20  # several times the largest file
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class OfficialFile:
    path: str
    split: Split
    subtask: str
    blob_id: str  # the SHA-1 that git gives the file's content

    @property
    def name(self) -> str:
        return files.basename(self.path)

    def matches(self, content: bytes) -> bool:
        return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() == self.blob_id


FILES = (
    OfficialFile(
        "trail_data/Task_1_Imperceptibility.jsonl", Split.TRIAL, "1", "f1d78332aa40c3d6bb7837930b7306e700159ab6"
    ),
    OfficialFile(
        "trail_data/Task_2_Nonspecificity.jsonl", Split.TRIAL, "2", "d5e7a88d7f5a113572a47133786c0dfc0a2e648b"
    ),
    OfficialFile("trail_data/Task_3_Intersection.jsonl", Split.TRIAL, "3", "84528aa50d3ff1f48b3be50bcf4823e532b25ccc"),
    OfficialFile("training_data/Task_1_train.jsonl", Split.TRAIN, "1", "491c6041e6b60a718f6ed17ce0bf0e1169268584"),
    OfficialFile("training_data/Task_2_train.jsonl", Split.TRAIN, "2", "b54ff403287d2cba892332da760f6a8d8477540d"),
    OfficialFile("training_data/Task_1_dev.jsonl", Split.DEV, "1", "d532fe551e979661eb4986136154cbb22ece07dd"),
    OfficialFile("training_data/Task_2_dev.jsonl", Split.DEV, "2", "11560c5be4e0fa63ffd4ebcd7bf1246d5a38f2ce"),
    OfficialFile("test_data/Task_1_test.jsonl", Split.TEST, "1", "7c919878d1d52ed571f7a6e3cec8c30e1e1399b4"),
    OfficialFile("test_data/Task_2_test.jsonl", Split.TEST, "2", "a40734e1e4bac55d0e3c438e633be94be121d75f"),
)


def fetch(file: OfficialFile, source: str, folder: str, overwrite: bool) -> bool:
    """Download one of the task's official data files into `folder`, and return whether it had to be downloaded.

    A correct copy that is there already is left alone, and another file of that name is replaced only with `overwrite`.
    Nothing is written unless the checksum is right.
    """
    target = files.join(folder, file.name)
    if present := files.read_versioned(target):
        if file.matches(present[0]):
            return False
        if not overwrite:
            raise UsageError(f"{target} differs from the official file. Move it away, or pass --overwrite.")
    try:
        with urlopen(f"{source.rstrip('/')}/{file.path}", timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_BYTES)
        if not file.matches(content):
            raise ValueError("its checksum is wrong")
    except (OSError, ValueError, HTTPException) as error:
        raise RecamError(
            f"{file.name} could not be downloaded: {first_line(error)}.\n"
            f"Try again, or put the .jsonl files from https://github.com/{REPOSITORY}/tree/{COMMIT}/data "
            f"into {folder} by hand."
        ) from error
    files.write(target, content)
    return True


def locate(folder: str) -> dict[tuple[Split, str], str]:
    """Return the URIs of the task's official data files in a folder, by split and subtask.

    The files may be in subfolders, as in a clone of the organisers' repository.
    """
    by_name = {file.name.casefold(): (file.split, file.subtask) for file in FILES}
    found: dict[tuple[Split, str], str] = {}
    for file in files.walk(folder):
        key = by_name.get(files.basename(file.uri).casefold())
        if key is None:
            continue
        uri = files.normalize(file.uri)  # this follows links, as the sources in the predictions do
        if found.setdefault(key, uri) != uri:
            raise UsageError(f"Both {found[key]} and {uri} could be meant. Remove one, or give a folder with one.")
    return found


def altered(located: dict[tuple[Split, str], str]) -> list[str]:
    """Return the names of those local copies of the task's official data files whose checksums are wrong."""
    present = ((file, located.get((file.split, file.subtask))) for file in FILES)
    return [file.name for file, uri in present if uri and not file.matches(files.read(uri))]
