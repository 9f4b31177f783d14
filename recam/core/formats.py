"""What recam stores, by field: the settings that a fingerprint is made of, and the documents as far as they are read.

A change here changes a format. Options are declared apart, so that a flag can be renamed and stored work stays valid.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from recam.core.digests import digest
from recam.core.records import GAP

FORMAT_VERSION = 1
RESULTS_FORMAT_VERSION = 2  # of a folder of results, and of the documents that describe one
PROMPTED_SYSTEM_FORMAT_VERSION = 2  # of a trained system with a prompt, which an earlier release would pass over
BENCH_FAST_FORMAT_VERSION = 2
REPRODUCTION_FORMAT_VERSION = 2

Context = Literal["passage", "none", "summary", "summary3", "fit", "windows"]  # what a model reads with the question
Precision = Literal["auto", "fp32", "bf16"]
Similarity = Literal["dot", "cosine", "euclidean"]
Loss = Literal["vocabulary", "options"]  # what the right word competes with while a masked LM trains
Schedule = Literal["constant", "linear"]  # of the learning rate, after its warm-up
LabelFormat = Literal["auto", "from-0", "from-1", "letter", "text"]
CsvEscape = Literal["auto", "quote", "backslash"]
FileType = Literal["parquet", "jsonl", "csv", "arrow"]
FastStatus = Literal["learnt", "kept", "too_few_rows", "no_saving", "sample_lost"]  # only the first two use thresholds
Thresholds = dict[str, float]  # for each step of --fast that is used, the margin from which a row stops there
SUMMARIZING = ("summary", "summary3", "fit")


@dataclass(frozen=True)
class Gates:
    """Limits on a run's new rows, as shares. An int for `max_rejected` is a number of rows."""

    min_accuracy: float | None = None
    max_drop: float | None = None
    max_rejected: int | float | None = None
    max_lost: float | None = None  # of one shard's published rows

    def over(self, earlier: "Gates") -> "Gates":
        """A rerun by hand may well lack a flag, which is no reason to drop the gate that rows have failed."""
        return replace(earlier, **{name: limit for name, limit in vars(self).items() if limit is not None})


class Stored(BaseModel):
    """A value that is written to an output folder. A document that lacks one of its fields is damaged."""

    model_config = ConfigDict(frozen=True, defer_build=True)  # built at first use, which --help never is
    newest_format: ClassVar[int] = FORMAT_VERSION  # that this release reads

    @property
    def fingerprint(self) -> str:
        # Without defaults, so that a setting added later leaves earlier results valid.
        return digest(_without_places(self.model_dump(mode="json", exclude_defaults=True)))


def _optional(default: Any) -> Any:
    """A field that is written only where it is set, so that the digests of documents without it stay as they are."""
    return Field(default, exclude_if=lambda value: value == default)


class RowFormat(Stored):
    """How a corpus writes its rows. It is part of a shard's version, so that a change costs no answer."""

    column: dict[str, tuple[str, ...]] = {}  # by field. An article without a column is empty.
    gap: str = GAP
    label_format: LabelFormat = "auto"
    csv_escape: CsvEscape = "auto"
    csv_null: str | None = None
    keep_columns: tuple[str, ...] = ()
    file_type: FileType | None = _optional(None)  # of the files that have no extension


class Recipe(Stored):
    """How to train. The defaults are those of Shukla et al., where they give one."""

    epochs: int = 1
    learning_rate: float = 1e-5
    batch_size: int | None = None  # None: each stage's own
    top_layers: int | None = None  # None: every weight; 0: only a head of the system's own
    dropout: bool = True
    holdout: float = 0.1
    evaluations_per_epoch: int | float = 2
    dev_rows: int | None = None
    seed: int = 0
    loss: Loss = "vocabulary"
    warmup: float = _optional(0)  # a share of the steps
    schedule: Schedule = _optional("constant")
    weight_decay: float = _optional(0)
    clip_norm: float = _optional(0)  # 0: no clipping
    max_steps: int | None = _optional(None)
    patience: int | None = _optional(None)  # in evaluations
    label_smoothing: float = _optional(0)
    hard_negatives: int = _optional(0)
    pretraining_epochs: int = _optional(0)  # before `epochs`
    by_stage: dict[str, dict[str, Any]] = _optional({})  # where a stage's values of the fields above differ

    def of_stage(self, name: str) -> "Recipe":
        return Recipe(**{**dict(self), **self.by_stage.get(name, {}), "by_stage": {}})


