import shutil
from collections import Counter

import pytest
import ray

import recam as library
from recam.cluster import connection
from recam.storage import files
from tests.helpers import (
    colour_rows,
    load_stage,
    questions,
    read_json,
    read_predictions,
    read_rejections,
    recam,
    write_rows,
)
from tests.tiny import SAMPLE

FIRST = colour_rows(70)
SECOND = [{**row, "subtask": None, "label": None if index % 2 else row["label"]} for index, row in enumerate(SAMPLE)]
BAD = [{**FIRST[0], "question": "No gap."}, {**FIRST[0], "question": "ferry " * 200 + "@placeholder"}]

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.fixture(scope="module")
def command(roberta, tmp_path_factory):
    corpus = tmp_path_factory.mktemp("corpus")
    write_rows(corpus / "in/Task_1_a.jsonl", FIRST + BAD)
    write_rows(corpus / "in/subtask=2/b.jsonl", SECOND)
    return ["score", corpus / "in", "--output", corpus / "out", "--model", roberta, "--precision", "fp32"]


@pytest.fixture(scope="module")
def finished(command, local_ray):
    finished = recam(*command, "--workers", 2)
    assert finished.code == 0, finished.err
    return finished


def test_two_workers_give_each_row_the_models_own_answer(finished, command, roberta):
    stage = load_stage("mlm", roberta)
    rows = questions(FIRST) + questions(SECOND)
    for stored, row, answer in zip(read_predictions(command[3]), rows, stage.answer(stage.read(rows)), strict=True):
        assert stored["probabilities"] == pytest.approx(answer.probabilities, abs=1e-4)
        assert (stored["row"], stored["id"], stored["label"], stored["question"]) == (
            row.row,
            row.id,
            row.label,
            row.text,
        )
        assert (stored["answer"], stored["truncated"]) == (row.options[answer.prediction], answer.truncated)
    [hardware] = read_json(command[3] / "run.json")["hardware"]
    assert (hardware["workers"], hardware["precision"]) == (2, "fp32")


def test_metrics_count_the_predictions_and_are_printed(finished, command):
    metrics = read_json(command[3] / "metrics.json")
    correct = Counter(row["subtask"] for row in read_predictions(command[3]) if row["prediction"] == row["label"])
    assert (metrics["rows"]["read"], metrics["rows"]["scored"]) == (120, 118)
    for name, labelled in {"1": 70, "2": 24}.items():
        assert (metrics["subtasks"][name]["labelled"], metrics["subtasks"][name]["correct"]) == (
            labelled,
            correct[name],
        )
        assert f"{correct[name] / labelled:.2%}" in finished.out


@pytest.mark.usefixtures("worker_in_process")
def test_min_confidence_abstains_below_it_and_reports_on_the_rest(finished, command, tmp_path):
    plain = read_predictions(command[3])
    least = sum(sorted(max(row["probabilities"]) for row in plain)[59:61]) / 2
    assert "min_confidence was None" in recam(*command, "--min-confidence", least).err
    careful = recam(*command, "--output", tmp_path, "--min-confidence", least)
    expected = [row["prediction"] if max(row["probabilities"]) > least else None for row in plain]
    assert [row["prediction"] for row in read_predictions(tmp_path)] == expected
    kept = [choice == row["label"] for row, choice in zip(plain[:70], expected, strict=False) if choice is not None]
    answered = read_json(tmp_path / "metrics.json")["subtasks"]["1"]["answered"]
    assert (answered["coverage"], answered["correct"]) == (round(len(kept) / 70, 4), sum(kept))
    assert f"{answered['coverage']:.2%}" in careful.out


def test_bad_rows_are_listed_and_announced(finished, command):
    no_gap, too_long = read_rejections(command[3])
    assert (no_gap["row"], too_long["row"]) == (70, 71)
    assert "the model takes" in too_long["reason"]
    assert "2 of 120 rows were rejected" in finished.err


def test_a_rerun_needs_no_ray_even_if_the_weights_have_moved(finished, command, monkeypatch, roberta, tmp_path):
    command = [*command, "--model", shutil.copytree(roberta, tmp_path / "moved")]
    monkeypatch.delattr(connection, "connected")
    assert recam(*command, "--json").json["rows"] == {"read": 120, "scored": 118, "rejected": 2, "reused": 118}


def test_other_settings_are_refused_by_name(finished, command):
    refused = recam(*command, "--context", "none")
    assert refused.code == 2 and "context was passage, is none" in refused.err


def test_a_workers_error_is_one_line_and_spares_the_earlier_results(finished, command):
    failed = recam(*command, "--system", "classifier", "--context", "none", "--overwrite")
    assert failed.code == 2 and "lacks weights" in failed.err.splitlines()[-1] and "Traceback" not in failed.err
    assert len(read_predictions(command[3])) == 118 and files.stat(f"{command[3]}/metrics.json")


@pytest.mark.parametrize(("flag", "value", "message"), [("--workers", 9999, "at most"), ("--device", "gpu", "no GPU")])
def test_an_impossible_request_is_refused(command, tmp_path, flag, value, message):
    if value == "gpu" and ray.cluster_resources().get("GPU"):
        pytest.skip("this machine has a GPU")
    refused = recam(*command, "--output", tmp_path, flag, value)
    assert refused.code == 2 and message in refused.err


@pytest.mark.usefixtures("worker_in_process")
def test_a_run_that_scores_nothing_fails_and_says_why(roberta, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", FIRST[:2])
    failed = recam("score", rows, "--output", tmp_path / "out", "--model", roberta, "--system", "1=mlm")
    assert failed.code == 2 and "no --system is given for subtask unspecified" in failed.err


def test_a_users_dataset_gets_the_same_answers_and_keeps_its_rows_and_columns(finished, command, roberta):
    rows = [{**row, "summary": f"mine {number}", "place": number} for number, row in enumerate(FIRST + BAD)]
    dataset = ray.data.from_items(rows, override_num_blocks=3)
    with pytest.raises(library.UsageError, match="already has a column 'summary'"):
        library.score_dataset(dataset, model=roberta)
    added = library.score_dataset(dataset, model=roberta, precision="fp32", prefix="r_")
    got = sorted(added.map(lambda row: row).take_all(), key=lambda row: row["place"])
    assert [row["summary"] for row in got] == [row["summary"] for row in rows]
    assert [row["r_answer"] for row in got] == [row["answer"] for row in read_predictions(command[3])[:70]] + [None] * 2
    assert [row["r_rejected"] for row in got] == [None] * 70 + [row["reason"] for row in read_rejections(command[3])]


@pytest.mark.usefixtures("worker_in_process")
def test_the_python_function_is_the_job_and_a_failed_gate_raises(finished, command, roberta, tmp_path):
    with pytest.raises(library.GateError) as failure:
        library.score(command[1], tmp_path, model=roberta, precision="fp32", max_rejected=1)
    assert [hold["rows"] for hold in failure.value.result["held"]] == [120]
    assert library.score([command[1]], tmp_path, model=roberta, precision="fp32", accept=True)["rows"]["reused"] == 118
