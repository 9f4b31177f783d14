"""Log every step of a training run, in steps.jsonl and for TensorBoard."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from recam.outputs.trained import EVENTS, STEPS
from recam.storage import files

_UPLOAD_SECONDS = 30.0


class StepLog:
    """A `StepLog` appends each training step's figures to steps.jsonl and to a TensorBoard event file.

    On a disk the files grow in place, so that they can be followed. S3 gets a copy every half minute.
    """

    def __init__(self, folder: str, scratch: Path, earlier: Sequence[dict[str, Any]]) -> None:
        """Start a training run's steps.jsonl and TensorBoard event file anew, with only the `earlier` lines in them.

        Other lines are dropped, since a resumed run takes some steps again.
        """
        self._folder, self._local = folder, scratch if files.is_s3(folder) else Path(folder)
        files.delete_matching(folder, EVENTS)
        with files.drafted(str(self._local / STEPS)) as draft:
            draft.write_text("".join(map(_as_text, earlier)))
        self._lines, self._events = (self._local / STEPS).open("a"), EventsWriter(str(self._local / "events"))
        for line in earlier:
            self._events.write_event(_as_event(line))
        self.flush()

    def add(self, line: dict[str, Any]) -> None:
        self._lines.write(_as_text(line))
        self._events.write_event(_as_event(line))
        if not files.is_s3(self._folder) or time.monotonic() - self._flushed >= _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._lines.flush()
        self._events.flush()
        if files.is_s3(self._folder):
            for path in self._local.iterdir():
                files.copy(str(path), files.join(self._folder, path.name))
        self._flushed = time.monotonic()

    def close(self) -> None:
        self._lines.close()
        self._events.close()


def _as_text(line: dict[str, Any]) -> str:
    return json.dumps(line) + "\n"


def _as_event(line: dict[str, Any]) -> Any:
    figures = {name: value for name, value in line.items() if name not in ("stage", "step", "time")}
    values = [Summary.Value(tag=f"{line['stage']}/{name}", simple_value=value) for name, value in figures.items()]
    return Event(wall_time=line["time"], step=line["step"], summary=Summary(value=values))
