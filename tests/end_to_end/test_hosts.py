"""Jobs on a head without CPUs, two workers and SeaweedFS, each on a host of its own, while cables are pulled."""

import json
import os
import re
import subprocess
import time
import uuid

import pytest

from benchmarks.hosts import hosts
from tests.helpers import colour_rows

WEED = os.environ.get("RECAM_WEED")
pytestmark = pytest.mark.skipif(not WEED, reason="`make hosts-test` runs it, as root")

WORKERS, ROWS = ("one", "two"), 3000
VARIABLES = {
    "AWS_ENDPOINT_URL": "http://10.77.0.1:8333",
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": uuid.uuid4().hex,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # By default Ray takes over a minute to give a node up.
    "RAY_health_check_timeout_ms": "5000",
    "RAY_health_check_failure_threshold": "3",
}
IMPORTS = "import json, time, boto3, recam; from recam.storage import files"


class Cluster:
    def __init__(self, hosts):
        self.hosts, self._head = hosts, hosts.addresses["head"]

    def start_s3(self):
        keys = {"accessKey": VARIABLES["AWS_ACCESS_KEY_ID"], "secretKey": VARIABLES["AWS_SECRET_ACCESS_KEY"]}
        identities = {"identities": [{"name": "tests", "actions": ["Admin"], "credentials": [keys]}]}
        (self.hosts.folder_of("s3") / "keys.json").write_text(json.dumps(identities))
        home, quiet = self.hosts.home, {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        flags = [f"-dir={home}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-volume.max=100"]
        flags += ["-master.volumeSizeLimitMB=64", f"-filer.localSocket={home}/filer.sock", "-s3", "-s3.port.iceberg=0"]
        flags += [f"-s3.ip.bind={self.hosts.addresses['s3']}", f"-s3.localSocket={home}/s3.sock"]
        self.hosts.start("s3", WEED, "server", *flags, f"-s3.config={home}/keys.json", **quiet)

    def start_node(self, host):
        (self.hosts.folder_of(host) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        role = ["--head", "--num-cpus=0"] if host == "head" else [f"--address={self._head}:6379", "--num-cpus=1"]
        flags = [f"--node-ip-address={self.hosts.addresses[host]}", f"--object-store-memory={100 << 20}"]
        with (self.hosts.folder_of(host) / "start.log").open("w+") as log:  # its daemons would keep a pipe open
            code = self.hosts.start(host, "ray", "start", *role, *flags, stdout=log, stderr=log).wait()
            assert code == 0, log.seek(0) or log.read()

    def replace_node(self, host):
        self.hosts.kill_all_on(host)
        self.hosts.plug(host, connected=True)
        self.start_node(host)

    def python(self, code, host="head"):
        return self.hosts.run(host, "python", "-c", f"{IMPORTS}\n{code}")

    def submit(self, *command):
        job = ("ray", "job", "submit", "--address=http://127.0.0.1:8265", "--", "python", "-m", "recam", *command)
        return self.hosts.start("head", *job, "--deadline", "8m", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def await_file(self, folder, pattern, job):
        watcher = self.hosts.start(
            "s3", "python", "-c", f"{IMPORTS}\nwhile not files.matching({folder!r}, {pattern!r}): time.sleep(0.2)"
        )
        while watcher.poll() is None:
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.05)

    def published(self, output):
        code = f"print(json.dumps(recam.read_predictions({output!r}, columns=['id'])['id'].to_pylist()))"
        return sorted(json.loads(self.python(code)), key=int)


def ended(job, code=0):
    log = job.communicate()[0]
    assert job.returncode == code, log
    return log


@pytest.fixture(scope="module")
def cluster(roberta, tmp_path_factory):
    rows = [row | {"id": number} for number, row in enumerate(colour_rows(ROWS, seed=1))]
    local = tmp_path_factory.mktemp("upload")
    # There are too many shards for the driver to plan.
    contents = {f"shards-{first:04}.jsonl": rows[first : first + 40] for first in range(0, ROWS, 40)}
    for name, content in {**contents, "train.jsonl": colour_rows(400)}.items():
        (local / name).write_text("".join(json.dumps(row) + "\n" for row in content))
    with hosts(("s3", "head", *WORKERS), VARIABLES) as made:
        cluster = Cluster(made)
        cluster.start_s3()
        for host in ("head", *WORKERS):
            cluster.start_node(host)
        cluster.python(f"""
from recam.storage import s3
s3.request("s3://bucket", lambda client: client.create_bucket(Bucket="bucket"))
for folder, prefix in (({str(roberta)!r}, "start/"), ({str(local)!r}, "")):
    for file in files.walk(folder):
        files.copy(file.uri, "s3://bucket/" + prefix + files.basename(file.uri).replace("shards-", "shards/"))""")
        yield cluster


def test_training_on_both_workers_says_why_it_ends_without_one_and_then_goes_on(cluster):
    command = ["train", "mlm", "--train", "s3://bucket/train.jsonl", "--model", "s3://bucket/start", "--workers", 2]
    command += ["--output", "s3://bucket/mlm", "--learning-rate", 3e-3, "--epochs", 2, "--max-wait", "60s"]
    job = cluster.submit(*command)
    cluster.await_file("s3://bucket/mlm/checkpoints", r".*\.pt", job)
    cluster.hosts.plug("two", connected=False)
    try:
        assert re.search("Gave up after waiting .* for nodes for 2 CPU workers", ended(job, code=1))
    finally:
        cluster.replace_node("two")
    assert "resuming after step" in ended(cluster.submit(*command))
    system = json.loads(cluster.python("print(files.read('s3://bucket/mlm/system.json').decode())"))
    assert system["hardware"]["workers"] == 2 and system["accuracy"]["held_out"] > 0.9
    assert all(list(cluster.hosts.folder_of(host).glob(".cache/recam/models/*/config.json")) for host in WORKERS)


def test_scoring_ends_whole_without_a_worker_that_is_cut_off(cluster):
    job = cluster.submit("score", "s3://bucket/shards", "--model", "s3://bucket/start", "--output", "s3://bucket/a")
    cluster.await_file("s3://bucket/a/slices", r".*\.parquet", job)
    cluster.hosts.plug("one", connected=False)
    try:
        assert "on 2 CPU workers" in ended(job)
        assert cluster.published("s3://bucket/a") == list(map(str, range(ROWS)))
    finally:
        cluster.replace_node("one")


def test_a_driver_that_is_cut_off_from_s3_while_it_publishes_ends_whole(cluster):
    job = cluster.submit("score", "s3://bucket/shards", "--model", "s3://bucket/start", "--output", "s3://bucket/b")
    cluster.await_file("s3://bucket/b/data", r".*\.parquet", job)
    route = f"blackhole {cluster.hosts.addresses['s3']}"
    cluster.hosts.ip("head", f"route add {route}")
    time.sleep(25)  # longer than a lease lasts
    is_going = job.poll() is None
    cluster.hosts.ip("head", f"route delete {route}")
    assert "S3 does not answer" in ended(job) and is_going
    assert cluster.published("s3://bucket/b") == list(map(str, range(ROWS)))
