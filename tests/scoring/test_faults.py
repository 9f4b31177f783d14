"""Faults in real Ray processes, on a head and two worker nodes. Each run is compared with an unbroken one, in fp32."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import ray
import torch
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.cluster_utils import Cluster
from ray.data._internal.cluster_autoscaler import RateBasedClusterAutoscaler
from transformers import AutoModelForMaskedLM, AutoTokenizer

from recam.cluster import monitor, placement, supervision, worker
from recam.core import heartbeat
from recam.core.digests import digest
from recam.core.errors import TunedPathError
from recam.outputs import publication
from recam.outputs.history import RunRecord
from recam.scoring import dataset, pool, slice_tasks
from recam.scoring.worker import ScoringWorker
from recam.storage import files, lease
from recam.training import worker as training_worker
from tests.formats import compressed, delimited, json_lines, parquet, saved
from tests.helpers import colour_rows, read_json, read_predictions, read_rejections, recam, upload
from tests.s3_server import error

ODD_ROW = 40  # of a.jsonl; its passage alone holds the character "~"
ROWS = colour_rows(180)
ROWS[ODD_ROW]["article"] += "~"
SHARDS = {
    "a.jsonl": json_lines([*ROWS[:70], {"question": "No gap."}]),
    "b.csv.gz": compressed(delimited(ROWS[70:140]), "gzip"),
    "c.parquet": parquet(ROWS[140:]),
}
NODE = {"num_gpus": 0, "object_store_memory": 100 << 20, "include_log_monitor": False}


@pytest.fixture(scope="module")
def nodes():
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 6}
    nodes = Cluster()
    try:
        nodes.add_node(num_cpus=0, include_dashboard=False, _system_config=quick, **NODE)
        for _ in range(2):
            nodes.add_node(num_cpus=1, **NODE)
        with ray.init(nodes.address, log_to_driver=False):
            yield nodes
    finally:
        nodes.shutdown()


def command(folder, model):
    if not files.walk(f"{folder}/in"):
        for name, content in SHARDS.items():
            saved(folder, f"in/{name}", content)
    return [
        "score",
        f"{folder}/in",
        "--output",
        f"{folder}/out",
        "--model",
        str(model),
        "--precision",
        "fp32",
        "--json",
    ]


def outcome(folder):
    def short(rows):
        return [{**row, "source": files.basename(row["source"]), "run": None, "published_by": None} for row in rows]

    return short(read_predictions(f"{folder}/out")), short(read_rejections(f"{folder}/out"))


@pytest.fixture(scope="module")
def unbroken(nodes, roberta, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert recam(*command(folder, roberta)).json["rows"] == {"read": 181, "scored": 180, "rejected": 1, "reused": 0}
    return outcome(folder)


def assert_unbroken(folder, unbroken, odd_row_rejected_for=None):
    (predictions, rejections), (expected, expected_rejections) = outcome(folder), unbroken
    if odd_row_rejected_for:
        expected = expected[:ODD_ROW] + expected[ODD_ROW + 1 :]
        odd = rejections.pop(0)
        assert (odd["source"], odd["row"]) == ("a.jsonl", ODD_ROW) and odd_row_rejected_for in odd["reason"]
    assert predictions == [{**row, "probabilities": pytest.approx(row["probabilities"], abs=1e-4)} for row in expected]
    assert rejections == expected_rejections
    rows = read_json(f"{folder}/out/metrics.json")["rows"]
    assert (rows["read"], rows["scored"]) == (181, len(expected))


class Workers:
    """Puts faults into the workers, and notes each row that they finish scoring."""

    def __init__(self, monkeypatch, folder):
        self._monkeypatch, self._scored = monkeypatch, folder / "scored"

    def inject(self, at_start=lambda: None, before_scoring=lambda questions: None):
        scored = self._scored

        class Faulty(ScoringWorker):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                at_start()

            def _answer(self, questions):
                before_scoring(questions)
                outcomes = super()._answer(questions)
                with scored.open("a") as notes:
                    notes.write("".join(f"{question.text}\n" for question in questions))
                return outcomes

        self._monkeypatch.setattr(pool, "ScoringWorker", Faulty)

    def group_slices(self):
        """As for a GPU."""
        grouped = pool.grouped

        def on_gpus(tasks, placement, crashed):
            return grouped(tasks, replace(placement, use_gpu=True), crashed)

        self._monkeypatch.setattr(pool, "grouped", on_gpus)

    def rows_scored(self):
        return len(self._scored.read_text().splitlines()) if self._scored.exists() else 0


@pytest.fixture
def workers(monkeypatch, tmp_path, unbroken):
    return Workers(monkeypatch, tmp_path)


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_worker_killed_between_a_write_and_its_commit_and_short_of_memory(workers, unbroken, roberta, tmp_path):
    killed, halved = tmp_path / "killed", tmp_path / "halved"

    def at_start():
        from recam.models.roberta import Roberta

        commit, logits = Path.replace, Roberta.logits

        def die_once(draft, target):
            if "00001-of" in target.name and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return commit(draft, target)

        def in_little_memory(self, batch):
            if len(batch.inputs) > 5:
                halved.touch()
                torch.empty(1 << 58)
            return logits(self, batch)

        Path.replace, Roberta.logits = die_once, in_little_memory

    workers.inject(at_start)
    assert recam(*command(tmp_path, roberta), "--workers", 1).code == 0
    assert killed.exists() and halved.exists()
    assert_unbroken(tmp_path, unbroken)
    assert workers.rows_scored() <= 180 + 2 * 32
    assert [path.name for path in (tmp_path / "out").glob("*/.*")] == [".log.json.lock"]


def test_a_row_that_kills_its_process_is_rejected_alone_and_can_be_retried(workers, unbroken, roberta, tmp_path):
    deaths = tmp_path / "deaths"
    workers.group_slices()

    def before_scoring(questions):
        if any("~" in question.passage for question in questions):
            with deaths.open("a") as notes:
                print(len(questions), file=notes)
            os.kill(os.getpid(), signal.SIGKILL)

    workers.inject(before_scoring=before_scoring)
    assert recam(*command(tmp_path, roberta)).code == 0
    assert deaths.read_text().split() == ["64", "32", "1", "1"]
    assert_unbroken(tmp_path, unbroken, "crashed its worker 2 times when scored alone")

    workers.inject()
    before = workers.rows_scored()
    assert recam(*command(tmp_path, roberta), "--retry-rejected", "--workers", 1).json["rows"]["reused"] == 179
    assert workers.rows_scored() == before + 1
    assert read_json(files.walk(f"{tmp_path}/out/history")[-1].uri)["new"]["scored"] == 1
    assert_unbroken(tmp_path, unbroken)


@pytest.mark.usefixtures("worker_in_process")
def test_small_slices_are_scored_together_and_a_shard_that_changes_costs_only_itself(
    workers, unbroken, roberta, tmp_path
):
    sizes, arguments = [], [*command(tmp_path, roberta), "--workers", 1]
    extra = Path(saved(tmp_path, "in/d.jsonl", json_lines(ROWS[:30])).uri)
    workers.group_slices()
    workers.inject(lambda: extra.write_bytes(json_lines(ROWS[:9])), lambda questions: sizes.append(len(questions)))
    finished = recam(*arguments)
    assert finished.code == 2 and "d.jsonl cannot be read" in finished.err
    assert len(sizes) == 2 and sum(sizes) == 180
    assert_unbroken(tmp_path, unbroken)


@pytest.mark.usefixtures("worker_in_process")
def test_new_workers_go_on_without_a_tuned_path_that_spoilt_the_gpu(unbroken, roberta, tmp_path, monkeypatch):
    start, reason = worker.start_worker, "the tuned path for RoBERTa failed: an illegal memory access"

    def spoilt_if_tuned(hardware, placement, *others):
        if not placement.fallback:
            raise TunedPathError(reason)
        return start(hardware, placement, *others)

    for module in (worker, training_worker):
        monkeypatch.setattr(module, "start_worker", spoilt_if_tuned)
    scored = recam(*command(tmp_path, roberta))
    assert_unbroken(tmp_path, unbroken)
    trained = recam(
        "train", "mlm", "--train", tmp_path / "in/c.parquet", "--model", roberta, "--output", tmp_path / "mlm"
    )
    for finished in (scored, trained):
        assert finished.code == 0 and f"left the tuned path, since {reason}." in finished.err
    [hardware] = read_json(tmp_path / "out/run.json")["hardware"]
    assert hardware["fallback"] == read_json(tmp_path / "mlm/system.json")["hardware"]["fallback"] == reason
    assert reason in (tmp_path / "out/report.html").read_text()


def test_workers_that_fail_on_any_row_fail_the_run_and_reject_nothing(workers, roberta, tmp_path):
    def broken(self):
        raise ValueError("the driver is too old")

    workers.inject(lambda: setattr(ScoringWorker, "_scorer", property(broken)))
    failed = recam(*command(tmp_path, roberta), "--workers", 1)
    assert failed.code == 1 and "Workers keep failing" in failed.err and "the driver is too old" in failed.err
    assert not any(files.walk(f"{tmp_path}/out/{place}") for place in ("predictions", "slices", "rejected"))


def test_scores_that_are_not_finite_and_a_full_disk(workers, unbroken, roberta, tmp_path):
    spoilt = shutil.copytree(roberta, tmp_path / "model")
    model = AutoModelForMaskedLM.from_pretrained(roberta)
    # The output layer gets its own copy of the table, so that only inputs with that token are spoilt.
    model.config.tie_word_embeddings = False
    model.lm_head.decoder.weight = torch.nn.Parameter(model.lm_head.decoder.weight.clone())
    model.lm_head.decoder.bias = torch.nn.Parameter(model.lm_head.decoder.bias.clone())
    model.get_input_embeddings().weight.data[AutoTokenizer.from_pretrained(roberta).vocab["~"]] = torch.nan
    model.save_pretrained(spoilt)

    def at_start():
        writes, write = itertools.count(), Path.write_bytes

        def fill_up(path, content):
            if next(writes) >= 3:
                write(path, content[:99])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(path, content)

        Path.write_bytes = fill_up

    workers.inject(at_start)
    failed = recam(*command(tmp_path, spoilt), "--workers", 1)
    assert failed.code == 1 and "No space left on device. Free some space" in failed.err.splitlines()[-1]
    assert not files.stat(f"{tmp_path}/out/metrics.json")
    committed = sum(pq.read_metadata(path).num_rows for path in tmp_path.glob("out/slices/*.parquet"))

    workers.inject()
    assert recam(*command(tmp_path, spoilt), "--workers", 2).json["rows"]["reused"] == committed > 0
    assert_unbroken(tmp_path, unbroken, "not finite")


def test_s3_answers_503_and_is_away_for_a_while(workers, unbroken, moto, bucket, roberta):
    requests, commits, outages = itertools.count(), itertools.count(), []

    def go_away():
        moto.stop()
        time.sleep(4)
        moto.start()

    def intercept(request, answer):
        if next(requests) % 5 == 0:
            return error(503, "SlowDown")
        if request.method == "PUT" and "/slices/" in request.path and next(commits) == 2:
            outages.append(threading.Thread(target=go_away))
            outages[0].start()
        return answer()

    arguments = command(bucket, upload(roberta, f"{bucket}/model"))
    workers.inject()
    with moto.intercepting(intercept):
        finished = recam(*arguments, "--workers", 1, "--verbose")
    outages[0].join()
    assert finished.code == 0, finished.err
    assert_unbroken(bucket, unbroken)
    assert workers.rows_scored() == 180
    written = b"".join(files.read(file.uri) for file in files.walk(f"{bucket}/out")).decode("latin-1")
    for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN"):
        assert os.environ[key] not in written + finished.out + finished.err


KILLED_DRIVER = """
import os, signal, sys
from recam.cli import main
from recam.scoring import pool
from recam.storage import files, lease

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

