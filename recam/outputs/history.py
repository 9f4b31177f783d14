"""history/: one small record for each run."""

import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from recam.core.environment import submission_id
from recam.core.errors import UsageError, describe_failure
from recam.core.formats import FORMAT_VERSION, HistoryDocument
from recam.storage import files
from recam.storage.documents import read_document, write_document

RECORD = r"\d{8}T[\d.]+Z-[0-9a-f]{8}\.json"


class RunRecord:
    """Its name is the run's alone, so it needs no lease, and names sort by time."""

    def __init__(self, folder: str, **facts: Any) -> None:
        now, self._started = datetime.now(UTC), time.monotonic()
        self.id = f"{now:%Y%m%dT%H%M%S.%f}Z-{uuid.uuid4().hex[:8]}"
        self._uri = files.join(folder, "history", f"{self.id}.json")
        self.content: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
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
        self.content |= {"status": status, "seconds": round(time.monotonic() - self._started, 1), **facts}
        write_document(self._uri, self.content)


def latest_records(folder: str, count: int) -> list[dict[str, Any]]:
    """The oldest first. One that cannot be read is left out, since nothing depends on it."""

    def read(file: files.File) -> dict[str, Any] | None:
        with suppress(UsageError):
            return read_document(file.uri, HistoryDocument)
        return None

    stored = files.matching(files.join(folder, "history"), RECORD)
    records = files.in_parallel(read, stored[-count:])
    return list(filter(None, records))
