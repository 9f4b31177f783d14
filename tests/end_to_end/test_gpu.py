"""Both jobs through Ray on a GPU, with the defaults."""

import pytest
import torch

from tests.helpers import colour_rows, read_json, recam, write_rows

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("local_ray"),
]


def test_a_gpu_is_found_and_learns_and_scores(roberta, tmp_path):
    train, dev = (
        write_rows(tmp_path / "train.jsonl", colour_rows(60)),
        write_rows(tmp_path / "dev.jsonl", colour_rows(20, 1)),
    )
    recipe = ("--learning-rate", 3e-3, "--epochs", 3, "--json")
    trained = recam("train", "mlm", "--train", train, "--model", roberta, "--output", tmp_path / "mlm", *recipe).json
    scored = recam("score", dev, "--system", tmp_path / "mlm", "--output", tmp_path / "out", "--json").json
    assert scored["subtasks"]["unspecified"]["correct"] >= 18
    [hardware] = read_json(tmp_path / "out/run.json")["hardware"]
    assert trained["hardware"]["device"] == hardware["device"] == torch.cuda.get_device_name()
