"""These records hold what a part of the GPU check is given and what it finds."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any


class Status(StrEnum):
    RUNNING = "running"
    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    """A `Finding` is one named value that a part has measured, with any remark on it or problem with it."""

    name: str
    value: Any  # as JSON
    note: str | None = None  # for the last table
    problem: str | None = None  # which fails the part


@dataclass
class Result:
    """A `Result` holds one part's status and findings, and is stored as a JSON file."""

    part: str
    status: Status = Status.RUNNING
    seconds: float = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: dict[str, Any] = field(default_factory=dict)

    def add(self, finding: Finding) -> None:
        self.findings[finding.name] = finding.value
        if finding.note:
            self.notes.append(finding.note)
        if finding.problem:
            self.problems.append(finding.problem)

    def write(self, output: Path) -> None:
        """Replace the result's JSON file atomically, since the part may be killed at any moment."""
        draft = output / f"{self.part}.draft"
        draft.write_text(json.dumps(asdict(self), indent=2))
        draft.replace(output / f"{self.part}.json")

    @classmethod
    def read(cls, part: str, output: Path) -> "Result":
        fields = json.loads((output / f"{part}.json").read_text())
        return cls(**{**fields, "status": Status(fields["status"])})


def fallback_problem(who: str, reason: str | None) -> str | None:
    """Return the problem to report if there is a `reason` why the tuned path was left, and else None."""
    return f"{who} left the tuned path: {reason}" if reason else None


@dataclass(frozen=True)
class Job:
    """A `Job` tells a part which size to run at, and which folders to use."""

    size: str
    scratch: Path  # shared by the parts, and gone afterwards
    output: Path
