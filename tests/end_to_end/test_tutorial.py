"""A real `ray job submit`, to a head without CPUs and two worker nodes, with everything in S3."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import ray
import yaml
from ray.cluster_utils import Cluster
from transformers import AutoTokenizer

from recam.cluster.failures import worker_errors
from recam.cluster.paths import shared_paths
from recam.core.errors import UsageError
from recam.storage import files
from tests.helpers import ROOT, colour_rows, copy_checkout, read_json, read_predictions, upload, write_rows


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


def documented_commands():
    """Those of the manual that can run on one machine, in its order, and then the RayJob's."""
    blocks = re.findall(r"```(?:sh|crontab)\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)
    lines = [line.removeprefix("0 2 * * * ") for line in "".join(blocks).replace("\\\n", "").splitlines()]
    entrypoint = yaml.safe_load((ROOT / "kuberay.yaml").read_text())["spec"]["entrypoint"]
    local = [line for line in lines if not re.match(r"ray (up|dashboard|down)|docker|kubectl|(export )?[A-Z_]+=", line)]
    return [*local, f"ray job submit --working-dir ~/recam-job -- {entrypoint}"]


def test_the_manuals_commands_train_and_score_from_and_to_s3(nodes, s3, bucket, roberta, pegasus, tmp_path):
    checkout = copy_checkout(tmp_path)
    shutil.copytree(roberta, checkout / "shipped-model")
    # So that the checkpoints, which go when training ends, can still be seen.
    s3.put_bucket_versioning(Bucket=bucket.removeprefix("s3://"), VersioningConfiguration={"Status": "Enabled"})
    write_rows(f"{bucket}/train/Task_1_a.jsonl", colour_rows(41))
    write_rows(f"{bucket}/shards/subtask=1/a.jsonl", colour_rows(40, seed=1))
    write_rows(checkout / "shipped/Task_2.jsonl", colour_rows(5, seed=2))
    summarizer = upload(pegasus, f"{bucket}/pegasus")
    more_flags = {
        "jobs/train.py": f" --model shipped-model --summarizer {summarizer} --learning-rate 5e-3",
        "jobs/score.py": " shipped",
    }
    environment = os.environ | {"RAY_API_SERVER_ADDRESS": f"http://{nodes.head_node.webui_url}"}
    log = ""
    for command in documented_commands():
        command = command.replace("s3://bucket", bucket).replace(
            "https://s3.example.com", os.environ["AWS_ENDPOINT_URL"]
        )
        command += "".join(flags for script, flags in more_flags.items() if script in command)
        finished = subprocess.run(
            command, shell=True, cwd=checkout, env=environment, capture_output=True, text=True, timeout=400
        )
        assert finished.returncode == 0, command + finished.stdout + finished.stderr
        log += finished.stdout

    assert "on 2 CPU workers" in log and "top5: training helped" in log and "95% interval" in log
    written = s3.list_object_versions(Bucket=bucket.removeprefix("s3://"), Prefix="cascade/checkpoints/")["Versions"]
    assert any(version["Key"].endswith(".pt") for version in written)
    assert files.walk(f"{bucket}/cascade/checkpoints") == []
    metrics = read_json(f"{bucket}/results/metrics.json")
    assert metrics["rows"] == {"read": 45, "scored": 45, "rejected": 0, "reused": 45}
    assert list(metrics["subtasks"]) == ["1", "2", "3-1"] and metrics["subtasks"]["1"]["accuracy"] > 0.9
    sources = {row["source"] for row in read_predictions(f"{bucket}/results")}
    assert sources == {f"{bucket}/shards/subtask=1/a.jsonl", "shipped/Task_2.jsonl"}
    assert [read_json(file.uri)["status"] for file in files.walk(f"{bucket}/results/history")] == ["done"] * 4
    assert "New rows: 0 scored" in (Path.home() / "recam.log").read_text()
    assert "Subtask 2, also 3-1" in (checkout / "tonight.html").read_text()
    assert AutoTokenizer.from_pretrained(Path.home() / "models/t5-small")("word").input_ids


def test_a_path_that_another_node_cannot_see_is_refused(nodes, tmp_path):
    with (
        ray.init(nodes.address),
        pytest.raises(UsageError, match=r"^The node .* cannot see .*absent\. Use an s3://"),
        worker_errors(),
        shared_paths([str(tmp_path)], [], [str(tmp_path / "absent")]),
    ):
        pass
    assert list(tmp_path.iterdir()) == []