class ModelRef(Stored):
    """Exact weights, as a hub name with its commit or a folder with a digest of its files, and what they are told."""

    name: str
    revision: str
    on_hub: bool
    prompt: str | None = _optional(None)

    def prompted(self, prompt: str | None) -> "ModelRef":
        return self.model_copy(update={"prompt": prompt})


class StageSpec(Stored):
    """One model of a system, and what it reads. `max_tokens` None means all that the model can take."""

    name: str
    model: ModelRef
    context: Context
    max_tokens: int | None
    reread_below: float | None = None
    similarity: Similarity | None = None
    vectors: str | None = None
    vectors_revision: str | None = None  # for scoring; 0.1.0 stored none


class Blend(Stored):
    """The weights of an option's log-probabilities, of its being in the passage, and of its rarity."""

    weights: tuple[float, ...]  # one for each member
    in_passage: float
    rarity: float = 0


class Ensemble(Stored):
    members: tuple["SystemSpec", ...]
    first_alone: Blend
    together: Blend
    ask_below: float  # the confidence from which the first member answers alone


class Replicate(Stored):
    """Systems of one family were trained alike but for their seeds."""

    family: str
    seed: int


class SystemSpec(Stored):
    """Everything that decides a system's answers. It has either stages or an ensemble."""

    name: str
    stages: tuple[StageSpec, ...]
    summarizer: ModelRef | None
    trained_on: tuple[str, ...] = ()
    ensemble: Ensemble | None = None
    replicate: Replicate | None = _optional(None)  # for scoring

    @property
    def chains(self) -> tuple["SystemSpec", ...]:
        """The systems with stages that it is made of."""
        return self.ensemble.members if self.ensemble else (self,)

    def describe(self) -> str:
        stages = [
            f"{stage.name} ({stage.model.name}, context {stage.context})"
            for chain in self.chains
            for stage in chain.stages
        ]
        if not stages:
            return self.name + (f" ({self.summarizer.name})" if self.summarizer else "")
        return f"{self.name} of " * (self.ensemble is not None or len(stages) > 1) + " and ".join(stages)

    def with_chains(self, chains: Sequence["SystemSpec"]) -> "SystemSpec":
        if not self.ensemble:
            return chains[0]
        return self.model_copy(update={"ensemble": self.ensemble.model_copy(update={"members": tuple(chains)})})

    @property
    def models(self) -> list[ModelRef]:
        by_chain = ([*(stage.model for stage in chain.stages), chain.summarizer] for chain in self.chains)
        return [model for own in by_chain for model in own if model]


ANY_SUBTASK = "*"


class SummarySettings(Stored):
    """None leaves the choice to the summarizer's own generation config."""

    min_length: int | None = None
    max_length: int | None = None
    beams: int | None = None


class ScoreSettings(Stored):
    """Everything that decides a scoring run's rows. Its digest is the run's fingerprint."""

    systems: dict[str, SystemSpec]  # by subtask, or ANY_SUBTASK
    subtask: str | None
    precision: Precision
    min_confidence: float | None = None
    summaries: SummarySettings | None = None  # if rows are passages, and their summaries are the results
    limit: int | None = None  # the rows of a sample
    agreement: float | None = _optional(None)  # that --fast promises

    def system_for(self, subtask: str) -> SystemSpec | None:
        return self.systems.get(subtask) or self.systems.get(ANY_SUBTASK)

    @property
    def models(self) -> list[ModelRef]:
        return [model for system in self.systems.values() for model in system.models]


def _without_places(value: Any) -> Any:
    """Weights are the same weights in any folder."""
    if isinstance(value, dict) and "on_hub" in value:
        return [value["revision"], value["prompt"]] if "prompt" in value else value["revision"]
    if isinstance(value, dict):
        return {key: _without_places(child) for key, child in value.items()}
    return [_without_places(child) for child in value] if isinstance(value, list) else value


class HardwareRecord(Stored):
    device: str
    precision: str
    threads: int
    workers: int


class RunDocument(Stored):
    """run.json"""

    newest_format = RESULTS_FORMAT_VERSION
    settings: ScoreSettings
    hardware: list[HardwareRecord] = []
    versions: dict[str, str] = {}
    row_format: RowFormat = RowFormat()


