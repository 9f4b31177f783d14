"""history/: one small record for each run."""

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
    """A run's record. Its name is the run's alone, so it needs no lease, and names sort in the order of the runs."""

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
        self.write(**(describe_failure(error) if error else {"status": "done", "error": None, "exit_code": 0}), **facts)

    def write(self, status: str, **facts: Any) -> None:
        # Rounded down, so that a run never seems to end after one that followed it.
        seconds = math.floor((time.monotonic() - self._started) * 1000) / 1000
        self.content |= {"status": status, "seconds": seconds, **facts}
        write_document(self._uri, self.content)

    @cached_property
    def _uri(self) -> str:
        """The record is named after the run, unless that would sort before one from a clock that was ahead."""
        name = f"{self.id}.json"
        for last in map(files.basename, _record_uris(self._folder)[-1:]):
            if last > name:
                later = datetime.strptime(last.partition("-")[0], _TIME) + timedelta(microseconds=1)
                name = f"{later:{_TIME}}-{name.partition('-')[2]}"
        return files.join(self._folder, "history", name)


def latest_records(folder: str, count: int, known: Mapping[str, dict[str, Any]] = {}) -> dict[str, dict[str, Any]]:
    """Return the last records by file name, the oldest first. Those of `known` that had ended are not read again.

    A record that cannot be read is left out, since nothing depends on it.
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
