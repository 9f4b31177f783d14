import gc
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack
from functools import cache
from itertools import chain
from pathlib import Path
from unittest import mock

# Before Ray, boto3 or Transformers is imported: the tests talk to this machine and the model hub only.
HOME = Path(tempfile.mkdtemp(prefix="rc"))
(HOME / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"))
for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
    del os.environ[name]
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    S3_PORT = probe.getsockname()[1]
FORK_SERVER = Path(__file__).parent / "fork_server"
OTHER_S3 = os.environ.get("RECAM_S3_SERVER")  # the address of a real one, in place of moto
os.environ.update(
    HOME=str(HOME),
    PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    PYTHONPATH=os.pathsep.join(filter(None, [str(FORK_SERVER), os.environ.get("PYTHONPATH")])),
    FORK_SERVER=str(HOME / "fork-server"),
    XDG_CACHE_HOME=str(HOME / "cache"),
    RAY_TMPDIR=str(HOME),
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_AUTH_TOKEN=uuid.uuid4().hex,
    RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.2",
    RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",  # one process less to start
    # Ray's own metrics and events cost CPU time in every process.
    RAY_enable_metrics_collection="false",
    RAY_task_events_report_interval_ms="0",
    REPORTER_UPDATE_INTERVAL_MS="600000",
    GLOO_SOCKET_IFNAME=next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-key-id",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL=OTHER_S3 or f"http://127.0.0.1:{S3_PORT}",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    OMP_WAIT_POLICY="PASSIVE",  # test processes share the cores
)
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync = lambda descriptor: None  # no test cuts the power, and thousands of files would each wait for the disk

import boto3  # noqa: E402
import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

if not torch.cuda.is_available():  # before Triton is imported: its kernels then run in NumPy
    os.environ["TRITON_INTERPRET"] = "1"

from tests import tiny  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@cache
def fork_server():
    server = subprocess.Popen(
        [sys.executable, FORK_SERVER / "server.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert server.stdout.readline()
    return server


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("ray"):
        fork_server()


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def _publishing_starts_no_ray(request):
    """In a test without Ray, the driver does every step of publishing itself, however large."""
    if request.node.get_closest_marker("ray"):
        yield
        return
    with mock.patch.multiple("recam.scoring.workers", DRIVER_FILES=math.inf, DRIVER_BYTES=math.inf):
        yield


@pytest.fixture(scope="session")
def moto():
    if OTHER_S3:
        pytest.skip("it needs a server that can be made to fail")
    from tests.s3_server import S3Server  # moto is slow to import, and most tests do without it

    server = S3Server(S3_PORT)
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def s3(request):
    if not OTHER_S3:
        request.getfixturevalue("moto")
    return boto3.client("s3")


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket") + "/folder"


@pytest.fixture(scope="session")
def roberta(tmp_path_factory):
    return tiny.roberta(tmp_path_factory.mktemp("roberta"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def modernbert(tmp_path_factory):
    return tiny.modernbert(tmp_path_factory.mktemp("modernbert"))


@pytest.fixture(scope="session")
def electra(tmp_path_factory):
    return tiny.electra(tmp_path_factory.mktemp("electra"))


@pytest.fixture(scope="session")
def pegasus(tmp_path_factory):
    return tiny.pegasus(tmp_path_factory.mktemp("pegasus"))


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return tiny.t5(tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def vectors(tmp_path_factory):
    return tiny.vectors(tmp_path_factory.mktemp("vectors"))


@pytest.fixture(scope="session")
def recam_data():
    if "RECAM_DATA" not in os.environ:
        pytest.skip("RECAM_DATA does not name a folder with the ReCAM files")
    return Path(os.environ["RECAM_DATA"]).resolve()


@pytest.fixture(scope="session")
def real_s3():
    if not OTHER_S3:
        pytest.skip("RECAM_S3_SERVER names no real S3 server")


@pytest.fixture
def scored(roberta, monkeypatch):
    """Writes shards of `told` rows to FOLDER/in, and scores them without Ray. Gives FOLDER/out."""
    from tests.helpers import recam, write_rows
    from tests.stand_in import HARDWARE, as_told, score_slices

    def score(folder, shards, *flags, code=0, answer=as_told):
        def score_shards(_job, results, shared, *_):
            return [HARDWARE], score_slices(results, shared, answer)

        monkeypatch.setattr("recam.scoring.pool.score_shards", score_shards)
        for name, rows in shards.items():
            write_rows(f"{folder}/in/{name}", rows)
        finished = recam("nightly", f"{folder}/in", "--output", f"{folder}/out", "--model", roberta, *flags)
        assert finished.code == code, finished.err
        return f"{folder}/out"

    return score


@pytest.fixture
def corpus(folder, tmp_path_factory):
    from tests.stand_in import Corpus

    return Corpus(folder, tmp_path_factory.mktemp("models"))


@pytest.fixture
def local_corpus(tmp_path, tmp_path_factory):
    from tests.stand_in import Corpus

    return Corpus(str(tmp_path), tmp_path_factory.mktemp("models"))


def files_using(fixture, items):
    return {item.path for item in items if fixture in item.fixturenames}


@pytest.fixture(scope="session")
def ray_connection():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module", autouse=True)
def _ray_stops_where_it_is_not_used(request, ray_connection):
    """Stop the shared Ray before a test file that does not use `local_ray`. Files that do use it share one start."""
    if request.path not in files_using("local_ray", request.session.items):
        ray_connection.close()


@pytest.fixture(scope="module")
def local_ray(ray_connection):
    from recam.cluster import connection

    ray_connection.enter_context(connection.connected(verbose=False))


@pytest.fixture
def worker_in_process(monkeypatch):
    """Saves the start of Ray Data's and Ray Train's processes, in a test that is not about them."""

    def score(worker, arguments, groups, *_, **__):
        return chain.from_iterable(map(worker(*arguments).process, groups))

    monkeypatch.setattr("recam.scoring.rounds.on_actors", score)
    monkeypatch.setattr("recam.scoring.rounds.monitored", mock.MagicMock())
    monkeypatch.setattr("recam.cluster.actors.Watchdog", mock.MagicMock())  # it would end this process
    monkeypatch.setattr("recam.training.job.run_on_workers", lambda loop, config: loop(config))


def pytest_collection_modifyitems(items):
    """Mark the tests that need Ray or S3, and order the files: own Ray cluster first, then shared Ray, then no Ray."""
    for item in items:
        if {"local_ray", "nodes"} & set(item.fixturenames):
            item.add_marker("ray")
        if "s3" in item.fixturenames or getattr(item, "callspec", mock.Mock(params={})).params.get("folder") == "s3":
            item.add_marker("s3")
    with_ray = {item.path for item in items if item.get_closest_marker("ray")}
    with_local_ray = files_using("local_ray", items)
    items.sort(key=lambda item: (item.path not in with_ray, item.path in with_local_ray))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that torch, Transformers and Ray hold
