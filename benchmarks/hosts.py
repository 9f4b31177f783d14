"""Simulate several hosts on one machine, as network namespaces on a switch of their own. It needs root and iproute2.

No host has a route to anything but the others. Each has its own home and temporary folder, under the same path.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

INTERFACE = "eth0"


class Hosts:
    """`Hosts` is a set of named network namespaces, in which commands run as if on separate machines."""

    def __init__(self, names: Sequence[str], folder: Path, variables: Mapping[str, str]) -> None:
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, start=1)}
        self.home, self._folder, self._prefix = folder / "h", folder, f"recam-{uuid.uuid4().hex[:8]}"
        self._processes: list[subprocess.Popen] = []
        self._variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(self.home)),
            "GLOO_SOCKET_IFNAME": INTERFACE,
            **variables,
        }

    def folder_of(self, host: str) -> Path:
        """Return the folder on this machine that a host sees as its home."""
        return self._folder / host

    def start(self, host: str, *command: object, **streams: Any) -> subprocess.Popen:
        """Start a command on a host, and return its process."""
        mount = shlex.join(["mount", "--bind", str(self.folder_of(host)), str(self.home)])
        inside = ["ip", "netns", "exec", self._namespace(host), "sh", "-c", f'{mount} && exec "$@"', "sh"]
        process = subprocess.Popen([*inside, *map(str, command)], env=self._variables, text=True, **streams)
        self._processes.append(process)
        return process

    def run(self, host: str, *command: object) -> str:
        """Run a command on a host and return what it prints, or raise an error if it fails."""
        process = self.start(host, *command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate()
        if process.returncode:
            raise RuntimeError(f"{command} ended with {process.returncode} on {host}:\n{output}{errors}")
        return output

    def ip(self, host: str, command: str) -> None:
        """Run one command of `ip` in a host's namespace."""
        subprocess.run(["ip", "-netns", self._namespace(host), *command.split()], check=True)

    def kill_all_on(self, host: str) -> None:
        listed = subprocess.run(["ip", "netns", "pids", self._namespace(host)], capture_output=True, text=True)
        for pid in map(int, listed.stdout.split()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def create(self, cleanup: ExitStack) -> None:
        """Make the namespaces, their switch and their addresses, and register their removal with `cleanup`."""
        self.home.mkdir()
        cleanup.callback(lambda: [process.wait() for process in self._processes])
        for name in ("switch", *self.addresses):
            subprocess.run(["ip", "netns", "add", self._namespace(name)], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", self._namespace(name)])
            cleanup.callback(self.kill_all_on, name)
        self.ip("switch", "link add bridge0 up type bridge")
        for host, address in self.addresses.items():
            self.folder_of(host).mkdir()
            self.ip(host, f"link add {INTERFACE} type veth peer name to-{host} netns {self._namespace('switch')}")
            self.ip(host, f"address add {address}/24 dev {INTERFACE}")
            for interface in ("lo", INTERFACE):
                self.ip(host, f"link set {interface} up")
            self.ip("switch", f"link set to-{host} master bridge0 up")

    def plug(self, host: str, connected: bool) -> None:
        """Pull a host's cable at the switch, or put it back. Its processes go on, and their packets vanish."""
        self.ip("switch", f"link set to-{host} {'master bridge0' if connected else 'nomaster'}")

    def _namespace(self, host: str) -> str:
        return f"{self._prefix}-{host}"


@contextmanager
def hosts(names: Sequence[str], variables: Mapping[str, str] = {}) -> Iterator[Hosts]:
    """Make the hosts, whose processes get `variables` and few others. Afterwards end all that runs on them."""
    # A short name, since Ray makes its sockets below it.
    with tempfile.TemporaryDirectory(prefix="h") as folder, ExitStack() as cleanup:
        made = Hosts(names, Path(folder), variables)
        made.create(cleanup)
        yield made
