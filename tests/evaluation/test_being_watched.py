"""`recam status --check` and `--prometheus`, and the alert rules."""

import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from recam.core.errors import UsageError
from recam.outputs.history import RunRecord
from recam.storage import files, lease
from tests.helpers import ROOT, recam
from tests.stand_in import rows

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


def check(corpus, *flags):
    return recam("status", corpus.output, "--check", *flags).code


def gauges(corpus, *flags):
    printed = recam("status", corpus.output, "--prometheus", *flags)
    samples = [sample for family in text_string_to_metric_families(printed.out) for sample in family.samples]
    assert printed.code == 0 and {sample.labels["output"] for sample in samples} == {corpus.output}
    return {(sample.name.removeprefix("recam_"), sample.labels.get("subtask")): sample.value for sample in samples}


def test_the_check_has_each_nights_own_exit_code(corpus):
    assert check(corpus) == 1
    files.write(f"{corpus.input}/_SUCCESS", b"")
    assert corpus.run(code=4).code == check(corpus)
    corpus.write("a.jsonl", rows("a", 3))
    assert corpus.run().code == check(corpus)
    corpus.write("b.jsonl", rows("b", 3, label=1))
    assert corpus.run("--min-accuracy", 1, code=3).code == check(corpus)
    corpus.rollback()
    assert check(corpus) == 3
    files.write(f"{corpus.input}/c.parquet", b"damaged")
    assert corpus.run("--accept", code=2).code == check(corpus)
    assert json.loads(recam("status", corpus.output, "--check", "--json").out)["exit_code"] == 2


def test_a_killed_run_fails_the_check_and_one_that_is_going_does_not(local_corpus):
    corpus = local_corpus
    corpus.write("a.jsonl", rows("a", 3))
    corpus.run()
    (record := RunRecord(corpus.output)).write("unfinished")
    with lease.leased(corpus.output) as held:
        held.progress = {"run": record.id}
        held.renew()
        assert check(corpus) == 0 and gauges(corpus)["running", None] == 1
    killed = recam("status", corpus.output, "--check")
    assert killed.code == 1 and "it was killed" in killed.err


def test_a_run_that_was_refused_meanwhile_does_not_hide_the_one_that_had_the_folder(local_corpus):
    first, refused = RunRecord(local_corpus.output), RunRecord(local_corpus.output)
    first.write("unfinished")
    refused.end(UsageError("It is in use."))
    first.write("done", exit_code=0, error=None, seconds=5)
    assert check(local_corpus) == 0


def test_a_run_does_not_seem_to_end_later_than_it_did(local_corpus, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    record = RunRecord(local_corpus.output)
    monkeypatch.setattr(time, "monotonic", lambda: 0.0999)
    record.end(None)
    assert record.content["seconds"] == 0.099


def test_a_run_that_is_too_old_fails_the_check(local_corpus, monkeypatch):
    local_corpus.write("a.jsonl", rows("a", 3))
    local_corpus.run()
    later = time.time() + 30 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert (check(local_corpus), check(local_corpus, "--max-age", "31h")) == (1, 0)
    assert recam("status", local_corpus.output, "--max-age", "1h").code == 2


@pytest.fixture
def held(local_corpus):
    local_corpus.write("a.jsonl", [row | {"subtask": 'a"\nb'} for row in rows("a", 4)])
    local_corpus.run()
    local_corpus.write("b.jsonl", [*rows("b", 3, label=1), {}])
    local_corpus.run("--min-accuracy", 1, code=3)
    return local_corpus


def test_the_gauges_tell_the_published_rows_from_the_last_runs(held):
    record = held.record() | {"seconds": 1800, "work": {"rows": 900, "workers": 4, "seconds": {}}}
    files.write(files.walk(f"{held.output}/history")[-1].uri, json.dumps(record).encode())
    shown = gauges(held, "--hourly-price", 1.5)
    of_folder = {"published_rows": 4, "held_rows": 4, "running": 0}
    of_run = {"exit_code": 3, "new_rows": 3, "rejected_rows": 1, "rows_per_second": 0.5, "cost": 3}
    expected = of_folder | {f"last_run_{name}": value for name, value in of_run.items()}
    assert {name: shown[name, None] for name in expected} == expected
    assert (shown["accuracy_ratio", 'a"\nb'], shown["last_run_accuracy_ratio", "unspecified"]) == (1, 0)
    assert shown["last_success_timestamp_seconds", None] == pytest.approx(time.time(), abs=600)


def test_the_rules_use_only_gauges_that_are_printed(held):
    used = set(re.findall(r"recam_(\w+)", (ROOT / "deploy/alerts.yml").read_text()))
    assert used and used <= {name for name, _ in gauges(held)}


@needs_promtool
def test_promtool_accepts_the_gauges_and_the_rules_fire_when_they_should(held):
    printed = recam("status", held.output, "--prometheus").out
    for command in (["check", "metrics"], ["test", "rules", Path(__file__).with_name("alerts_test.yml")]):
        run = subprocess.run(["promtool", *command], input=printed, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
