"""Let one run at a time write an output folder, by conditional writes to a lease file.

Who holds the lease never depends on the time of day on any clock.
"""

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
    """`LeaseLost` says that another run has taken over the output folder."""


@dataclass(frozen=True)
class LeaseToken:
    """A `LeaseToken` lets a worker check that its run still holds the lease on the output folder."""

    uri: str
    run_id: str

    def confirm(self) -> str:
        """Return the lease file's version if this run still holds the lease, or else raise LeaseLost."""
        found = files.read_versioned(self.uri)
        if not found or _holder(found[0]).get("run") != self.run_id:
            raise LeaseLost(f"Another run has taken over {self.uri.rpartition('/')[0]}, so this one has stopped.")
        return found[1]


class Lease:
    """A `Lease` is one run's exclusive right to write a folder. It expires unless it is renewed."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.token = LeaseToken(files.join(folder, NAME), uuid.uuid4().hex)
        self.progress: dict[str, Any] = {}  # it goes out with each renewal
        self._renewals = 0
        self._safe_until = 0.0
        self._lock = threading.RLock()

    def acquire(self) -> None:
        """Take the lease that lets one run at a time write a folder, waiting out one that is no longer renewed.

        Raise UsageError if a living run holds it.
        """
        watched, since = None, 0.0
        while True:
            found = files.read_versioned(self.token.uri)
            holder = _holder(found[0]) if found else {}
            if found and _is_foreign(found[0]):
                raise ForeignFolder(f"{self.token.uri} was not written by recam. Move it, or choose another --output.")
            # The lease may be this run's already, if the response to a write was lost.
            held_by_other = found is not None and holder.get("run") != self.token.run_id
            if held_by_other and watched is None:
                log.info("Another run has %s. Waiting to see whether it is alive.", self._folder)
                watched, since = found, time.monotonic()
            elif held_by_other and found != watched:
                raise UsageError(
                    f"{self._folder} is in use by process {holder.get('process')} on {holder.get('host')}. "
                    "Wait for it to end, or choose another --output."
                )
            else:
                free = not held_by_other or time.monotonic() - since >= EXPIRY_SECONDS
                if free and self._write(found[1] if found else None):
                    return
            time.sleep(RENEW_SECONDS / 4)

    def renew(self) -> None:
        with self._lock:
            while not self._write(self.token.confirm()):
                time.sleep(RENEW_SECONDS / 4)

    def require(self) -> None:
        """Make sure that the lease is still held, renewing it if needed, or raise LeaseLost.

        Call it before each change to the folder. No other run can then take over for half the expiry time.
        """
        if time.monotonic() >= self._safe_until:
            self.renew()

    def release(self) -> None:
        with suppress(RecamError), s3.short_retries():  # it expires anyway
            self.token.confirm()
            self.require()
            files.delete(self.token.uri)

    def _write(self, version: str | None) -> bool:
        """Write the lease file if it still has `version`, and return whether it was written."""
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
    """Hold the lease on `folder` while the block runs, and renew it from a background thread.

    That thread calls `on_loss` if another run takes over, since the block may be waiting for a long slice.
    """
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
    """Return the content of the folder's lease file if a run is still renewing it, or else None.

    Use it only for display, since it trusts this machine's clock first.
    """
    uri, deadline = files.join(folder, NAME), time.monotonic() + 2 * RENEW_SECONDS
    first = files.read_versioned(uri)
    holder = _holder(first[0]) if first else {}
    if "run" not in holder:
        return None
    renewed = holder.get("renewed")
    if isinstance(renewed, float) and abs(time.time() - renewed) < 2 * RENEW_SECONDS:
        return holder
    while time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 8)
        if (now := files.read_versioned(uri)) != first:
            return _holder(now[0]) if now else None
    return None


def foreign_lease(folder: str) -> list[str]:
    """Return the URI of the folder's lease.json in a list if recam did not write that file, or else an empty list."""
    uri = files.join(folder, NAME)
    found = files.read_versioned(uri)
    return [uri] if found and _is_foreign(found[0]) else []


def _is_foreign(content: bytes) -> bool:
    return bool(content.strip()) and "run" not in _holder(content)


def _holder(content: bytes) -> dict[str, Any]:
    """Parse the content of a lease file. Return an empty dict if it is damaged."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}
