import os
import shutil
import signal
import time
from unittest import mock

import pytest
import torch
from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from recam.core import heartbeat
from recam.core.errors import RecamError
from recam.outputs.trained import logged_steps
from recam.training.loop import StageTraining
from recam.training.ray_train import train_system
from tests.helpers import colour_rows, read_json, read_predictions, read_rejections, recam, write_rows
from tests.s3_server import error

TRAIN, DEV = colour_rows(30), colour_rows(7, seed=1)

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    write_rows(folder / "Task_1_train.jsonl", [*TRAIN, *DEV[:2], {**TRAIN[0], "label": None}])
    write_rows(folder / "Task_2_dev.jsonl", DEV)
    return folder


@pytest.fixture(scope="module")
def train(folder, roberta, pegasus):
    # 27 rows in batches of 2 leave one worker without a row in the last step, and both evaluations are uneven.
    return lambda output, *flags: recam(
        *("train", "cascade", "--train", folder / "Task_1_train.jsonl", "--dev", folder / "Task_2_dev.jsonl"),
        *("--output", folder / output, "--model", roberta, "--summarizer", pegasus, "--learning-rate", 1e-3),
        *("--warmup", 0.2, "--schedule", "linear", "--weight-decay", 0.01, "--clip-norm", 1),
        *("--no-dropout", "--precision", "fp32", "--json", *flags),
    )


@pytest.fixture(scope="module")
def runs(train, local_ray):
    with mock.patch("recam.training.job.run_on_workers", lambda loop, config: loop(config)):
        alone = train("1", "--workers", 1)
    return {1: alone, 2: train("2", "--workers", 2)}


def weights(folder):
    classifier = AutoModelForSequenceClassification.from_pretrained(folder / "classifier")
    return {"top5": AutoModelForMaskedLM.from_pretrained(folder).state_dict(), "classifier": classifier.state_dict()}


def comparable(folder):
    """Return each stage's weights without the attention keys' biases, which differ between equal runs.

    Softmax ignores a key's bias, so its gradient is rounding noise, which Adam scales up to full steps.
    """
    return {
        stage: {name: weight for name, weight in state_dict.items() if not name.endswith("key.bias")}
        for stage, state_dict in weights(folder).items()
    }


def test_one_and_two_workers_reach_the_same_weights(runs, folder, roberta):
    one_worker, two_workers = runs[1].json, runs[2].json
    assert (one_worker["hardware"]["workers"], two_workers["hardware"]["workers"]) == (1, 2)
    alone, shared = comparable(folder / "1"), comparable(folder / "2")
    torch.testing.assert_close(alone, shared, atol=2e-4, rtol=0)
    start = AutoModelForMaskedLM.from_pretrained(roberta).lm_head.dense.weight
    assert (shared["top5"]["lm_head.dense.weight"] - start).abs().max() > 5e-3
    for first, second in zip(one_worker["stages"], two_workers["stages"], strict=True):
        assert first["evaluations"] == [pytest.approx(evaluation, abs=1e-3) for evaluation in second["evaluations"]]


def test_every_row_is_accounted_for(runs, folder):
    assert runs[2].json["rows"] == {"train": 27, "held_out": 3, "dev": 7, "also_in_dev": 2, "seen": 0, "rejected": 1}
    assert [row["row"] for row in read_rejections(folder / "2")] == [32]
    assert "top5: step 0 of 14, held-out accuracy" in runs[2].err
    assert "classifier: step 7 of 7, loss" in runs[2].err and "dev accuracy" in runs[2].err


@pytest.mark.usefixtures("worker_in_process")
def test_the_folder_describes_itself_wherever_it_is_moved(runs, folder, tmp_path):
    moved = shutil.copytree(folder / "2", tmp_path / "moved")
    assert AutoTokenizer.from_pretrained(moved).mask_token == "<mask>"
    rows = write_rows(tmp_path / "Task_2.jsonl", [*DEV, {**DEV[0], "options": ["unheard", "unseen"], "label": 0}])
    metrics = recam("score", rows, "--system", f"2={moved}", "--output", tmp_path / "out", "--json").json
    assert metrics["subtasks"]["3-1"] == metrics["subtasks"]["2"]
    last = read_predictions(tmp_path / "out")[-1]
    assert last["decided_by"] == "classifier" and last["summary"]
    stages = read_json(tmp_path / "out/run.json")["settings"]["systems"]["2"]["stages"]
    assert [stage["model"]["name"] for stage in stages] == [str(moved), str(moved / "classifier")]


@pytest.mark.usefixtures("worker_in_process")
def test_rows_that_a_model_was_trained_on_count_for_no_accuracy(runs, folder, tmp_path):
    rows, model = write_rows(tmp_path / "Task_1.jsonl", TRAIN + DEV), folder / "1"
    scored = recam("score", rows, "--model", model, "--output", tmp_path / "out", "--json")
    assert (scored.json["rows"]["seen"], scored.json["subtasks"]["1"]["labelled"]) == (27, 10)
    more = write_rows(tmp_path / "more.jsonl", colour_rows(8, seed=2))
    again = recam(
        "train", "mlm", "--model", model, "--train", more, "--dev", rows, "--output", tmp_path / "b", "--json"
    )
    assert (again.json["rows"]["seen"], again.json["rows"]["dev"]) == (27, 10) and "27 rows of --dev" in again.err


@pytest.mark.usefixtures("worker_in_process")
def test_the_accuracy_of_a_cascade_is_the_one_that_scoring_gives(runs, folder, tmp_path):
    flags = ("--system", folder / "2", "--output", tmp_path, "--precision", "fp32", "--json")
    scored = recam("score", folder / "Task_2_dev.jsonl", *flags).json["subtasks"]["2"]
    assert runs[2].json["accuracy"]["dev"] == scored["correct"] / 7


