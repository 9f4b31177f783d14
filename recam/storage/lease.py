"""One run at a time on an output folder, by conditional writes. Who holds it never depends on a clock's time."""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from recam.core.errors import ForeignFolder, RecamError, UsageError
from recam.core.formats import FORMAT_VERSION
from recam.storage import files, s3

NAME = "lease.json"
RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 20.0

log = logging.getLogger(__name__)


class LeaseLost(RecamError):
    pass


@dataclass(frozen=True)
class LeaseToken:
    """What a worker needs to ask whether its run still has the folder."""

    uri: str
    run_id: str

    def confirm(self) -> str:
        """Returns the lease's version."""
        found = files.read_versioned(self.uri)
        if not found or _holder(found[0]).get("run") != self.run_id:
            raise LeaseLost(f"Another run has taken over {self.uri.rpartition('/')[0]}, so this one has stopped.")
        return found[1]


class Lease:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.token = LeaseToken(files.join(folder, NAME), uuid.uuid4().hex)
        self.progress: dict[str, Any] = {}  # it goes out with each renewal
        self._renewals = 0
        self._safe_until = 0.0
        self._lock = threading.RLock()

    def acquire(self) -> None:
        watched, since = None, 0.0
        while True:
            found = files.read_versioned(self.token.uri)
            holder = _holder(found[0]) if found else {}
            if found and _is_foreign(found[0]):
                raise ForeignFolder(f"{self.token.uri} was not written by recam. Move it, or choose another --output.")
            ours = holder.get("run") == self.token.run_id  # a write whose answer was lost
            if found and not ours and watched is None:
                log.info("Another run has %s. Waiting to see whether it is alive.", self._folder)
                watched, since = found, time.monotonic()
            elif found and not ours and found != watched:
                raise UsageError(
                    f"{self._folder} is in use by process {holder.get('process')} on {holder.get('host')}. "
                    "Wait for it to end, or choose another --output."
                )
            else:
                free = not found or ours or time.monotonic() - since >= EXPIRY_SECONDS
                if free and self._write(found[1] if found else None):
                    return
            time.sleep(RENEW_SECONDS / 4)

    def renew(self) -> None:
        with self._lock:
            while not self._write(self.token.confirm()):
                time.sleep(RENEW_SECONDS / 4)

    def require(self) -> None:
        """Call before each change to the folder. After it, no other run can take over for half the expiry time."""
        if time.monotonic() >= self._safe_until:
            self.renew()

    def release(self) -> None:
        with suppress(RecamError), s3.short_retries():  # it expires anyway
            self.token.confirm()
            self.require()
            files.delete(self.token.uri)

    def _write(self, version: str | None) -> bool:
        self._renewals += 1
        holder = {"run": self.token.run_id, "host": socket.gethostname(), "process": os.getpid()}
        holder |= {"renewed": time.time(), "progress": dict(self.progress)}
        content = json.dumps({"format_version": FORMAT_VERSION, **holder, "renewals": self._renewals}).encode()
        sent = time.monotonic()
        if written := files.write_if(self.token.uri, content, version):
            self._safe_until = sent + EXPIRY_SECONDS / 2
        return written


@contextmanager
def leased(folder: str, on_loss: Callable[[LeaseLost], None] = lambda _: None) -> Iterator[Lease]:
    """Hold `folder`. `on_loss` is called from another thread, since the block may be waiting for a long slice."""
    lease, done = Lease(folder), threading.Event()
    with s3.short_retries():
        lease.acquire()

    def keep_renewing() -> None:
        while not done.wait(RENEW_SECONDS):
            try:
                lease.renew()
            except LeaseLost as loss:
                return on_loss(loss)
            except RecamError as error:
                log.debug("The lease was not renewed: %s", error)

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        done.set()
        renewer.join(EXPIRY_SECONDS / 2)
        if not renewer.is_alive():
            lease.release()


def living_holder(folder: str) -> dict[str, Any] | None:
    """The lease's content, if it is being renewed. For showing only, since it trusts this machine's clock first."""
    uri, deadline = files.join(folder, NAME), time.monotonic() + 2 * RENEW_SECONDS
    if not (first := files.read_versioned(uri)) or "run" not in (holder := _holder(first[0])):
        return None
    if isinstance(renewed := holder.get("renewed"), float) and abs(time.time() - renewed) < 2 * RENEW_SECONDS:
        return holder
    while time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 8)
        if (now := files.read_versioned(uri)) != first:
            return _holder(now[0]) if now else None
    return None


def foreign_lease(folder: str) -> list[str]:
    """The file that has the lease's name and is none, if there is one."""
    found = files.read_versioned(uri := files.join(folder, NAME))
    return [uri] if found and _is_foreign(found[0]) else []


def _is_foreign(content: bytes) -> bool:
    return bool(content.strip()) and "run" not in _holder(content)


def _holder(content: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}
