"""Run the tutorial's commands on a cluster of a head without CPUs and two worker nodes, with everything in S3."""

import os
import re
import shlex
import shutil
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
from tests.helpers import ROOT, colour_rows, copy_checkout, free_port, read_json, read_predictions, upload, write_rows


@pytest.fixture(scope="module")
def nodes():
    small = {"num_gpus": 0, "object_store_memory": 100 << 20}
    dashboard = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": free_port()}
    nodes = Cluster()
    try:
        for number, resources in enumerate([{"num_cpus": 0, **dashboard}, {"num_cpus": 1}, {"num_cpus": 1}]):
            # A node deletes a job's folder before it unpacks it, so nodes must not share one.
            folder = f"node-{number}/runtime_resources"
            nodes.add_node(dashboard_agent_listen_port=free_port(), runtime_env_dir_name=folder, **resources, **small)
        yield nodes
    finally:
        nodes.shutdown()


def documented_commands():
    """Return the manual's commands that can run on one machine, in its order, and then the RayJob's."""
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("tutorial", "clusters"))
    blocks = re.findall(r"```(?:sh|crontab)\n(.*?)```", manual, re.DOTALL)
    lines = [line.removeprefix("0 2 * * * ") for line in "".join(blocks).replace("\\\n", "").splitlines()]
    entrypoint = yaml.safe_load((ROOT / "kuberay.yaml").read_text())["spec"]["entrypoint"]
    elsewhere = r"ray (up|dashboard|down)|docker|kubectl|(export )?[A-Z_]+=|\. \.|recam cluster"
    local = [line for line in lines if not re.match(elsewhere, line)]
    return [*local, f"ray job submit --working-dir ~/recam-job -- {entrypoint}"]


DEMO = """
import sys, recam.cli
from recam.core.presets import PRESETS, PresetValues
PRESETS["small"] = PresetValues(sys.argv.pop(1), sys.argv.pop(1), top_layers=1)
recam.cli.main("demo")
"""


def test_the_tutorial_goes_from_the_demo_to_nightly_jobs_on_s3(nodes, s3, bucket, roberta, pegasus, tmp_path):
    checkout = copy_checkout(tmp_path)
    shutil.copytree(roberta, checkout / "shipped-model")
    # So that the checkpoints, which go when training ends, can still be seen.
    s3.put_bucket_versioning(Bucket=bucket.removeprefix("s3://"), VersioningConfiguration={"Status": "Enabled"})
    # Tiny models can learn nothing from the sample.
    learnable = write_rows(f"{bucket}/colours.jsonl", colour_rows(61))
    write_rows(f"{bucket}/shards/subtask=colours/a.jsonl", colour_rows(40, seed=1))
    write_rows(checkout / "shipped/Task_2.jsonl", colour_rows(5, seed=2))
    summarizer = upload(pegasus, f"{bucket}/pegasus")
    more_flags = {
        "jobs/train.py": f" --train {learnable} --model shipped-model --summarizer {summarizer}"
        " --learning-rate 5e-3 --top-layers all --batch-size 4",
        "jobs/score.py": " shipped",
    }
    replacements = {
        "make demo": f"python -c {shlex.quote(DEMO)} {roberta} {pegasus}",
        "runs/demo/sample/corpus/night-2.jsonl": "runs/demo/sample/dev.jsonl",  # which has far fewer rows
        "s3://bucket": bucket,
        "https://s3.example.com": os.environ["AWS_ENDPOINT_URL"],
    }
    environment = os.environ | {"RAY_API_SERVER_ADDRESS": f"http://{nodes.head_node.webui_url}"}
    runs = []
    for command in documented_commands():
        for old, new in replacements.items():
            command = command.replace(old, new)
        command += "".join(flags for script, flags in more_flags.items() if script in command)
        runs.append(subprocess.run(command, shell=True, cwd=checkout, env=environment, capture_output=True, text=True))
        assert runs[-1].returncode == 0, command + runs[-1].stdout + runs[-1].stderr

    demo, log = runs[0], "".join(run.stdout for run in runs)
    assert "Rows: 270 withdrawn" in demo.stdout and "300 read, of which 300 needed no model" in demo.stdout
    assert "--fast read " in demo.stdout and "model-labelled" in demo.stdout
    assert demo.stdout.endswith("runs/demo/results/report.html\n")
    progress = ("Training mlm on", "mlm: ", "Shards to cut", "Scoring 30 rows on", "Scoring 270 rows on", "Waiting for")
    assert [line for line in demo.stderr.splitlines() if not line.startswith(progress) and " of " not in line] == []

    assert "on 2 CPU workers" in log and "top5: training helped" in log and "95% interval" in log
    written = s3.list_object_versions(Bucket=bucket.removeprefix("s3://"), Prefix="cascade/checkpoints/")["Versions"]
    assert any(version["Key"].endswith(".pt") for version in written)
    assert files.walk(f"{bucket}/cascade/checkpoints") == []
    metrics = read_json(f"{bucket}/results/metrics.json")
    assert metrics["rows"] == {"read": 91, "scored": 91, "rejected": 0, "reused": 91}
    assert list(metrics["subtasks"]) == ["1", "2", "colours", "news"]
    assert metrics["subtasks"]["colours"]["accuracy"] > 0.9
    assert "shipped/Task_2.jsonl" in {row["source"] for row in read_predictions(f"{bucket}/results")}
    records = [read_json(file.uri) for file in files.walk(f"{bucket}/results/history")]
    assert {record["status"] for record in records} == {"done"}, (Path.home() / "recam.log").read_text()
    assert [record["new"]["scored"] for record in records] == [75, 16, 0, 0]
    assert records[0]["submission_id"].startswith("raysubmit_")
    assert "New rows: 16 scored" in (Path.home() / "recam.log").read_text()
    page = (checkout / "tonight.html").read_text()
    assert "Subtask colours" in page and re.search(r"/cascade was trained from \S*shipped-model\.", page)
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
