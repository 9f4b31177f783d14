import errno
import itertools
import shutil
from unittest import mock

import pytest

from recam.core.errors import RecamError, UsageError
from recam.core.formats import Blend, Ensemble, Recipe, StageSpec, SystemSpec
from recam.outputs import trained
from recam.storage import files, weights
from tests.helpers import colour_rows, model_ref, recam, write_rows
from tests.stand_in import dying

MODEL = ("config.json", "model.safetensors", "trained-rows.keys")


def system(model):
    stage = StageSpec(name="mlm", model=model_ref(model), context="passage", max_tokens=None)
    return SystemSpec(name="mlm", stages=[stage], summarizer=None)


def publish(folder, spec, *names, content=b"{}", **record):
    draft = f"{folder}/out/checkpoints/{'0' * 16}/draft"
    files.delete_matching(draft, ".*")
    for name in names:
        files.write(f"{draft}/{name}", content)
    trained.publish(draft, f"{folder}/out", {"system": spec.model_dump(mode="json"), **record}, [], lambda: None)


def left(folder):
    found = {files.relative(file.uri, f"{folder}/out"): file for file in files.matching(f"{folder}/out", "[^.].*")}
    return {name: files.read(file.uri) for name, file in found.items() if name != "system.json"}


def test_a_replaced_system_leaves_none_of_its_files_and_the_users_stay(folder):
    blend = Blend(weights=(1,), in_passage=0)
    ensemble = Ensemble(members=[system("start")], first_alone=blend, together=blend, ask_below=1)
    together = SystemSpec(name="ensemble", stages=(), summarizer=None, ensemble=ensemble)
    users_files = {"members/1/notes.txt", "checkpoints/mine.json", "rejected/mine.jsonl"}
    for name in users_files:
        files.write(f"{folder}/out/{name}", b"mine")
    publish(folder, system("start"), *MODEL, "special_tokens_map.json")
    publish(folder, together, "members/1/config.json", "members/1/model.safetensors")
    assert left(folder).keys() == {"members/1/config.json", "members/1/model.safetensors", *users_files}
    with pytest.raises(UsageError, match="that training starts from"):
        trained.require_free(f"{folder}/out", [model_ref(f"{folder}/out/members/1")])
    publish(folder, system("start"), "config.json")
    assert left(folder).keys() == {"config.json", *users_files}


@pytest.mark.parametrize("name", ["model.safetensors", "classifier/config.json", "system.json"])
def test_training_replaces_no_model_of_the_users(tmp_path, roberta, name):
    rows = write_rows(tmp_path / "rows.jsonl", colour_rows(8))
    files.write(f"{tmp_path}/out/{name}", b"{}")
    before = files.walk(str(tmp_path))
    refused = recam("train", "mlm", "--model", roberta, "--train", rows, "--output", tmp_path / "out", "--overwrite")
    assert refused.code == 2 and name in refused.err and files.walk(str(tmp_path)) == before


def test_whenever_publishing_dies_the_old_system_or_the_new_opens(tmp_path):
    for changes in itertools.count():
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        publish(tmp_path, system("old"), *MODEL, "vocab.txt", content=b"old")
        with dying(changes) as process:
            try:
                publish(tmp_path, system("new"), *MODEL, content=b"new")
            except RecamError:
                assert process.died
        assert trained.open_system(f"{tmp_path}/out")
        now = {name: content for name, content in left(tmp_path).items() if "checkpoints" not in name}
        assert now in (dict.fromkeys((*MODEL, "vocab.txt"), b"old"), dict.fromkeys(MODEL, b"new"))
        if not process.died:
            break
    assert changes > 10


def test_a_full_disk_leaves_the_old_system(tmp_path):
    publish(tmp_path, system("old"), *MODEL, content=b"old")
    full = mock.patch("os.fsync", side_effect=[None] * len(MODEL) + [OSError(errno.ENOSPC, "No space left")] * 9)
    with full, pytest.raises(RecamError, match="Free some space"):
        publish(tmp_path, system("new"), *MODEL, content=b"new")
    assert trained.open_system(f"{tmp_path}/out") and left(tmp_path)["model.safetensors"] == b"old"


@pytest.mark.parametrize("place", ["", "classifier", "members/2", "members/2/classifier"])
def test_weights_that_are_not_what_training_wrote_are_refused(folder, place):
    publish(folder, system("start"), *(f"{place}/{name}".lstrip("/") for name in MODEL), content=b"12345678")
    model = files.join(folder, "out", place)
    files.write(f"{model}/notes.txt", b"These do not count.")
    assert (weights.fetch(weights.pin(model)) / "model.safetensors").read_bytes() == b"12345678"
    files.write(f"{model}/model.safetensors", b"123456\0\0")
    with pytest.raises(UsageError, match=f"{model}/model.safetensors is not what training wrote"):
        weights.fetch(weights.pin(model))
    files.delete(f"{model}/trained-rows.keys")
    with pytest.raises(UsageError, match="keys is missing"):
        trained.row_keys(model)


def test_a_description_from_before_a_setting_existed_counts_as_having_its_default(tmp_path):
    recipe = Recipe().model_dump(mode="json")
    earlier = {name: value for name, value in recipe.items() if name != "loss"}
    rows = dict.fromkeys(("train", "dev", "also_in_dev", "rejected", "held_out"), 0)
    stage = {"name": "mlm", "evaluations": [], "kept_step": 0, "helped": None}
    publish(tmp_path, system("start"), *MODEL, recipe=earlier, rows=rows, stages=[stage])
    assert trained.read_if_same_settings(f"{tmp_path}/out", {"recipe": recipe})
    with pytest.raises(UsageError, match="loss was vocabulary, is options"):
        trained.read_if_same_settings(f"{tmp_path}/out", {"recipe": {**recipe, "loss": "options"}})


def test_a_file_that_training_did_not_write_and_a_damaged_description_are_named(tmp_path):
    publish(tmp_path, system("start"), *MODEL)
    (tmp_path / "out/generation_config.json").write_text("{}")
    with pytest.raises(UsageError, match=r"generation_config\.json was not written by training\. Move it away"):
        weights.pin(f"{tmp_path}/out")
    (tmp_path / "out/system.json").write_text("")
    with pytest.raises(UsageError, match=r"system\.json is damaged"):
        weights.pin(f"{tmp_path}/out")


def test_an_ensemble_copies_only_its_members_own_files(tmp_path):
    for name in ("config.json", "model.safetensors", "notes.txt", "keys.json"):
        files.write(f"{tmp_path}/member/{name}", b"{}")
    blend = Blend(weights=(1,), in_passage=0)
    stage = system("").stages[0].model_copy(update={"model": weights.pin(f"{tmp_path}/member")})
    member = SystemSpec(name="mlm", stages=[stage], summarizer=None)
    ensemble = Ensemble(members=[member], first_alone=blend, together=blend, ask_below=1)
    trained.copy_members(
        SystemSpec(name="ensemble", stages=[], summarizer=None, ensemble=ensemble), f"{tmp_path}/draft"
    )
    assert sorted(files.basename(file.uri) for file in files.walk(f"{tmp_path}/draft")) == list(MODEL)
