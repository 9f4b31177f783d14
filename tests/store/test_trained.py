import pytest

from recam.errors import UsageError
from recam.settings import Blend, Ensemble, Recipe, StageSpec, SystemSpec
from recam.store import files, trained
from tests.helpers import model_ref


def system(model):
    stage = StageSpec(name="mlm", model=model_ref(model), context="passage", max_tokens=None)
    return SystemSpec(name="mlm", stages=[stage], summarizer=None)


def publish(folder, spec, *names, **record):
    for name in names:
        files.write(f"{folder}/draft/{name}", b"{}")
    trained.publish(f"{folder}/draft", f"{folder}/out", {"system": spec.model_dump(mode="json"), **record}, [])
    files.delete_matching(f"{folder}/draft", ".*")


def test_a_replaced_system_leaves_no_model_that_opens_and_the_users_files_stay(folder):
    blend = Blend(weights=(1,), in_passage=0)
    ensemble = Ensemble(members=[system("start")], first_alone=blend, together=blend, ask_below=1)
    together = SystemSpec(name="ensemble", stages=(), summarizer=None, ensemble=ensemble)

    def left():
        return {file.uri.removeprefix(f"{folder}/out/") for file in files.walk(f"{folder}/out")} - {"system.json"}

    publish(folder, system("start"), "config.json", "model.safetensors", "members/1/notes.txt")
    publish(folder, together, "members/1/config.json", "members/1/model.safetensors")
    assert left() == {"members/1/config.json", "members/1/model.safetensors", "members/1/notes.txt"}
    with pytest.raises(UsageError, match="that training starts from"):
        trained.require_free(f"{folder}/out", [model_ref(f"{folder}/out/members/1")], overwrite=True)
    publish(folder, system("start"), "config.json")
    assert left() == {"config.json", "members/1/notes.txt"}


def test_a_description_from_before_a_setting_existed_counts_as_having_its_default(tmp_path):
    recipe = Recipe().model_dump(mode="json")
    publish(tmp_path, system("start"), recipe={name: value for name, value in recipe.items() if name != "loss"})
    assert trained.if_trained_so(f"{tmp_path}/out", {"recipe": recipe})
    with pytest.raises(UsageError, match="loss was vocabulary, is options"):
        trained.if_trained_so(f"{tmp_path}/out", {"recipe": {**recipe, "loss": "options"}})
