"""The job around the workers, which a stand-in replaces: it always answers option 0, with confidence 0.75."""

import subprocess
import sys

import pytest

from recam.core.errors import RecamError
from recam.core.formats import Gates
from recam.core.gates import failed_gates
from recam.core.metrics import Counts
from recam.storage import files
from recam.storage.lease import leased
from tests.helpers import read_json, read_predictions, recam, write_rows
from tests.s3_server import error
from tests.stand_in import score_slices


def rows(right=0, wrong=0, bad=0, unlabelled=0):
    row = {"article": "", "question": "@placeholder", "options": ["a", "b"], "subtask": 1}
    return [{**row, "label": 0}] * right + [{**row, "label": 1}] * wrong + [{}] * bad + [row] * unlabelled


def history(folder):
    return [read_json(file.uri) for file in files.walk(f"{folder}/out/history")]


@pytest.fixture
def workers(monkeypatch):
    def replace(work):
        monkeypatch.setattr(
            "recam.scoring.pool.score_shards", lambda _, results, shared, *__: ([], work(results, shared))
        )

    replace(score_slices)
    return replace


@pytest.fixture
def nightly(tmp_path, roberta, workers):
    write_rows(tmp_path / "in/old.jsonl", rows(900, 100))
    command = ["nightly", tmp_path / "in", "--output", tmp_path / "out", "--model", roberta]
    assert recam(*command).code == 0
    return lambda *flags: recam(*command, *flags)


@pytest.mark.parametrize(
    ("tonight", "gate", "failure"),
    [
        (rows(7, 3), "--min-accuracy 0.7", None),
        (rows(7, 3), "--min-accuracy 71%", "accuracy 70.00% is below --min-accuracy 71.00%"),
        (rows(7, 3), "--max-drop 0.2", None),
        (rows(7, 3), "--max-drop 19%", "accuracy fell from 90.00% to 70.00%"),
        (rows(8, bad=2), "--max-rejected 2", None),
        (rows(8, bad=2), "--max-rejected 1", "2 of 10 rows were rejected"),
        (rows(8, bad=2), "--max-rejected 20%", None),
        (rows(8, bad=2), "--max-rejected 0.1", "past --max-rejected 10.00%"),
        (rows(bad=1), "--max-rejected 0", "1 of 1 rows"),
        (rows(unlabelled=5), "--min-accuracy 1 --max-drop 0", None),
        ([], "--min-accuracy 1 --max-drop 0 --max-rejected 0", None),
    ],
)
def test_gates_judge_the_new_rows_alone(nightly, tmp_path, tonight, gate, failure):
    write_rows(tmp_path / "in/new.jsonl", tonight)
    finished = nightly(*gate.split())
    assert finished.code == (3 if failure else 0) and (failure or "") in finished.err
    published = read_json(tmp_path / "out/metrics.json")["rows"]["read"]
    assert "New rows:" in finished.out and published == 1000 + (0 if failure else len(tonight))
    record = history(tmp_path)[-1]
    assert record["status"] == ("gate_failed" if failure else "done")
    assert record["new"]["scored"] + record["new"]["rejected"] == len(tonight)
    assert record["before"]["subtasks"]["1"] == {"scored": 1000, "labelled": 1000, "accuracy": 0.9, "confidence": 0.75}


def test_without_labels_the_drop_is_in_confidence_and_each_subtask_stands_alone():
    before, new = Counts(), Counts()
    for subtask, confidence in {"1": 0.6, "2": 1.0, "unseen": 0.1}.items():
        new.record(subtask, None, 0, confidence)
    for subtask in "12":
        before.record(subtask, 0, 0, 0.8)
    assert failed_gates(Gates(max_drop=0.1), new, before) == [
        "subtask 1: mean confidence fell from 80.00% to 60.00%, past --max-drop 10.00%",
        "subtask unseen: mean confidence fell from 80.00% to 10.00%, past --max-drop 10.00%",
    ]


def test_a_failed_run_is_recorded_and_its_rows_are_judged_by_the_next(nightly, workers, tmp_path):
    def die(results, shared):
        assert history(tmp_path)[-1]["status"] == "unfinished"
        score_slices(results, shared)
        raise RecamError("The cluster is gone.")

    write_rows(tmp_path / "in/new.jsonl", rows(wrong=10))
    workers(die)
    assert nightly("--min-accuracy", 0.5).code == 1
    assert nightly("--context", "none").code == 2
    assert nightly("--min-accuracy", 0.5).code == 3
    assert [record["status"] for record in history(tmp_path)] == ["done", "failed", "failed", "gate_failed"]
    assert history(tmp_path)[1]["error"] == "The cluster is gone"


