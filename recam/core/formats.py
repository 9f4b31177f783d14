"""The stored JSON documents, by the fields that recam reads back. A document that lacks one of them is damaged."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from recam.core.settings import ModelRef, Recipe, ScoreSettings, StageSpec, SystemSpec

FORMAT_VERSION = 1


class Document(BaseModel):
    """Any of them, or a part of one."""

    model_config = ConfigDict(defer_build=True)


class HardwareRecord(Document):
    device: str
    precision: str
    threads: int
    workers: int


class RunDocument(Document):
    """run.json"""

    settings: ScoreSettings
    hardware: list[HardwareRecord] = []
    versions: dict[str, str] = {}


class RowCounts(Document):
    read: int
    scored: int
    rejected: int
    reused: int


class Accuracy(Document):
    labelled: int
    correct: int
    accuracy: float | None
    ci95: tuple[float, float] | None


class Answered(Accuracy):
    rows: int
    coverage: float


class SubtaskMetrics(Accuracy):
    scored: int
    answered: Answered | None = None


class Unreadable(Document):
    source: str
    reason: str


class Held(Document):
    since: str
    rows: int
    failed_gates: list[str]
    shards: dict[str, int]


class MetricsDocument(Document):
    """metrics.json"""

    rows: RowCounts
    subtasks: dict[str, SubtaskMetrics]
    unreadable: list[Unreadable] = []
    vanished: int = 0
    held: list[Held] = []


class JudgedSubtask(Document):
    accuracy: float | None
    confidence: float | None


class Judged(Document):
    scored: int
    subtasks: dict[str, JudgedSubtask]


class RecordDocument(Document):
    """One run in history/."""

    started: str
    status: str
    seconds: float
    rows: RowCounts | None = None
    new: Judged | None = None


class EvaluationRecord(Document):
    step: int
    loss: float | None
    held_out: float | None
    dev: float | None


class StageReport(Document):
    name: str
    evaluations: list[EvaluationRecord]
    kept_step: int
    helped: bool | None


class MemberResult(Document):
    accuracy: float | None
    calibration_error: float | None


class EnsembleResults(Document):
    members: list[MemberResult]
    ensemble: MemberResult
    all_asked: int


class SystemDocument(Document):
    """system.json, as far as using the system needs it."""

    system: SystemSpec
    files: dict[str, str] = {}  # their SHA-256 by path
    start: StageSpec | None = None


class TrainingDocument(SystemDocument):
    """system.json, with the account of training that a rerun prints."""

    recipe: Recipe | None = None
    rows: dict[str, int]
    stages: list[StageReport] = []
    results: dict[str, EnsembleResults] = {}

    @model_validator(mode="after")
    def _has_the_account_of_its_kind(self) -> Self:
        rows = {"train", "dev", "also_in_dev", "rejected", "seen_by_members" if self.system.ensemble else "held_out"}
        if not (rows <= self.rows.keys() and (self.stages or self.results.keys() == {"train", "dev"})):
            raise ValueError("the account of training is incomplete")
        return self


class GeneratedDocument(Document):
    """.generated.json"""

    model: ModelRef


class RollbackNote(Document):
    run: RunDocument | None
    origins: list[str]
    vanished: int


class PreviousDocument(Document):
    """.previous/publication.json"""

    id: str
    published: str
    marker: str
    lease: str
    replaced: list[str]
    added: list[str]
    note: dict[str, Any]

    @model_validator(mode="after")
    def _results_have_their_note(self) -> Self:
        if self.marker == "metrics.json":
            RollbackNote.model_validate(self.note)
        return self


class PlanDocument(Document):
    """.publishing/plan.json"""

    marker: str
    lease: str
    outgoing: dict[str, str | None]
    incoming: dict[str, str]
