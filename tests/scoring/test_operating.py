"""What a nightly job tells of itself: status, records, JSON, samples and estimates."""

import itertools
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import recam as library
from recam.core import timings
from recam.scoring.run_progress import RunProgress
from recam.storage import files, lease
from tests.helpers import read_json, read_predictions, recam, write_rows
from tests.stand_in import HARDWARE, as_told, rows, score_slices, told


@pytest.fixture
def score(tmp_path, roberta, monkeypatch):
    """Each row takes a stand-in a millisecond, by its own account."""

    def score_shards(_job, results, shared, _caches, progress, *_):
        note = lambda questions: progress.add(len(questions), {"scoring": len(questions) / 1000})  # noqa: E731
        unreadable = score_slices(results, shared, committed=note)
        time.sleep(sum(progress.seconds.values()))
        return [HARDWARE], unreadable

    monkeypatch.setattr("recam.scoring.pool.score_shards", score_shards)
    return lambda *flags: recam("score", tmp_path / "in", "--output", tmp_path / "out", "--model", roberta, *flags)


def test_status_tells_of_the_runs_the_hold_and_the_system(corpus, monkeypatch):
    assert "holds no run" in recam("status", corpus.output).err
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"job_submission_id": "raysubmit_7"}}))
    corpus.write("a.jsonl", rows("a", 4))
    corpus.run()
    corpus.write("b.jsonl", rows("b", 2, label=1))
    corpus.run(stop_after=0)
    corpus.run("--min-accuracy", 0.5, code=3)
    status = library.status(corpus.output)
    assert [(run["status"], run["exit_code"], run["added_shards"]) for run in status["runs"]] == [
        ("gate_failed", 3, 0),
        ("failed", 1, 0),
        ("done", 0, 1),
    ]
    assert (status["runs"][0]["submission_id"], status["runs"][0]["inputs"]) == ("raysubmit_7", [corpus.input])
    assert status["running"] is None and status["system"] == status["runs"][0]["system"]
    shown = recam("status", corpus.output).out
    assert all(part in shown for part in ("No run is going", "The cluster is gone", "2 rows of", "/good, context"))


def test_status_tells_a_run_that_is_going_from_one_that_was_killed(local_corpus, monkeypatch):
    output = local_corpus.output
    local_corpus.write("a.jsonl", rows("a", 4))
    record = local_corpus.run("--json").json["night"]
    files.write(f"{output}/history/{record['run']}.json", json.dumps(record | {"status": "unfinished"}).encode())
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    with lease.leased(output) as held:
        RunProgress(held, record["run"]).show("scoring", 1000, 4000)
        held.renew()
        assert "scoring, 1,000 of 4,000 rows" in recam("status", output).out
        left = read_json(f"{output}/lease.json")
        with monkeypatch.context() as patch:
            clock = SimpleNamespace(**vars(time) | {"time": itertools.count(step=99.0).__next__})  # no two agree
            patch.setattr(lease, "time", clock)
            assert library.status(output)["runs"][0]["status"] == "running"
    files.write(f"{output}/lease.json", json.dumps(left | {"renewed": left["renewed"] - 60}).encode())
    status = library.status(output)
    assert (status["running"], status["runs"][0]["status"]) == (None, "killed")


def test_a_failure_prints_json_and_an_empty_night_is_no_wrong_path(local_corpus):
    def failure(code, *flags):
        printed = json.loads(local_corpus.run("--json", *flags, code=code).out)
        assert printed["exit_code"] == code and printed["error"]
        return printed["status"]

    assert failure(2) == failure(2, "--max-drop", 7) == failure(2, "--no-such-flag") == "failed"
    files.write(f"{local_corpus.input}/_SUCCESS", b"")
    assert failure(4) == local_corpus.record()["status"] == "no_input"
    local_corpus.write("empty.jsonl", [])
    assert failure(4) == "no_input"
    local_corpus.write("a.jsonl", rows("a", 2, label=1))
    assert failure(3, "--min-accuracy", 1) == "gate_failed"


@pytest.mark.slow
def test_a_sample_is_spread_over_the_corpus_and_apart_from_the_results(score, tmp_path):
    for number in range(40):
        write_rows(tmp_path / f"in/{number:02}.jsonl", rows(f"s{number}-", 50 if number else 1))
    tried = score("--limit", 100)
    sample = read_predictions(tmp_path / "out/sample")
    assert len(sample) == 100 and len({row["source"] for row in sample}) == 16 and "only a sample" in tried.out
    assert (
        not (tmp_path / "out/predictions").exists()
        and "only a sample" in recam("submission", tmp_path / "out/sample").err
    )
    assert score("--json").json["rows"] == {"read": 1951, "scored": 1951, "rejected": 0, "reused": 0}
    full = [file for file in files.walk(f"{tmp_path}/out") if "/sample/" not in file.uri]
    for limit, expected in ((7, 7), (1500, 1500), (9999, 1951)):
        other = score("--limit", limit, "--context", "none", "--overwrite", "--json").json
        assert (other["sample"], other["rows"]["read"]) == (limit, expected)
    assert [file for file in files.walk(f"{tmp_path}/out") if "/sample/" not in file.uri] == full
    assert "does not go with" in score("--limit", 7, "--prune").err


