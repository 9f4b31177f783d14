import shutil

import pytest

from recam.core.errors import UsageError
from tests.helpers import load_stage
from tests.tiny import POSITIONS


@pytest.mark.parametrize("architecture", ["roberta", "bert"])
def test_the_position_limit_allows_for_robertas_offset(request, architecture):
    assert load_stage("mlm", request.getfixturevalue(architecture)).model.position_limit == POSITIONS


def test_a_random_head_is_never_used_for_scoring(roberta):
    with pytest.raises(UsageError, match=r"lacks weights .* classifier\."):
        load_stage("classifier", roberta)


def test_a_summarizer_is_no_masked_lm(pegasus):
    with pytest.raises(UsageError, match=r"is no masked language model.*--summarizer"):
        load_stage("mlm", pegasus)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_damaged_folder_is_a_clear_error(roberta, tmp_path, name, damage):
    path = shutil.copytree(roberta, tmp_path / "model") / name
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UsageError, match=str(path.parent)):
        load_stage("mlm", path.parent)
