"""A Ray that recam starts, without the switches that the other tests set for it."""

import contextlib
import ipaddress
import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.helpers import colour_rows, write_rows

# Runs in every Python process of the job. It stops a contact before it is made, and leaves a note of it.
GUARD = """
import os, sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.environ["CONTACTS"], "a") as contacts:
            print(host, sys.argv[0], file=contacts)
        raise OSError("blocked by the test")

sys.addaudithook(guard)
open(os.environ["CONTACTS"], "a").close()
"""

DRIVER = """
import atexit, sys
from recam.cli import main

atexit.register(lambda: print("The driver imported Transformers:", "transformers" in sys.modules))
main()
"""

pytestmark = pytest.mark.ray


def addresses(process):
    """Where the job's processes listen, and what they are connected to."""
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                for connection in member.net_connections():
                    if address := connection.laddr if connection.status == "LISTEN" else connection.raddr:
                        yield address.ip.removeprefix("::ffff:"), member.name()


def test_it_listens_on_loopback_contacts_nothing_and_its_driver_needs_no_transformers(roberta, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    home = tmp_path / "home"
    home.mkdir()
    switches = ("RAY_", "REPORTER_", "GLOO_", "AWS_", "NCCL_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(switches)}
    environment |= {"HOME": home, "RAY_TMPDIR": os.environ["RAY_TMPDIR"]}
    environment |= {"PYTHONPATH": tmp_path, "CONTACTS": tmp_path / "contacts"}
    rows = write_rows(tmp_path / "rows.jsonl", colour_rows(10))
    command = ["train", "mlm", "--train", rows, "--model", roberta, "--output", tmp_path / "out", "--workers", "2"]

    seen = set()
    with (tmp_path / "log").open("w") as log:
        job = psutil.Popen(
            [sys.executable, "-c", DRIVER, *command], env=environment, stdout=log, stderr=subprocess.STDOUT
        )
        while job.poll() is None:
            seen.update(addresses(job))
            time.sleep(0.3)
    assert (tmp_path / "out/system.json").exists(), (tmp_path / "log").read_text()
    assert any("Train" in name for _, name in seen) and any(name == "raylet" for _, name in seen)
    assert {(ip, name) for ip, name in seen if not ipaddress.ip_address(ip).is_loopback} == set()
    assert (tmp_path / "contacts").read_text() == ""
    assert "The driver imported Transformers: False" in (tmp_path / "log").read_text()
    assert not (home / "ray_bootstrap_config.yaml").exists()


STRAGGLER = """
import threading, ray
from recam.cluster import connection

connection._STRAGGLER_SECONDS = 60
try:
    with connection.connected(verbose=False):
        straggler = threading.Timer(0.5, lambda: print("Ray is up:", ray.is_initialized()))
        straggler.start()
        raise KeyboardInterrupt
except KeyboardInterrupt:
    straggler.join()
    print("Ray is up:", ray.is_initialized())
"""


def test_a_stopped_job_keeps_ray_up_for_the_threads_that_it_started():
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    ended = subprocess.run([sys.executable, "-c", STRAGGLER], env=environment, capture_output=True, text=True)
    assert ended.stdout.splitlines() == ["Ray is up: True", "Ray is up: False"], ended.stderr