def test_an_unreadable_file_fails_the_run_only_after_the_others_are_done(nightly, tmp_path):
    write_rows(tmp_path / "in/new.jsonl", rows(5))
    files.write(f"{tmp_path}/in/broken.jsonl.gz", b"plain")
    failed = nightly()
    assert failed.code == 2 and "broken.jsonl.gz cannot be read" in failed.err and "1,005 scored" in failed.out
    files.delete(f"{tmp_path}/in/broken.jsonl.gz")
    assert "unreadable" not in nightly("--json").json


def test_an_unreadable_file_does_not_hide_a_failed_gate(nightly, tmp_path):
    write_rows(tmp_path / "in/new.jsonl", rows(wrong=5))
    files.write(f"{tmp_path}/in/broken.jsonl.gz", b"plain")
    failed = nightly("--min-accuracy", 0.5)
    assert failed.code == 3 and "accuracy 0.00%" in failed.err and "broken.jsonl.gz cannot be read" in failed.err


def test_a_night_that_rejects_all_its_rows_fails_without_any_gate(nightly, tmp_path):
    write_rows(tmp_path / "in/new.jsonl", rows(bad=5))
    failed = nightly()
    assert failed.code == 2 and "No new row could be scored" in failed.err


def test_a_dry_run_says_what_would_happen_and_changes_nothing(nightly, tmp_path):
    for name in ("same", "gone"):
        write_rows(tmp_path / f"in/{name}.jsonl", [rows(1)[0] | {"article": name}])
    nightly()
    files.delete(f"{tmp_path}/in/gone.jsonl")
    new, old = (write_rows(tmp_path / f"in/{name}.jsonl", rows(2)) for name in ("new", "old"))
    before = files.walk(str(tmp_path))
    plan = nightly("--dry-run", "--json").json
    assert plan["shards"] == {
        "new": [new],
        "changed": [old],
        "unfinished": [],
        "finished": [f"{tmp_path}/in/same.jsonl"],
    }
    assert plan["to_read"] == {"shards": 2, "bytes": 2 * files.stat(new).size}
    assert f"vanished, results removed: {tmp_path}/in/gone.jsonl" in nightly("--dry-run", "--prune").out
    assert nightly("--dry-run", "--context", "none").code == 2
    assert "would all be replaced" in nightly("--dry-run", "--context", "none", "--overwrite", "--prune").out
    assert files.walk(str(tmp_path)) == before

    assert plan["lost"] == {old: 998}
    assert (
        "stay and count until --prune" in nightly("--max-lost", "100%").err
        and len(read_predictions(tmp_path / "out")) == 6
    )
    assert "are removed" in nightly("--prune").err and len(read_predictions(tmp_path / "out")) == 5


@pytest.mark.parametrize("command", ["score {rows}", "train mlm --train {rows} --holdout 0"])
def test_a_second_run_on_one_output_is_refused(tmp_path, roberta, monkeypatch, command):
    monkeypatch.setattr("recam.storage.lease.RENEW_SECONDS", 0.05)
    arguments = command.format(rows=write_rows(tmp_path / "a.jsonl", rows(5))).split()
    with leased(f"{tmp_path}/out"):
        refused = recam(*arguments, "--output", tmp_path / "out", "--model", roberta)
    assert refused.code == 2 and "is in use by process" in refused.err


def test_a_run_with_nothing_to_do_imports_neither_ray_nor_torch(nightly, tmp_path, roberta):
    command = ["-m", "recam", "score", tmp_path / "in", "--output", tmp_path / "out", "--model", roberta]
    finished = subprocess.run(
        [sys.executable, "-X", "importtime", *command], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "(1,000 reused)" in finished.stdout and imported.isdisjoint({"ray", "torch", "transformers"})


@pytest.mark.parametrize(
    ("fault", "message"),
    [("bucket", "NoSuchBucket"), ("keys", "does not accept the keys"), ("read-only", "AccessDenied")],
)
def test_storage_that_cannot_work_fails_before_any_worker_starts(moto, bucket, roberta, workers, fault, message):
    def intercept(request, answer):
        if fault == "keys":
            return error(403, "SignatureDoesNotMatch", request.headers["Authorization"])
        return error(403, "AccessDenied") if fault == "read-only" and request.method == "PUT" else answer()

    workers(lambda *_: pytest.fail("the workers started"))
    shard = write_rows(f"{bucket}/a.jsonl", rows(1))
    with moto.intercepting(intercept):
        failed = recam(
            "score", shard, "--output", f"{'s3://absent' if fault == 'bucket' else bucket}/out", "--model", roberta
        )
    assert failed.code == 2 and message in failed.err and "test-" not in failed.err.replace("pytest-", "")
