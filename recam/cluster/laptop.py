"""`recam cluster` runs a Ray head that takes jobs and an S3 server, both on this machine's loopback address."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from huggingface_hub.constants import HF_HOME

from recam.cluster.offline import offline_variables
from recam.core.errors import RecamError, UsageError
from recam.storage.local_s3 import local_s3

_LOOPBACK = "127.0.0.1"
_OTHER_PORTS = ("--port", "--dashboard-agent-listen-port", "--ray-client-server-port")  # Ray's defaults are fixed
_START_SECONDS, _STOP_SECONDS = 120, 60


class LaptopCluster(NamedTuple):
    variables: dict[str, str]  # that a shell needs to use it
    head: subprocess.Popen


@contextmanager
def laptop_cluster(port: int, s3_port: int, verbose: bool) -> Iterator[LaptopCluster]:
    """Run a Ray head and an S3 server on loopback during the block, and yield a handle to that local cluster.

    The handle has the head's process, and the environment variables with which a client reaches both servers.
    """
    if port == s3_port:
        raise UsageError("Ray and the S3 server cannot share a port. Choose another --s3-port.")
    _require_free(port, "--port")
    _require_free(s3_port, "--s3-port")
    # A short name, since Ray makes its sockets below it.
    with local_s3(s3_port) as s3_variables, tempfile.TemporaryDirectory(prefix="rc") as home:
        environment = _environment_of_jobs(Path(home)) | s3_variables
        with _head(port, environment, home, verbose) as head:
            address = {"RAY_API_SERVER_ADDRESS": f"http://{_LOOPBACK}:{port}"}
            token = {name: environment[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
            yield LaptopCluster(s3_variables | address | token, head)


def _environment_of_jobs(home: Path) -> dict[str, str]:
    """Return the environment of Ray's head and its jobs, without the user's AWS variables, which lead to a real S3."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RAY_ADDRESS"))}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return (
        inherited
        | offline_variables(home)
        | {"HOME": str(home), "HF_HOME": HF_HOME, "PATH": path, "RAY_AUTH_MODE": "token"}
    )


@contextmanager
def _head(port: int, environment: dict[str, str], folder: str, verbose: bool) -> Iterator[subprocess.Popen]:
    ports = {flag: _free_port() for flag in _OTHER_PORTS} | {"--dashboard-port": port}
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--temp-dir={folder}"]
    command += [f"--node-ip-address={_LOOPBACK}", f"--dashboard-host={_LOOPBACK}", "--min-worker-port=0"]
    command += ["--max-worker-port=0", *(f"{flag}={number}" for flag, number in ports.items())]
    output = sys.__stderr__ if verbose else subprocess.DEVNULL
    # In a session of its own, Ctrl-C reaches it only from here.
    with subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True) as head:
        try:
            for number in (port, ports["--dashboard-agent-listen-port"]):
                _await_port(number, head)
            yield head
        finally:
            _end_with_descendants(head)


def _end_with_descendants(head: subprocess.Popen) -> None:
    """End Ray's head and all that it started, since Ray alone can leave its servers running."""
    # If the head has died, only their session tells its descendants. The number stays taken while one of them lives.
    descendants = [process for process in psutil.process_iter() if _session_of(process) == head.pid]
    try:
        if head.poll() is None:
            descendants += psutil.Process(head.pid).children(recursive=True)
            head.terminate()
            with suppress(subprocess.TimeoutExpired):
                head.wait(_STOP_SECONDS)
    finally:  # also after a second Ctrl-C
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _session_of(process: psutil.Process) -> int | None:
    with suppress(OSError):
        return os.getsid(process.pid)
    return None


def _await_port(port: int, head: subprocess.Popen) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while head.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((_LOOPBACK, port)):
            return
        time.sleep(0.2)
    raise RecamError("Ray's head has not started. Run the command again with --verbose to see why.")


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def _require_free(port: int, flag: str) -> None:
    try:
        socket.create_server((_LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"The port {port} cannot be used: {error}. Choose another {flag}.") from None
