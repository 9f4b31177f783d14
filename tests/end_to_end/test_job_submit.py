"""A real `ray job submit`, to a head without CPUs and two worker nodes, with everything in S3."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

from recam.engine.failures import worker_errors
from recam.engine.paths import shared_paths
from recam.errors import UsageError
from recam.store import files
from tests.helpers import ROOT, colour_rows, read_json, read_predictions, upload, write_rows


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def nodes():
    small = {"num_gpus": 0, "object_store_memory": 100 << 20}
    dashboard = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": free_port()}
    nodes = Cluster()
    try:
        nodes.add_node(num_cpus=0, dashboard_agent_listen_port=free_port(), **dashboard, **small)
        for _ in range(2):
            nodes.add_node(num_cpus=1, dashboard_agent_listen_port=free_port(), **small)
        yield nodes
    finally:
        nodes.shutdown()


def submit(nodes, checkout, *command):
    address = f"http://{nodes.head_node.webui_url}"
    submission = [
        Path(sys.executable).with_name("ray"),
        "job",
        "submit",
        "--address",
        address,
        "--working-dir",
        checkout,
    ]
    finished = subprocess.run(
        [*submission, "--", sys.executable, *command], capture_output=True, text=True, timeout=400
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_a_job_trains_and_scores_from_and_to_s3(nodes, s3, bucket, roberta, pegasus, tmp_path):
    for name in ("recam", "jobs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(roberta, tmp_path / "shipped-model")
    # So that the checkpoints, which go when training ends, can still be seen.
    s3.put_bucket_versioning(Bucket=bucket.removeprefix("s3://"), VersioningConfiguration={"Status": "Enabled"})
    write_rows(f"{bucket}/train/Task_1_a.jsonl", colour_rows(41))
    write_rows(f"{bucket}/corpus/subtask=1/a.jsonl", colour_rows(40, seed=1))
    write_rows(tmp_path / "data/Task_2_shipped.jsonl", colour_rows(5, seed=2))

    log = submit(
        *(nodes, tmp_path, "jobs/train.py", "cascade", "--train", f"{bucket}/train/", "--output", f"{bucket}/system"),
        *("--model", "shipped-model", "--summarizer", upload(pegasus, f"{bucket}/pegasus")),
        *("--learning-rate", "5e-3"),
    )
    assert "on 2 CPU workers" in log and "top5: training helped" in log
    written = s3.list_object_versions(Bucket=bucket.removeprefix("s3://"), Prefix="system/checkpoints/")["Versions"]
    assert any(version["Key"].endswith("state.pt") for version in written)
    assert files.walk(f"{bucket}/system/checkpoints") == []

    log = submit(
        *(nodes, tmp_path, "jobs/score.py", f"{bucket}/corpus/*/*.jsonl", "data"),
        *("--system", f"{bucket}/system", "--output", f"{bucket}/results/"),
    )
    metrics = read_json(f"{bucket}/results/metrics.json")
    assert metrics["rows"] == {"read": 45, "scored": 45, "rejected": 0, "reused": 0}
    assert list(metrics["subtasks"]) == ["1", "2", "3-1"] and metrics["subtasks"]["1"]["accuracy"] > 0.9
    assert "95% interval" in log
    sources = {row["source"] for row in read_predictions(f"{bucket}/results")}
    assert sources == {f"{bucket}/corpus/subtask=1/a.jsonl", "data/Task_2_shipped.jsonl"}

    log = submit(
        *(nodes, tmp_path, "jobs/nightly.py", f"{bucket}/corpus/*/*.jsonl"),
        *("--system", f"{bucket}/system", "--output", f"{bucket}/results/", "--prune", "--max-rejected", "0"),
    )
    assert "40 scored (40 reused)" in log and "New rows: 0 scored" in log
    assert len(files.walk(f"{bucket}/results/history")) == 2


def test_a_path_that_another_node_cannot_see_is_refused(nodes, tmp_path):
    with (
        ray.init(nodes.address),
        pytest.raises(UsageError, match=r"^The node .* cannot see .*absent\. Use an s3://"),
        worker_errors(),
        shared_paths([str(tmp_path)], [str(tmp_path / "absent")]),
    ):
        pass
    assert list(tmp_path.iterdir()) == []
