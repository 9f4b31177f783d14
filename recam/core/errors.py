"""These are the errors that recam expects. Each gives its cause and remedy, and is shown without a traceback."""

from dataclasses import dataclass
from typing import Any, Self


class RecamError(Exception):
    """A `RecamError` says that the job failed. It is the base of all errors that recam expects."""

    exit_code = 1
    result: dict | None = None  # of a job that got far enough to have one to show

    def with_result(self, result: dict) -> Self:
        self.result = result
        return self


class UsageError(RecamError):
    """A `UsageError` says that the command or its input is wrong."""

    exit_code = 2


class NoInput(UsageError):
    """`NoInput` says that the input's location is right, but no file has arrived there."""


class ForeignFolder(UsageError):
    """`ForeignFolder` says that the output holds a user's files, so not even the failure may be recorded there."""


@dataclass(eq=False)
class ShardError(UsageError):
    """A `ShardError` says that one whole file cannot be read. A scoring run goes on with the other files."""

    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.source} cannot be read: {self.reason}."


class TunedPathError(RecamError):
    """A `TunedPathError` says that checking the tuned GPU path left this process unable to use the GPU.

    New workers must go on without that path.
    """

    @property
    def reason(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"This process cannot use the GPU any more, since {self.reason}. Pass --no-tuned-gpu."


@dataclass(eq=False)
class NotVisible(UsageError):
    """`NotVisible` says that a local path does not exist on a worker's node."""

    node: str
    path: str

    def __str__(self) -> str:
        return f"The node {self.node} cannot see {self.path}. Use an s3:// URI, or a disk that every node mounts."


class DeadlineError(RecamError):
    """A `DeadlineError` says that the run, or one of its waits, has used up the time that it was given."""

    def __str__(self) -> str:
        return f"{self.args[0]}\nFinished work is kept: run the same command to go on."


class GateError(RecamError):
    """A `GateError` says that the job finished, but failed a quality gate."""

    exit_code = 3


def describe_failure(error: BaseException) -> dict[str, Any]:
    """Return the status, message and exit code of a failed run, for its record and for --json."""
    if not isinstance(error, Exception):
        return {"status": "failed", "error": "interrupted", "exit_code": 130}
    if isinstance(error, GateError):
        status = "gate_failed"
    elif isinstance(error, NoInput):
        status = "no_input"
    else:
        status = "failed"
    exit_code = error.exit_code if isinstance(error, RecamError) else 1
    return {"status": status, "error": first_line(error), "exit_code": exit_code}


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message without its full stop, to quote in another message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