lease.EXPIRY_SECONDS = 0.1
if sys.argv.pop(1) == "scoring":
    pool._SliceRounds._note = die
else:
    duplicate = files.duplicate
    files.duplicate = lambda *arguments: die(duplicate(*arguments))
main()
"""


def test_a_driver_killed_while_scoring_and_then_while_publishing(nodes, unbroken, roberta, tmp_path, monkeypatch):
    arguments = [*command(tmp_path, roberta), "--workers", "1"]
    saved(tmp_path, "in/a.jsonl", json_lines(ROWS[:3]))
    saved(tmp_path, "in/b.csv.gz", b"")
    assert recam(*arguments).json["rows"]["scored"] == 43
    earlier = outcome(tmp_path)
    for name in ("a.jsonl", "b.csv.gz"):
        saved(tmp_path, f"in/{name}", SHARDS[name])

    def killed_while(phase):
        driver = [sys.executable, "-c", KILLED_DRIVER, phase, *arguments]
        ended = subprocess.run(
            driver, env={**os.environ, "RAY_ADDRESS": nodes.address}, capture_output=True, timeout=300
        )
        assert ended.returncode == -signal.SIGKILL, ended.stderr

    killed_while("scoring")
    assert files.walk(f"{tmp_path}/out/slices") and outcome(tmp_path) == earlier
    killed_while("publishing")
    assert not files.stat(f"{tmp_path}/out/metrics.json")

    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    monkeypatch.delattr(pool, "score_shards")
    assert recam(*arguments).json["rows"]["reused"] == 180
    assert_unbroken(tmp_path, unbroken)


def test_workers_match_and_write_the_shards_and_one_of_them_dies(unbroken, roberta, tmp_path, monkeypatch):
    killed, arguments, write_version = tmp_path / "killed", command(tmp_path, roberta), publication.write_version

    def die_once(task, writer):
        if not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return write_version(task, writer)

    monkeypatch.setattr("recam.scoring.workers.DRIVER_FILES", 0)
    monkeypatch.setattr(publication, "write_version", die_once)
    assert recam(*arguments).code == 0 and killed.exists()
    assert_unbroken(tmp_path, unbroken)

    files.delete_matching(f"{tmp_path}/in", ".*")
    saved(tmp_path, "in/all.jsonl", json_lines(ROWS))
    assert recam(*arguments).json["rows"] == {"read": 180, "scored": 180, "rejected": 0, "reused": 180}


def test_a_shard_whose_planning_kills_its_worker_costs_only_itself(unbroken, roberta, tmp_path, monkeypatch):
    arguments, plan_shard = command(tmp_path, roberta), pool._plan_shard
    odd = saved(tmp_path, "in/d.jsonl", json_lines(colour_rows(3, seed=1))).uri

    def die_on_odd(work, context):
        if work.uri == odd:
            os.kill(os.getpid(), signal.SIGKILL)
        return plan_shard(work, context)

    RunRecord(f"{tmp_path}/out").write("unfinished")  # as the driver that the shard has killed leaves it
    monkeypatch.setattr(pool, "_plan_shard", die_on_odd)
    finished = recam(*arguments, "--workers", 1)
    assert finished.code == 2 and "d.jsonl cannot be read: it crashed its worker" in finished.err
    assert_unbroken(tmp_path, unbroken)


def test_a_second_system_makes_no_summary_again(workers, roberta, pegasus, tmp_path):
    flags = ["--context", "summary", "--summarizer", pegasus, "--summary-cache", tmp_path / "cache", "--workers", 1]
    first = command(tmp_path, roberta)
    first[1] += "/c.parquet"
    assert recam(*first, *flags).code == 0

    def at_start():
        from recam.models.summarize import summarizer

        del summarizer.SummaryModel

    workers.inject(at_start)
    reordered = saved(tmp_path, "other.jsonl", json_lines(ROWS[:139:-1]))
    second = ["score", reordered.uri, "--output", tmp_path / "second", "--model", roberta, "--system", "top5"]
    assert recam(*second, *flags, "--json").json["rows"]["scored"] == 40
    summaries = [[row["summary"] for row in read_predictions(tmp_path / name)] for name in ("out", "second")]
    assert all(summaries[0]) and summaries[0] == summaries[1][::-1]
    stored = sum(pq.read_metadata(file.uri).num_rows for file in files.walk(f"{tmp_path}/cache"))
    assert stored == len({row["article"] for row in ROWS[140:]})


def test_a_model_call_that_never_returns_costs_its_worker_and_a_slow_one_does_not(
    workers, unbroken, roberta, tmp_path, monkeypatch
):
    hung, slow = tmp_path / "hung", tmp_path / "slow"

    def at_start():
        with heartbeat.waiting("imports"):
            from recam.models.roberta import Roberta

        logits = Roberta.logits

        def hang_once_and_crawl_once(self, batch):
            if not hung.exists():
                hung.write_text(str(os.getpid()))
                time.sleep(3600)
            if not slow.exists():
                slow.touch()
                for _ in range(11):
                    time.sleep(1)
                    logits(self, batch)
            return logits(self, batch)

        Roberta.logits = hang_once_and_crawl_once

    monkeypatch.setattr(monitor, "STALL_SECONDS", 8)
    workers.inject(at_start)
    finished = recam(*command(tmp_path, roberta), "--workers", 1)
    assert finished.code == 0 and finished.err.count("made no progress") == 1, finished.err
    assert not psutil.pid_exists(int(hung.read_text()))
    assert_unbroken(tmp_path, unbroken)


def test_at_the_deadline_finished_work_is_kept_and_the_same_command_goes_on(
    workers, unbroken, roberta, tmp_path, monkeypatch, request
):
    timers, note = [], pool._SliceRounds._note

    class Timer(threading.Timer):
        def start(self):
            timers.append(self)

    def ring_at_the_first_commit(self, *arguments):
        note(self, *arguments)
        threading.Thread(target=timers[0].function, args=timers[0].args).start()

    arguments = [*command(tmp_path, roberta), "--workers", 1, "--deadline", "1h30m"]
    workers.inject(before_scoring=lambda questions: time.sleep(3600 * questions[0].source.endswith("c.parquet")))
    with monkeypatch.context() as patch:
        patch.setattr(supervision, "Timer", Timer)
        patch.setattr(pool._SliceRounds, "_note", ring_at_the_first_commit)
        stopped = recam(*arguments)
    assert timers[0].interval == 5400 and stopped.code == 1 and "--deadline of 1:30:00" in stopped.err
    [record] = files.walk(f"{tmp_path}/out/history")
    assert "--deadline" in read_json(record.uri)["error"] and not (tmp_path / "out/lease.json").exists()
    wait_until(lambda: ray.available_resources().get("CPU") == 2)  # the stuck worker has gone with the job

    request.getfixturevalue("worker_in_process")
    workers.inject()
    assert recam(*arguments).json["rows"]["reused"] > 0
    assert_unbroken(tmp_path, unbroken)


@contextmanager
def demand_noted(nodes, resource):
    """What the autoscaler sees, again and again: in use, awaited, and asked for in advance."""
    seen, done = [], threading.Event()

    def total(requests):
        groups = [group for request in requests for group in request.bundles_by_count]
        return sum(group.bundle.get(resource, 0) * group.count for group in groups)

    def watch():
        while not done.wait(0.1):
            status = get_cluster_status(nodes.gcs_address)
            used = sum(usage.used for usage in status.cluster_resource_usage if usage.resource_name == resource)
            demands = status.resource_demands
            awaited = total(demands.ray_task_actor_demand) + total(demands.placement_group_demand)
            seen.append((used, awaited, total(demands.cluster_constraint_demand)))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def test_one_worker_never_asks_for_more_however_many_shards_there_are(nodes, unbroken, roberta, tmp_path):
    for number in range(70):  # too many for the driver to plan or publish
        saved(tmp_path, f"in/{number}.jsonl", json_lines(ROWS[number : number + 1]))
    wait_until(lambda: ray.available_resources().get("CPU") == 2)
    with demand_noted(nodes, "CPU") as seen:
        assert recam(*command(tmp_path, roberta), "--workers", 1).json["rows"]["scored"] == 70
    used, awaited, in_advance = map(max, zip(*seen, strict=True))
    assert (used, in_advance) == (1, 0) and awaited <= 1
    assert sum(used + awaited > 1 for used, awaited, _ in seen) < len(seen) / 10  # the two figures lag a little


def test_a_users_dataset_asks_for_no_gpu_that_it_cannot_use(nodes, monkeypatch):
    class Slow(dataset._Worker):
        def __call__(self, block):
            time.sleep(0.3)
            return {"id": block["id"].to_numpy(), "gpus": [len(ray.get_gpu_ids())] * len(block)}

    defaults = RateBasedClusterAutoscaler.__init__.__kwdefaults__
    monkeypatch.setitem(defaults, "min_gap_between_autoscaling_requests_s", 0)
    # Ray Data passes its requests on to the cluster only now and then, so they are noted where it makes them.
    asked = []
    send = RateBasedClusterAutoscaler._send_resource_request

    def note(autoscaler, bundles):
        asked.append(sum(bundle.get("GPU", 0) for bundle in bundles))
        send(autoscaler, bundles)

    monkeypatch.setattr(RateBasedClusterAutoscaler, "_send_resource_request", note)
    config = dataset._Config(None, None, None, placement.Placement(1, 1, use_gpu=True), "")
    node = nodes.add_node(num_cpus=0, **NODE | {"num_gpus": 1})
    try:
        with demand_noted(nodes, "GPU") as seen:
            rows = dataset._on_workers(ray.data.range(12, override_num_blocks=12), Slow, config, 1).take_all()
            wait_until(lambda: seen[-1] == (0, 0, 0))
    finally:
        nodes.remove_node(node)
    assert sorted((row["id"], row["gpus"]) for row in rows) == [(number, 1) for number in range(12)]
    assert max(used for used, _, _ in seen) == 1 and max(asked) <= 1 and len(asked) > 1


@pytest.mark.parametrize("job", ["score", "train"])
def test_all_nodes_are_asked_for_at_once_and_not_awaited_for_ever(nodes, roberta, tmp_path, monkeypatch, job):
    arguments = command(tmp_path, roberta)
    if job == "train":
        arguments[:1] = ["train", "mlm", "--batch-size", 3, "--train"]
    monkeypatch.setattr(placement, "_largest_cluster", lambda: [placement.Node(8, 1)] * 8)
    monkeypatch.setattr(monitor, "LINE_SECONDS", 1)
    monkeypatch.setattr("recam.scoring.workers.DRIVER_FILES", 0)  # the nodes are to boot while shards are cut
    with demand_noted(nodes, "GPU") as seen:
        failed = recam(*arguments, "--workers", 3, "--max-wait", "20s" if job == "train" else "6s")
        wait_until(lambda: seen[-1] == (0, 0, 0))
    assert failed.code == 1 and "Waiting for nodes for 3 GPU workers" in failed.err and "--max-wait" in failed.err
    assert max(max(awaited, in_advance) for _, awaited, in_advance in seen) == 3
    assert not (tmp_path / "out/lease.json").exists()


def test_a_shard_whose_reading_kills_its_worker_costs_only_itself(workers, unbroken, roberta, tmp_path, monkeypatch):
    arguments = [*command(tmp_path, roberta), "--workers", 1]
    recam(*arguments)
    saved(tmp_path, "in/d.jsonl", json_lines(colour_rows(3, seed=1)))

    def at_start():
        from recam.scoring import worker

        worker.open_slice = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    workers.inject(at_start)
    finished = recam(*arguments)
    assert finished.code == 2 and "d.jsonl cannot be read: reading rows 0 to 2 crashed its worker" in finished.err
    assert_unbroken(tmp_path, unbroken)


@pytest.mark.usefixtures("worker_in_process")
def test_a_shard_that_vanishes_or_cannot_be_written_costs_only_itself(unbroken, roberta, tmp_path, monkeypatch):
    arguments, write, plan_shard = command(tmp_path, roberta), slice_tasks.write_slice, pool._plan_shard
    gone, odd = (saved(tmp_path, f"in/{name}.jsonl", json_lines(colour_rows(3, name))).uri for name in ("d", "e"))
    monkeypatch.setattr(pool, "_plan_shard", lambda *given: files.delete(gone) or plan_shard(*given))
    monkeypatch.setattr(slice_tasks, "write_slice", lambda *given: 1 / (digest(odd) not in given[0]) and write(*given))
    finished = recam(*arguments)
    assert finished.code == 2 and "d.jsonl cannot be read: it vanished" in finished.err
    assert "e.jsonl cannot be read: writing the results of rows 0 to 2 raised ZeroDivisionError" in finished.err
    assert_unbroken(tmp_path, unbroken)


def test_sigterm_stops_the_python_function_as_it_does_the_command(nodes, roberta, tmp_path):
    rows = saved(tmp_path, "rows.jsonl", json_lines(ROWS)).uri
    call = f"recam.train('mlm', train={rows!r}, output={str(tmp_path / 'out')!r}, model={str(roberta)!r}, epochs=999)"
    program = f"import recam\ntry:\n    {call}\nexcept KeyboardInterrupt:\n    print('stopped')"
    environment = {**os.environ, "RAY_ADDRESS": nodes.address}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, text=True) as job:
        wait_until(lambda: ray.available_resources().get("CPU", 0) < 2 and any(tmp_path.glob("out/*/*/train.rows")))
        job.terminate()
        assert job.communicate(timeout=100)[0].endswith("stopped\n") and job.returncode == 0
    assert not (tmp_path / "out/lease.json").exists()
    wait_until(lambda: ray.available_resources().get("CPU") == 2)


def test_a_node_is_removed_and_never_comes_back(nodes, workers, unbroken, roberta, tmp_path):
    doomed, busy = next(iter(nodes.worker_nodes)), tmp_path / "busy"
    doomed_id = doomed.node_id

    def before_scoring(questions):
        if ray.get_runtime_context().get_node_id() == doomed_id:
            busy.touch()
            time.sleep(300)
        while not busy.exists():
            time.sleep(0.1)

    remover = threading.Thread(
        target=lambda: (wait_until(busy.exists), nodes.remove_node(doomed, allow_graceful=False))
    )
    remover.start()
    workers.inject(before_scoring=before_scoring)
    finished = recam(*command(tmp_path, roberta), "--workers", 2)
    remover.join()
    assert finished.code == 0 and "unfinished. Trying again" in finished.err
    assert_unbroken(tmp_path, unbroken)
    assert workers.rows_scored() == 180