def test_a_dry_run_estimates_from_a_sample_or_the_earlier_runs(score, tmp_path):
    def estimate(*flags):
        return score("--dry-run", "--json", *flags).json["estimate"]

    for number in range(10, 50):
        write_rows(tmp_path / f"in/{number}.jsonl", rows(f"s{number}-", 20))
    assert estimate() == {"rows": pytest.approx(800, abs=1), "seconds": None, "workers": None, "cost": None}
    score("--limit", 50)
    one, four = estimate(), estimate("--workers", 4, "--hourly-price", 3600)
    assert one["seconds"] - four["seconds"] == pytest.approx(0.6, abs=0.11)
    assert four["cost"] == pytest.approx(4 * four["seconds"], abs=0.21)
    assert score("--json").json["seconds"]["scoring"] == 0.8
    write_rows(tmp_path / "in/10.jsonl", rows("s10-", 23))
    (tmp_path / "in/11.jsonl").rename(tmp_path / "in/moved.jsonl")
    assert "About 3 rows are new. At the earlier runs' pace" in score("--dry-run").out
    assert estimate("--context", "none", "--overwrite", "--prune")["seconds"] is None


def test_time_within_a_step_counts_once(monkeypatch):
    clock = iter(range(100))
    timings.take_seconds()
    monkeypatch.setattr(timings, "time", SimpleNamespace(perf_counter=lambda: next(clock) ** 2))
    with timings.timed("scoring"), timings.timed("tokenizing"), timings.UntimedLock():
        pass
    assert {step: spent for step, spent in timings.take_seconds().items() if spent} == {"scoring": 10, "tokenizing": 10}


@pytest.mark.parametrize(("truncated", "is_said"), [(1, False), (2, True)])
def test_a_run_says_when_many_passages_were_truncated(tmp_path, roberta, monkeypatch, truncated, is_said):
    def answer(question):
        return replace(as_told(question), truncated=question.row < truncated)

    monkeypatch.setattr("recam.scoring.pool.score_shards", lambda _, *run: ([], score_slices(*run[:2], answer)))
    finished = recam(
        "score", write_rows(tmp_path / "a.jsonl", [told()] * 10), "--output", tmp_path / "out", "--model", roberta
    )
    assert (
        ("of the 10 new passages (20%) were truncated" in finished.err)
        == is_said
        == ("--context windows" in finished.err)
    )


def test_compare_fails_only_if_b_is_significantly_worse(scored, tmp_path):
    def run(name, wrong, label=0):
        answer = lambda question: replace(as_told(question), prediction=int(question.row < wrong))  # noqa: E731
        return scored(tmp_path / name, {"a.jsonl": [told(label=label)] * 20}, answer=answer)

    good, near, bad, unlabelled = run("good", 0), run("near", 5), run("bad", 6), run("none", 0, None)
    codes = [
        recam("compare", *pair, "--fail-if-worse").code
        for pair in ((good, near), (bad, good), (good, bad), (unlabelled, unlabelled))
    ]
    assert codes == [0, 0, 3, 2] and recam("compare", good, bad).code == 0
    assert (
        json.loads(recam("compare", good, bad, "--fail-if-worse", "--json").out)["subtasks"]["unspecified"]["broken"]
        == 6
    )


def test_analyze_shows_passage_and_options_of_one_subtasks_mistakes(scored, tmp_path):
    shards = {
        f"{n}.jsonl": [told(1, sure=0.99, subtask="x"), told(1, sure=0.6 + n / 100, words=n, subtask="y")]
        for n in range(20)
    }
    results = scored(tmp_path, shards)
    analysis = recam("analyze", results, "--subtask", "y", "--show", 2, "--passages", "--json").json
    assert list(analysis["subtasks"]) == ["y"]
    assert [row["passage"] for row in analysis["mistakes"]] == [shards[f"{n}.jsonl"][1]["article"] for n in (19, 18)]
    shown = recam("analyze", results, "--subtask", "y", "--passages").out
    assert "word word\n  Question: A @placeholder.\n  Options: a, b." in shown
    assert "Choose from x, y" in recam("analyze", results, "--subtask", "z").err


def test_the_version():
    assert recam("--version").out == f"recam {library.__version__}\n"
