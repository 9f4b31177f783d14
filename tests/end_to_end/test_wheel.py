"""Test recam as pip installs it from a git URL, in an environment that cannot see the checkout."""

import os
import pty
import signal
import site
import subprocess
import sys
import sysconfig
from contextlib import suppress

import psutil
import pytest

from tests.helpers import colour_rows, copy_checkout, read_predictions, recam, write_rows

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Install recam's wheel in a new environment, and return that environment's bin folder.

    It borrows this environment's libraries, which saves minutes, but not its .pth files, which lead to the checkout.
    """
    folder = tmp_path_factory.mktemp("installed")
    checkout, environment = copy_checkout(folder), folder / "venv"
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm all"
    subprocess.run(commit, shell=True, cwd=checkout, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", f"git+{checkout.as_uri()}"], check=True)
    packages = environment / os.path.relpath(sysconfig.get_path("purelib"), sys.prefix)
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    assert all((packages / "recam" / name).exists() for name in ("py.typed", "sample/stories.jsonl"))
    return environment / "bin"


def group_of(process):
    with suppress(ProcessLookupError):
        return os.getpgid(process.pid)


@pytest.mark.usefixtures("worker_in_process")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_on_a_terminal_stops_cleanly_and_the_same_command_goes_on(installed, roberta, tmp_path, stop):
    for number in range(4):
        write_rows(tmp_path / f"in/{number}.jsonl", colour_rows(1000, number))
    command = ["score", tmp_path / "in", "--output", tmp_path / "out", "--model", roberta]
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    job = subprocess.Popen([installed / "recam", *command], stderr=terminal, env=environment, start_new_session=True)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:  # noqa: PTH123
        text = b""
        while b"a second" not in text:
            text += shown.read(1 << 16)
        started = psutil.Process(job.pid).children(recursive=True)
        reached = [process for process in started if group_of(process) == job.pid]
        os.killpg(job.pid, stop)  # as the terminal and `timeout` do
        with suppress(OSError):  # when the last process has let go of it
            while more := shown.read(1 << 16):
                text += more
    assert job.wait() == 130 and b"of 4,000 rows" in text and b"Traceback" not in text
    assert text.removesuffix(b"\x1b[0m").endswith(b"run the same command to go on.\r\n")
    assert not (tmp_path / "out/lease.json").exists()
    assert started and (not reached or sys.platform != "linux")  # else Ray's daemons race the job to its end
    rows = recam(*command, "--json").json["rows"]
    assert 0 < rows["reused"] < rows["scored"] == len(read_predictions(tmp_path / "out")) == 4000