def test_each_stage_trains_its_own_layers(train, folder, roberta, monkeypatch):
    monkeypatch.setattr("recam.training.job.run_on_workers", lambda loop, config: loop(config))
    assert train("small", "--preset", "small", "--holdout", 0, "--workers", 1).code == 0
    start = AutoModelForMaskedLM.from_pretrained(roberta).state_dict()
    names = [f"roberta.encoder.layer.{layer}.output.dense.weight" for layer in range(3)]
    changed = {
        stage: [not torch.equal(state_dict[name], start[name]) for name in names]
        for stage, state_dict in weights(folder / "small").items()
    }
    assert changed == {"top5": [True, True, True], "classifier": [False, True, True]}


def test_the_same_command_is_done_already_and_another_is_refused(runs, train):
    again = train("2")
    assert again.json == runs[2].json and "already trained" in again.err
    refused = train("2", "--epochs", 2)
    assert refused.code == 2 and "recipe.epochs was 1, is 2" in refused.err


def test_a_run_on_one_worker_is_resumed_on_two_and_ends_alike(runs, train, folder, monkeypatch):
    def die_in_the_last_stage(self, number, batch):
        if (self._name, number) == ("classifier", 6):
            raise RecamError("The node is gone.")
        return take_step(self, number, batch)

    take_step = StageTraining._step
    with monkeypatch.context() as patch:
        patch.setattr(StageTraining, "_step", die_in_the_last_stage)
        patch.setattr("recam.training.job.run_on_workers", lambda loop, config: loop(config))
        assert train("died", "--workers", 1).code == 1
    resumed = train("died", "--workers", 2)
    assert "classifier: resuming after step 4" in resumed.err and "classifier: step 5 of 7" in resumed.err
    assert "top5: step" not in resumed.err and resumed.json["hardware"]["workers"] == 2
    torch.testing.assert_close(comparable(folder / "died"), comparable(folder / "1"), atol=2e-4, rtol=0)


def test_ray_train_leaves_ctrl_c_alone(runs):
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler  # Ray's exits with 0


def test_workers_that_die_as_they_start_get_a_few_tries(train, folder, tmp_path, monkeypatch):
    class Failing(Backend):
        def on_start(self, *_):
            with (tmp_path / "tries").open("a") as tries:
                tries.write("x")
            raise OSError("the driver is too old")

    class Config(TorchConfig):
        backend_cls = Failing

    for kind in ("TorchConfig", "_FileRendezvous"):
        monkeypatch.setattr(f"recam.training.ray_train.{kind}", lambda **_: Config())
    monkeypatch.setattr("recam.training.job._RESTARTS", 1)
    failed = train("never", "--workers", 1)
    assert failed.code == 1 and "Training failed 2 times" in failed.err and "the driver is too old" in failed.err
    assert (tmp_path / "tries").read_text() == "xx" and not (folder / "never/lease.json").exists()


def test_a_workers_error_is_one_line(train, pegasus):
    failed = train("failed", "--model", pegasus, "--workers", 1)
    assert failed.code == 2 and "is no masked language model" in failed.err.splitlines()[-1]


def test_a_killed_and_then_a_hung_worker_are_replaced_and_training_ends_where_it_would_have(
    runs, train, folder, monkeypatch
):
    killed, hung = folder / "was-killed", folder / "has-hung"

    def train_badly(config):
        from recam.training import loop

        take_step = loop.StageTraining._step

        def step(self, number, batch):
            if self._dist.rank == 1 and (self._name, number) == ("top5", 12) and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if self._dist.rank == 1 and (self._name, number) == ("classifier", 6) and not hung.exists():
                hung.touch()
                time.sleep(3600)
            return take_step(self, number, batch)

        loop.StageTraining._step = step
        return train_system(config)

    def import_and_train_badly(config):
        with heartbeat.waiting("imports"):
            import recam.training.worker  # noqa: F401
        return train_badly(config)

    monkeypatch.setattr("recam.training.job.train_system", import_and_train_badly)
    monkeypatch.setattr("recam.cluster.monitor.STALL_SECONDS", 8)
    resumed = train("killed", "--workers", 2)
    assert "top5: resuming after step 7" in resumed.err and "classifier: resuming after step 4" in resumed.err
    assert "made no progress" in resumed.err
    assert resumed.json["stages"] == runs[2].json["stages"]
    broken, whole = (
        [(line["stage"], line["step"], line.get("loss")) for line in logged_steps(str(folder / name))]
        for name in ("killed", "2")
    )
    assert broken == whole and len(whole) == 15 + 8
    torch.testing.assert_close(weights(folder / "killed"), weights(folder / "2"), atol=0, rtol=0)


def test_a_role_with_rights_to_one_prefix_trains(moto, bucket, roberta):
    rows, prefix, written = write_rows(f"{bucket}/team/rows.jsonl", TRAIN), f"{bucket[4:]}/team/", []

    def only_the_prefix(request, answer):
        path = f"{request.path.rstrip('/')}/{request.args['prefix']}" if "prefix" in request.args else request.path
        if request.method == "PUT":
            written.append(path)
        return answer() if path.startswith(prefix) else error(403, "AccessDenied")

    with moto.intercepting(only_the_prefix):
        finished = recam("train", "mlm", "--train", rows, "--model", roberta, "--output", f"{bucket}/team/mlm")
    assert finished.code == 0, finished.err
    assert any(path.endswith(".pt") for path in written) and all(path.startswith(prefix) for path in written)
