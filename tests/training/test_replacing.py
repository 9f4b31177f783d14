"""Training never replaces a good system by one that cannot answer, and a rollback brings the one before back."""

import pytest

from recam.outputs import trained
from recam.storage import files, lease
from recam.training import job
from tests.helpers import colour_rows, recam, write_rows

pytestmark = pytest.mark.usefixtures("local_ray", "worker_in_process")


@pytest.fixture
def train(tmp_path, roberta):
    rows = write_rows(tmp_path / "Task_1.jsonl", colour_rows(12))
    flags = ("--train", rows, "--model", roberta, "--holdout", "25%", "--batch-size", 4, "--workers", 1)
    return lambda output, *more: recam("train", *more, "--output", output, *flags)


def contents(folder):
    return {file.uri: files.read(file.uri) for file in files.walk(str(folder)) if "/." not in file.uri}


@pytest.mark.parametrize("damage", ["deleted", "half zeroed"])
def test_a_finished_stage_that_was_damaged_while_it_waited_is_trained_again(train, tmp_path, damage):
    command = (tmp_path / "out", "cascade", "--context", "passage")
    assert train(*command, "--min-accuracy", 1).code == 3
    [weights] = tmp_path.glob("out/checkpoints/*/draft/model.safetensors")
    whole = weights.read_bytes()
    weights.unlink()
    if damage == "half zeroed":
        weights.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    again = train(*command)
    assert again.code == 0 and "top5: its trained files" in again.err
    assert (tmp_path / "out/model.safetensors").read_bytes() == whole


def test_a_model_whose_scores_are_not_finite_replaces_nothing(train, roberta, tmp_path):
    assert train(tmp_path / "out", "mlm").code == 0
    good = contents(tmp_path / "out")
    rows = ("--train", tmp_path / "Task_1.jsonl", "--model", roberta)
    failed = recam(
        "train",
        "mlm",
        *rows,
        "--output",
        tmp_path / "out",
        "--holdout",
        0,
        "--max-steps",
        1,
        "--learning-rate",
        1e12,
        "--overwrite",
    )
    assert failed.code == 1 and "not finite, so it replaces nothing" in failed.err
    assert contents(tmp_path / "out").items() >= good.items()


def test_a_rollback_brings_the_earlier_system_back_until_a_vacuum(train, folder):
    output = f"{folder}/out"
    assert train(output, "cascade", "--context", "passage").code == 0
    assert recam("rollback", output).code == 2
    first = contents(output)
    assert train(output, "mlm", "--overwrite").code == 0 and trained.open_system(output).name == "mlm"
    assert recam("rollback", output).code == 0
    assert contents(output) == first and trained.open_system(output).name == "cascade"
    assert train(output, "mlm", "--overwrite").code == 0
    assert recam("vacuum", output, "--json").json["files"] == len(first) + 1
    assert recam("rollback", output).code == 2 and trained.open_system(output).name == "mlm"


def test_best_holds_its_folder_while_it_tunes_and_passes_on_no_notice_of_its_steps(train, tmp_path, monkeypatch):
    holders, output, tune = [], tmp_path / "out", job.run_on_workers
    monkeypatch.setattr(
        job, "run_on_workers", lambda *given: holders.append(lease.living_holder(str(output))) or tune(*given)
    )
    finished = train(output, "--preset", "best", "--max-tokens", 16)
    assert finished.code == 0 and holders[0] and "truncated" not in finished.err
    assert not (output / "lease.json").exists()


def test_an_extension_without_a_step_is_refused(train, tmp_path):
    assert train(tmp_path / "out", "mlm", "--max-steps", 400).code == 0
    before = contents(tmp_path / "out")
    refused = train(tmp_path / "out", "mlm", "--extend", "--max-steps", 500)
    assert refused.code == 2 and "no step to take" in refused.err and contents(tmp_path / "out") == before
