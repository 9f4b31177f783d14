"""The folder history/ holds one small record for each run."""

import math
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from recam.core.environment import submission_id
from recam.core.errors import UsageError, describe_failure
from recam.core.formats import RESULTS_FORMAT_VERSION, HistoryDocument
from recam.storage import files
from recam.storage.documents import read_document, write_document

RECORD = r"\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8}\.json"
_TIME = "%Y%m%dT%H%M%S.%fZ"


class RunRecord:
    """A `RunRecord` writes one run's file in history/, whose name sorts after those of earlier runs.

    No other run writes that name, so it needs no lease.
    """

    def __init__(self, folder: str, **facts: Any) -> None:
        now, self._started = datetime.now(UTC), time.monotonic()
        self.id, self._folder = f"{now:{_TIME}}-{uuid.uuid4().hex[:8]}", folder
        self.content: dict[str, Any] = {
            "format_version": RESULTS_FORMAT_VERSION,
            "run": self.id,
            "started": now.isoformat(timespec="seconds"),
            "submission_id": submission_id(),
            **facts,
        }

    @property
    def is_written(self) -> bool:
        return "status" in self.content

    def end(self, error: BaseException | None, **facts: Any) -> None:
        """Write the record of a run that has ended, with its error if it failed."""
        if error:
            self.write(**describe_failure(error), **facts)
        else:
            self.write(status="done", error=None, exit_code=0, **facts)

    def write(self, status: str, **facts: Any) -> None:
        # The time is rounded down, so that a run never seems to end after one that followed it.
        seconds = math.floor((time.monotonic() - self._started) * 1000) / 1000
        self.content |= {"status": status, "seconds": seconds, **facts}
        write_document(self._uri, self.content)

    @cached_property
    def _uri(self) -> str:
        """Return the URI of this run's record in history/, whose name sorts after those of all earlier records.

        The name has the run's time, or a later one if an earlier run's clock was ahead.
        """
        name = f"{self.id}.json"
        last = max(map(files.basename, _record_uris(self._folder)), default="")
        if last > name:
            later = datetime.strptime(last.partition("-")[0], _TIME) + timedelta(microseconds=1)
            name = f"{later:{_TIME}}-{name.partition('-')[2]}"
        return files.join(self._folder, "history", name)


def latest_records(folder: str, count: int, known: Mapping[str, dict[str, Any]] = {}) -> dict[str, dict[str, Any]]:
    """Return the records of a folder's last `count` runs by file name, the oldest first.

    The records in `known` whose runs had ended are not read again. A record that cannot be read is left out, since
    nothing depends on it.
    """

    def read(uri: str) -> dict[str, Any] | None:
        if (record := known.get(files.basename(uri))) and record["status"] != "unfinished":
            return record
        with suppress(UsageError):
            return read_document(uri, HistoryDocument)
        return None

    uris = _record_uris(folder)[-count:]
    return {
        files.basename(uri): record for uri, record in zip(uris, files.in_parallel(read, uris), strict=True) if record
    }


def _record_uris(folder: str) -> list[str]:
    return [file.uri for file in files.matching(files.join(folder, "history"), RECORD)]
