import hashlib
import shutil
from functools import partial
from unittest import mock

import pytest

from recam.core.digests import digest
from recam.core.errors import RecamError, UsageError
from recam.core.formats import ModelRef
from recam.core.options import ModelChoices
from recam.inference.choose import named_system
from recam.storage import files, weights
from recam.storage.caches import SummaryCache
from recam.systems.chain import Scorer
from tests.helpers import FP32, questions, upload


def test_a_folders_revision_follows_its_content_alone(roberta, tmp_path):
    folder = shutil.copytree(roberta, tmp_path / "model", copy_function=shutil.copyfile)
    for name in ("notes.txt", "keys.json", "model-old.safetensors"):
        (folder / name).write_text("Not part of the model.")
    assert weights.pin(str(folder)).revision == weights.pin(str(roberta)).revision
    content = folder / "model.safetensors"
    content.write_bytes(content.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    assert weights.pin(str(folder)).revision != weights.pin(str(roberta)).revision


def test_a_revision_that_the_first_release_stored_with_other_files_in_it_still_holds(tmp_path):
    for name in ("config.json", "notes.txt"):
        (tmp_path / name).write_bytes(b"")
    then = digest(dict.fromkeys(("config.json", "notes.txt"), hashlib.sha256().hexdigest()))
    stored = ModelRef(name=str(tmp_path), revision=then, on_hub=False)
    assert weights.pin(str(tmp_path), [stored]) == stored != weights.pin(str(tmp_path))
    assert weights.fetch(stored) == tmp_path


def write_over(folder):
    """Overwrite half of the model's weights in place, as `cp` would."""
    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-(size := weights.seek(0, 2) // 2), 2)
        weights.write(bytes(size))


def test_weights_that_change_are_an_error_before_they_are_loaded_and_nothing_after(roberta, tmp_path):
    folder = shutil.copytree(roberta, tmp_path / "model")
    system, scorer = named_system("mlm", ModelChoices(model=str(folder))), Scorer(weights.opened, FP32)
    answers = scorer.answer(system, questions()[:4])
    with pytest.raises(RecamError, match="changed while the job ran"), weights.opened(system.models[0]):
        write_over(folder)
    assert scorer.answer(system, questions()[:4]) == answers
    with pytest.raises(RecamError, match="changed while the job ran"):
        Scorer(weights.opened, FP32).answer(system, questions()[:4])


def test_a_summarizer_that_has_changed_adds_nothing_to_the_cache(roberta, pegasus, tmp_path):
    folder = shutil.copytree(pegasus, tmp_path / "summarizer")
    system = named_system("mlm", ModelChoices(model=str(roberta), context="summary", summarizer=str(folder)))
    scorer = Scorer(weights.opened, FP32, partial(SummaryCache, f"{tmp_path}/cache"))
    write_over(folder)
    with pytest.raises(RecamError, match="summarizer changed while the job ran"):
        scorer.answer(system, questions()[:2])
    scorer.save_summaries()
    assert not files.walk(f"{tmp_path}/cache")


def test_a_model_in_s3_is_downloaded_once(roberta, bucket):
    model = weights.pin(upload(roberta, f"{bucket}/model"))
    folder = weights.fetch(model)
    assert (folder / "model.safetensors").read_bytes() == (roberta / "model.safetensors").read_bytes()
    files.delete_matching(model.name, ".*")
    assert weights.fetch(model) == folder


def test_a_known_hub_model_keeps_its_revision():
    known = ModelRef(name="someone/model", revision="abc", on_hub=True)
    assert weights.pin("someone/model", [known]) == known


def test_a_hub_model_is_pinned_at_the_revision_in_its_name(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").touch()
    config, snapshot = mock.Mock(return_value="snapshots/abc/config.json"), mock.Mock(return_value=tmp_path)
    monkeypatch.setattr(weights.hub, "hf_hub_download", config)
    monkeypatch.setattr(weights.hub, "snapshot_download", snapshot)
    model = weights.pin("someone/model@v1.0", [ModelRef(name="someone/model", revision="newest", on_hub=True)])
    config.assert_called_once_with("someone/model", "config.json", revision="v1.0")
    assert weights.fetch(model) == tmp_path and model.revision == snapshot.call_args.kwargs["revision"] == "abc"
    assert snapshot.call_args.args == ("someone/model",)


def test_a_model_that_cannot_be_had_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(weights.hub, "hf_hub_download", mock.Mock(side_effect=OSError("403 Forbidden")))
    with pytest.raises(UsageError, match=r"someone/model .* 403 Forbidden"):
        weights.pin("someone/model")
    with pytest.raises(UsageError, match=r"holds no config\.json"):
        weights.pin(str(tmp_path))


def test_a_hub_model_without_safetensors_is_fetched_in_torchs_format(tmp_path, monkeypatch):
    def download(name, revision, allow_patterns, ignore_patterns):
        if "pytorch_model*.bin" in allow_patterns:
            (tmp_path / "pytorch_model.bin").touch()
        return str(tmp_path)

    monkeypatch.setattr(weights.hub, "snapshot_download", download)
    assert (weights.fetch(ModelRef(name="someone/model", revision="abc", on_hub=True)) / "pytorch_model.bin").exists()
