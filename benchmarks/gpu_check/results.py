"""What a part finds, and the file that holds it."""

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
    name: str
    value: Any  # as JSON
    note: str | None = None  # for the last table
    problem: str | None = None  # which fails the part


@dataclass
class Result:
    part: str
    status: Status = Status.RUNNING
    seconds: float = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: dict[str, Any] = field(default_factory=dict)

    def add(self, finding: Finding) -> None:
        self.findings[finding.name] = finding.value
        self.notes += filter(None, [finding.note])
        self.problems += filter(None, [finding.problem])

    def write(self, output: Path) -> None:
        """In one step, since the part may be killed at any moment."""
        draft = output / f"{self.part}.draft"
        draft.write_text(json.dumps(asdict(self), indent=2))
        draft.replace(output / f"{self.part}.json")

    @classmethod
    def read(cls, part: str, output: Path) -> "Result":
        fields = json.loads((output / f"{part}.json").read_text())
        return cls(**{**fields, "status": Status(fields["status"])})


def fallback_problem(who: str, reason: str | None) -> str | None:
    return f"{who} left the tuned path: {reason}" if reason else None


@dataclass(frozen=True)
class Job:
    """What every part is given."""

    size: str
    scratch: Path  # shared by the parts, and gone afterwards
    output: Path
