"""`recam cluster`, with a job that is submitted to it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
import pytest

from recam.cluster.laptop import _end_with_descendants
from tests.helpers import colour_rows, free_port, recam, write_rows


def rays_metrics(folder, own_ports, token):
    """Scrape the head as Prometheus would, until its agent has recam's gauges."""
    [group] = json.loads((Path(folder) / "prom_metrics_service_discovery.json").read_text())
    targets = [target for target in group["targets"] if int(target.rpartition(":")[2]) in own_ports]
    requests = [Request(f"http://{target}/metrics", headers={"Authorization": f"Bearer {token}"}) for target in targets]
    for _ in range(60):
        text = "".join(urlopen(request).read().decode() for request in requests)
        if "ray_recam_total" in text:
            break
        time.sleep(0.5)
    return text


@pytest.mark.ray
@pytest.mark.long
def test_it_takes_a_job_listens_on_loopback_alone_and_ends_what_it_started(roberta, tmp_path):
    def shell(command, code=0):
        run = subprocess.run(f"{exports}{command}", shell=True, cwd=tmp_path, env=fresh, capture_output=True, text=True)
        assert run.returncode == code, run.stdout + run.stderr
        return run.stdout

    dropped = ("AWS_ACCESS", "RAY_AUTH", "RAY_enable_metrics", "REPORTER_")
    fresh = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    command = [sys.executable, "-m", "recam", "cluster", "--port", str(free_port()), "--s3-port", str(free_port())]
    with subprocess.Popen(command, env=fresh, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            exports = "".join(cluster.stdout.readline() for _ in range(7))
            write_rows(tmp_path / "rows.jsonl", colour_rows(5))
            shell("recam data shard rows.jsonl --output s3://bucket/shards")
            job = f"python -m recam nightly s3://bucket/shards --model {roberta} --output s3://bucket/results"
            assert "5 scored" in shell(f"ray job submit -- {job}")
            assert "Published: 5 rows" in shell("recam status s3://bucket/results --check")
            shell("RAY_AUTH_TOKEN=wrong ray job list", code=1)
            family = [psutil.Process(cluster.pid), *psutil.Process(cluster.pid).children(recursive=True)]
            listening = set()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    listening |= {port.laddr for port in process.net_connections() if port.status == "LISTEN"}
            assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
            [folder] = [word.partition("=")[2] for word in family[1].cmdline() if word.startswith("--temp-dir")]
            metrics = rays_metrics(folder, {address.port for address in listening}, exports.split("=")[-1].strip())
            assert re.search(r'ray_recam_total\{.*output="s3://bucket/results".*\} 5', metrics)
        finally:
            cluster.send_signal(signal.SIGINT)
    _, alive = psutil.wait_procs(family, timeout=20)
    assert cluster.returncode == 0 and [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_what_a_dead_head_has_started_is_ended():
    command = ["sh", "-c", "sleep 600 & echo $!"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as head:
        orphan = psutil.Process(int(head.stdout.readline()))
        head.wait()
        _end_with_descendants(head)
    _, alive = psutil.wait_procs([orphan], timeout=5)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = recam("cluster", "--port", taken.getsockname()[1])
    assert refused.code == 2 and "Choose another --port" in refused.err
