import shutil
from unittest import mock

import pytest

from recam.errors import UsageError
from recam.settings import ModelRef
from recam.store import files, models
from tests.helpers import upload


def test_a_folders_revision_follows_its_content_alone(roberta, tmp_path):
    folder = shutil.copytree(roberta, tmp_path / "model", copy_function=shutil.copyfile)
    for name in ("notes.md", "lease.json"):
        (folder / name).write_text("Not part of the model.")
    assert models.pin(str(folder)).revision == models.pin(str(roberta)).revision
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    assert models.pin(str(folder)).revision != models.pin(str(roberta)).revision


def test_a_model_in_s3_is_downloaded_once(roberta, bucket):
    model = models.pin(upload(roberta, f"{bucket}/model"))
    folder = models.fetch(model)
    assert (folder / "model.safetensors").read_bytes() == (roberta / "model.safetensors").read_bytes()
    files.delete_matching(model.name, ".*")
    assert models.fetch(model) == folder


def test_a_known_hub_model_keeps_its_revision():
    known = ModelRef(name="someone/model", revision="abc", on_hub=True)
    assert models.pin("someone/model", [known]) == known


def test_a_model_that_cannot_be_had_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(models.hub, "hf_hub_download", mock.Mock(side_effect=OSError("403 Forbidden")))
    with pytest.raises(UsageError, match=r"someone/model .* 403 Forbidden"):
        models.pin("someone/model")
    with pytest.raises(UsageError, match=r"holds no config\.json"):
        models.pin(str(tmp_path))


def test_a_hub_model_without_safetensors_is_fetched_in_torchs_format(tmp_path, monkeypatch):
    def download(name, revision, allow_patterns, ignore_patterns):
        if "pytorch_model*.bin" in allow_patterns:
            (tmp_path / "pytorch_model.bin").touch()
        return str(tmp_path)

    monkeypatch.setattr(models.hub, "snapshot_download", download)
    assert (models.fetch(ModelRef(name="someone/model", revision="abc", on_hub=True)) / "pytorch_model.bin").exists()
