import hashlib
import json
import tarfile

import pytest

from tests.format_1.release import ARCHIVE, BUCKET


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """Unpack the first release's files on a disk, and return their folder. No test changes them."""
    folder = tmp_path_factory.mktemp("format-1")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def printed(unpacked):
    """Return what the release printed with --json, by the folder that a command wrote, or else by the command."""
    return json.loads((unpacked / "printed.json").read_text())


class Bucket:
    def __init__(self, s3, folder, name=BUCKET):
        self._s3, self._name = s3, name
        self._files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self._versions = {key: hashlib.md5(content).hexdigest() for key, content in self._files.items()}
        s3.create_bucket(Bucket=self._name)

    def changes(self):
        """Return the keys that were added, removed or given other content since the release wrote the bucket."""
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._name)
        now = {item["Key"]: item["ETag"].strip('"') for page in pages for item in page.get("Contents", [])}
        return {key for key, _ in now.items() ^ self._versions.items()}

    def restore(self):
        for key in self.changes():
            if key in self._files:
                self._s3.put_object(Bucket=self._name, Key=key, Body=self._files[key])
            else:
                self._s3.delete_object(Bucket=self._name, Key=key)


@pytest.fixture(scope="session")
def _bucket(moto, s3, unpacked):
    return Bucket(s3, unpacked)


@pytest.fixture
def stored(_bucket, monkeypatch):
    """Restore the bucket to what the release left, and return it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    _bucket.restore()
    return _bucket