class RowCounts(Stored):
    read: int
    scored: int
    rejected: int
    reused: int


class Accuracy(Stored):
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


class Unreadable(Stored):
    source: str
    reason: str


class Held(Stored):
    since: str
    rows: int
    failed_gates: list[str]
    shards: dict[str, int]
    lost: int = 0


class Audit(Stored):
    """How thresholds fared on random rows that they were not learnt from."""

    rows: int
    agreed: int
    agreement: float
    ci95: tuple[float, float]
    work: float  # as a share of the exact pass's tokens times layers
    cost: float  # the same, where those in int8 count half


class FastDocument(Stored):
    """fast/FINGERPRINT.json: the thresholds of --fast, and how the last run that had work read its rows."""

    newest_format = RESULTS_FORMAT_VERSION
    promised: float
    status: FastStatus
    thresholds: Thresholds
    learnt_on: int
    rows: int
    sampled: int
    audit: Audit | None  # None if the run read all rows exactly
    refuted: Audit | None  # of thresholds that the run therefore did not use
    work: float  # as in an audit, but with the samples' cost
    shards: list[str] = []


class MetricsDocument(Stored):
    """metrics.json"""

    newest_format = RESULTS_FORMAT_VERSION
    rows: RowCounts
    subtasks: dict[str, SubtaskMetrics]
    unreadable: list[Unreadable] = []
    vanished: int = 0
    held: list[Held] = []
    fast: FastDocument | None = None


class JudgedSubtask(Stored):
    accuracy: float | None
    confidence: float | None


class Judged(Stored):
    scored: int
    subtasks: dict[str, JudgedSubtask]


class WorkDone(Stored):
    rows: int
    workers: int
    seconds: dict[str, float]


class HistoryDocument(Stored):
    """One run in history/."""

    newest_format = RESULTS_FORMAT_VERSION
    started: str
    status: str
    seconds: float
    rows: RowCounts | None = None
    new: Judged | None = None
    lost: dict[str, int] = {}
    work: WorkDone | None = None


class EvaluationRecord(Stored):
    step: int
    loss: float | None
    held_out: float | None
    held_out_loss: float | None = None
    dev: float | None


class StageReport(Stored):
    name: str
    evaluations: list[EvaluationRecord]
    kept_step: int
    helped: bool | None
    p_value: float | None = None
    chance: float | None = None


class MemberResult(Stored):
    accuracy: float | None
    calibration_error: float | None


class EnsembleResults(Stored):
    members: list[MemberResult]
    ensemble: MemberResult
    all_asked: int


class SystemDocument(Stored):
    """system.json, as far as using the system needs it."""

    newest_format = PROMPTED_SYSTEM_FORMAT_VERSION
    system: SystemSpec
    files: dict[str, str] = {}  # their SHA-256 by path
    start: StageSpec | None = None
    replicate: Replicate | None = None


class TrainingDocument(SystemDocument):
    """system.json, with the account of training that a rerun prints."""

    recipe: Recipe | None = None
    rows: dict[str, int]
    stages: list[StageReport] = []
    results: dict[str, EnsembleResults] = {}
    accuracy: dict[str, float | None] = {}

    @model_validator(mode="after")
    def _has_the_account_of_its_kind(self) -> Self:
        rows = {"train", "dev", "also_in_dev", "rejected", "seen_by_members" if self.system.ensemble else "held_out"}
        if not (rows <= self.rows.keys() and (self.stages or self.results.keys() == {"train", "dev"})):
            raise ValueError("the account of training is incomplete")
        return self


class GeneratedDocument(Stored):
    """.generated.json"""

    model: ModelRef


class ReproductionDocument(Stored):
    """reproduce.json"""

    newest_format = REPRODUCTION_FORMAT_VERSION


class PreviousDocument(Stored):
    """.previous/publication.json: what the last publication that replaced anything has replaced."""

    id: str
    published: str
    marker: str
    lease: str
    replaced: list[str]
    added: list[str]
    note: dict[str, Any] = {}

    def place(self, name: str) -> str:
        return f".previous/{self.id}/{name}"


class PlanDocument(Stored):
    """.publishing/plan.json. A folder of results has one of its own format for good, which moves nothing."""

    newest_format = RESULTS_FORMAT_VERSION
    format_version: int = FORMAT_VERSION
    marker: str
    lease: str
    outgoing: dict[str, str | None]  # None: deleted
    incoming: dict[str, str]
