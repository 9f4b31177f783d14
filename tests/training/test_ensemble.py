import shutil
from unittest.mock import Mock

import pytest

import recam as library
from recam.cluster import connection
from recam.core.formats import Recipe
from recam.storage import files
from recam.training.splits import split
from tests.helpers import colour_rows, questions, read_predictions, read_rejections, recam, write_rows

TRAIN, DEV = colour_rows(60), colour_rows(20, seed=1)
TOO_LONG = {**DEV[0], "article": "Other.", "question": "ferry " * 200 + "@placeholder"}

pytestmark = pytest.mark.usefixtures("local_ray", "worker_in_process")


def test_an_ensemble_learns_on_unseen_rows_and_its_folder_needs_no_other(
    roberta, electra, tmp_path, bucket, monkeypatch
):
    train, dev = write_rows(tmp_path / "train.jsonl", TRAIN), write_rows(tmp_path / "dev.jsonl", [*DEV, TOO_LONG])
    weak, member, output = shutil.copytree(electra, tmp_path / "weak"), tmp_path / "member", f"{bucket}/ensemble"
    flags = ("--precision", "fp32", "--json")
    recipe = ("--loss", "options", "--learning-rate", 3e-3, "--epochs", 2, "--holdout", 0.3)
    assert recam("train", "mlm", "--train", train, "--model", roberta, "--output", member, *recipe, *flags).code == 0

    command = ("train", "ensemble", "--member", f"electra={weak}", "--member", member, "--output", output)
    seen = split(questions(TRAIN), [], Recipe(holdout=0.3)).train
    refused = recam(*command, "--train", write_rows(tmp_path / "seen.jsonl", [TRAIN[row.row] for row in seen]))
    assert refused.code == 2 and "were trained on every row" in refused.err
    by_name = ("train", "ensemble", "--train", tmp_path / "seen.jsonl", "--output", tmp_path / "out", "--member")
    assert "were trained on every row" in recam(*by_name, f"mlm={member}").err
    command += ("--train", train, "--dev", dev)
    trained = recam(*command, *flags).json
    assert trained["rows"] == {"train": 18, "seen_by_members": 42, "dev": 20, "also_in_dev": 0, "rejected": 1}
    assert [(row["source"], row["row"]) for row in read_rejections(output)] == [(dev, 20)]
    reported = trained["results"]["dev"]
    assert reported["members"][0]["correct"] < 12 and reported["ensemble"]["correct"] >= 18
    assert not files.walk(f"{output}/checkpoints")

    with monkeypatch.context() as patch:
        patch.delattr(connection, "connected")
        assert f"{reported['ensemble']['accuracy']:.2%}" in recam(*command, *flags[:2]).out
        assert "ask_below was 0.95, is 0.5" in recam(*command, *flags, "--ask-below", "50%").err
        nested = recam("train", "ensemble", "--member", output, "--train", dev, "--output", tmp_path / "nested")
        assert "is an ensemble itself" in nested.err
        assert "were trained on every row" in recam(*by_name, f"mlm={output}/members/2").err

    shutil.rmtree(member)
    shutil.rmtree(weak)
    scored = recam("score", dev, "--system", output, "--output", tmp_path / "scored", *flags).json
    assert scored["subtasks"]["unspecified"]["correct"] == reported["ensemble"]["correct"]
    assert (
        sum(row["decided_by"] == "ensemble" for row in read_predictions(tmp_path / "scored")) == reported["all_asked"]
    )
    assert recam("explain", dev, "--system", output, "--json").json["words"]


def test_a_member_that_can_read_no_row_gives_a_message_and_no_result(roberta, tmp_path):
    train = write_rows(tmp_path / "train.jsonl", [TOO_LONG])
    failed = recam("train", "ensemble", "--member", f"mlm={roberta}", "--train", train, "--output", tmp_path / "out")
    assert (failed.code, failed.out) == (2, "") and "the model takes" in failed.err


def test_the_best_preset_tunes_and_joins_on_separate_rows_and_resumes(roberta, tmp_path, monkeypatch):
    train, dev = write_rows(tmp_path / "train.jsonl", TRAIN + DEV[:2]), write_rows(tmp_path / "dev.jsonl", DEV)
    options = {"preset": "best", "train": train, "dev": dev, "output": tmp_path / "best", "model": roberta}
    options |= {"learning_rate": 3e-3, "epochs": 4, "precision": "fp32"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("recam.training.best.train_ensemble", Mock(side_effect=KeyboardInterrupt))
        library.train(**options)
    monkeypatch.delattr("recam.training.job.fit")
    trained = library.train(**options)
    assert trained["rows"] == {"train": 9, "seen_by_members": 51, "dev": 0, "also_in_dev": 2, "rejected": 0}
    stages = [member["stages"][0] for member in trained["system"]["ensemble"]["members"]]
    assert [(stage["context"], stage["max_tokens"]) for stage in stages] == [("passage", 128), ("windows", None)]
    assert not files.walk(f"{tmp_path}/best/checkpoints") and len(list(tmp_path.glob("best/**/*.safetensors"))) == 1

    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    assert "already trained" in recam("train", *flags).err
    assert "in_passage was True, is False" in recam("train", *flags, "--no-in-passage").err
    untrained, best = library.load(model=roberta), library.load(shutil.move(tmp_path / "best", tmp_path / "moved"))
    right = [sum(prediction.answer == "green" for prediction in system.predict(DEV)) for system in (untrained, best)]
    assert right[0] < 12 and right[1] >= 18
