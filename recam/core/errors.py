"""Errors that we expect. Each message gives the cause and the remedy, and is shown without a traceback."""

from dataclasses import dataclass
from typing import Any, Self


class RecamError(Exception):
    """The job failed."""

    exit_code = 1
    result: dict | None = None  # of a job that got far enough to have one to show

    def with_result(self, result: dict) -> Self:
        self.result = result
        return self


class UsageError(RecamError):
    """The command or its input is wrong."""

    exit_code = 2


class NoInput(UsageError):
    """The input's place is right, and nothing has arrived there."""


class ForeignFolder(UsageError):
    """The output holds files of the user's, so nothing may be written there, not even a record of this."""


@dataclass(eq=False)
class ShardError(UsageError):
    """One whole file cannot be read. A scoring run goes on with the others."""

    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.source} cannot be read: {self.reason}."


class TunedPathError(RecamError):
    """The tuned path spoilt the GPU for this process as it was checked. New workers must go on without it."""

    @property
    def reason(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"This process cannot use the GPU any more, since {self.reason}. Pass --no-tuned-gpu."


@dataclass(eq=False)
class NotVisible(UsageError):
    """A worker's node lacks a local path."""

    node: str
    path: str

    def __str__(self) -> str:
        return f"The node {self.node} cannot see {self.path}. Use an s3:// URI, or a disk that every node mounts."


class DeadlineError(RecamError):
    """The run, or one of its waits, has taken all the time that it was given."""

    def __str__(self) -> str:
        return f"{self.args[0]}\nFinished work is kept: run the same command to go on."


class GateError(RecamError):
    """The job finished, but a quality gate has failed."""

    exit_code = 3


def describe_failure(error: BaseException) -> dict[str, Any]:
    """As a run's record has it, and --json."""
    if not isinstance(error, Exception):
        return {"status": "failed", "error": "interrupted", "exit_code": 130}
    status = "gate_failed" if isinstance(error, GateError) else "no_input" if isinstance(error, NoInput) else "failed"
    exit_code = error.exit_code if isinstance(error, RecamError) else 1
    return {"status": status, "error": first_line(error), "exit_code": exit_code}


def first_line(error: BaseException) -> str:
    """A library's message, short enough to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
