"""Declare the fields that recam stores: the settings behind a fingerprint, and the parts of documents that it reads.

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
    """`Gates` holds the limits that a run's new rows must meet.

    All are shares, but an int `max_rejected` counts rows.
    """

    min_accuracy: float | None = None
    max_drop: float | None = None
    max_rejected: int | float | None = None
    max_lost: float | None = None  # of one shard's published rows

    def with_fallback(self, earlier: "Gates") -> "Gates":
        """Return these quality gates, with any limit that is not set taken from `earlier`.

        A rerun by hand may well lack a flag, which is no reason to drop the gate that rows have failed.
        """
        return replace(earlier, **{name: limit for name, limit in vars(self).items() if limit is not None})


class Stored(BaseModel):
    """A `Stored` value is one that is written to an output folder.

    A document that lacks a required field is damaged.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)  # built at first use, which --help never is
    newest_format: ClassVar[int] = FORMAT_VERSION  # that this release reads

    @property
    def fingerprint(self) -> str:
        """Return a digest of the fields, which ignores where the models are stored."""
        # Defaults are left out, so that a setting added later leaves earlier results valid.
        return digest(_without_places(self.model_dump(mode="json", exclude_defaults=True)))


def _optional(default: Any) -> Any:
    """Declare a field that is written only if it differs from `default`, so that older digests stay the same."""
    return Field(default, exclude_if=lambda value: value == default)


class RowFormat(Stored):
    """A `RowFormat` says how a corpus writes its rows.

    It is part of a shard's version and not of the fingerprint, so a change to it keeps the stored answers.
    """

    column: dict[str, tuple[str, ...]] = {}  # by field. An article without a column is empty.
    gap: str = GAP
    label_format: LabelFormat = "auto"
    csv_escape: CsvEscape = "auto"
    csv_null: str | None = None
    keep_columns: tuple[str, ...] = ()
    file_type: FileType | None = _optional(None)  # of the files that have no extension


class Recipe(Stored):
    """A `Recipe` holds the hyperparameters of training.

    The defaults are those of Shukla et al., where they give one.
    """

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
        """Return the training hyperparameters for the stage `name`, with that stage's overrides applied."""
        return Recipe(**{**dict(self), **self.by_stage.get(name, {}), "by_stage": {}})


class ModelRef(Stored):
    """A `ModelRef` identifies exact weights, and the prompt that the model is given.

    It holds a hub name with its commit, or a folder with a digest of its files.
    """

    name: str
    revision: str
    on_hub: bool
    prompt: str | None = _optional(None)

    def prompted(self, prompt: str | None) -> "ModelRef":
        return self.model_copy(update={"prompt": prompt})


class StageSpec(Stored):
    """A `StageSpec` names one model of a system and what it reads. `max_tokens` None means all that the model takes."""

    name: str
    model: ModelRef
    context: Context
    max_tokens: int | None
    reread_below: float | None = None
    similarity: Similarity | None = None
    vectors: str | None = None
    vectors_revision: str | None = None  # for scoring; 0.1.0 stored none


class Blend(Stored):
    """A `Blend` holds an ensemble's weights for an option's log-probabilities, presence in the passage, and rarity."""

    weights: tuple[float, ...]  # one for each member
    in_passage: float
    rarity: float = 0


class Ensemble(Stored):
    """An `Ensemble` holds its member systems, a blend for the first member alone, and a blend for all of them."""

    members: tuple["SystemSpec", ...]
    first_alone: Blend
    together: Blend
    ask_below: float  # the confidence from which the first member answers alone


class Replicate(Stored):
    """A `Replicate` identifies one system in a family that was trained alike, except for the seed."""

    family: str
    seed: int


class SystemSpec(Stored):
    """A `SystemSpec` holds everything that decides a system's answers. It has either stages or an ensemble."""

    name: str
    stages: tuple[StageSpec, ...]
    summarizer: ModelRef | None
    trained_on: tuple[str, ...] = ()
    ensemble: Ensemble | None = None
    replicate: Replicate | None = _optional(None)  # for scoring

    @property
    def chains(self) -> tuple["SystemSpec", ...]:
        """Return the members of an ensemble, or else just this system."""
        return self.ensemble.members if self.ensemble else (self,)

    def describe(self) -> str:
        stages = [
            f"{stage.name} ({stage.model.name}, context {stage.context})"
            for chain in self.chains
            for stage in chain.stages
        ]
        if not stages:
            return f"{self.name} ({self.summarizer.name})" if self.summarizer else self.name
        if self.ensemble is None and len(stages) == 1:
            return stages[0]
        return f"{self.name} of {' and '.join(stages)}"

    def with_chains(self, chains: Sequence["SystemSpec"]) -> "SystemSpec":
        """Return a copy of this system with `chains` as its ensemble's members.

        If the system is no ensemble, return the only item of `chains`, which takes its place.
        """
        if not self.ensemble:
            return chains[0]
        return self.model_copy(update={"ensemble": self.ensemble.model_copy(update={"members": tuple(chains)})})

    @property
    def models(self) -> list[ModelRef]:
        by_chain = ([*(stage.model for stage in chain.stages), chain.summarizer] for chain in self.chains)
        return [model for models in by_chain for model in models if model]


ANY_SUBTASK = "*"


class SummarySettings(Stored):
    """`SummarySettings` holds the lengths and beams of a summary. None keeps the summarizer's own setting."""

    min_length: int | None = None
    max_length: int | None = None
    beams: int | None = None


class ScoreSettings(Stored):
    """`ScoreSettings` holds everything that decides a scoring run's results. Its digest is the run's fingerprint."""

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
    """Replace each model reference in a JSON value by its revision and prompt, dropping its name or path.

    The same weights then have the same fingerprint in any folder.
    """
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
    """A `RunDocument` is the content of run.json: the settings, hardware and versions that made the results."""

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
    """An `Audit` records how the thresholds of --fast fared on random rows that they were not learnt from."""

    rows: int
    agreed: int
    agreement: float
    ci95: tuple[float, float]
    work: float  # as a share of the exact pass's tokens times layers
    cost: float  # the work, where what ran in int8 counts half


class FastDocument(Stored):
    """A `FastDocument` holds the thresholds of --fast, and how the last run that had work read its rows.

    It is stored as fast/FINGERPRINT.json.
    """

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
    """A `MetricsDocument` is the content of metrics.json: the counts and accuracies of the published rows."""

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
    """A `HistoryDocument` is the record of one run in history/."""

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
    """A `SystemDocument` is the part of system.json that is needed to use a trained system."""

    newest_format = PROMPTED_SYSTEM_FORMAT_VERSION
    system: SystemSpec
    files: dict[str, str] = {}  # their SHA-256 by path
    start: StageSpec | None = None
    replicate: Replicate | None = None


class TrainingDocument(SystemDocument):
    """A `TrainingDocument` is system.json including the account of training, which a rerun prints."""

    recipe: Recipe | None = None
    rows: dict[str, int]
    stages: list[StageReport] = []
    results: dict[str, EnsembleResults] = {}
    accuracy: dict[str, float | None] = {}

    @model_validator(mode="after")
    def _has_the_account_of_its_kind(self) -> Self:
        counts = {"train", "dev", "also_in_dev", "rejected", "seen_by_members" if self.system.ensemble else "held_out"}
        has_results = self.stages or self.results.keys() == {"train", "dev"}
        if not (counts <= self.rows.keys() and has_results):
            raise ValueError("the account of training is incomplete")
        return self


class GeneratedDocument(Stored):
    """A `GeneratedDocument` is the content of .generated.json, which names the model that generated questions."""

    model: ModelRef


class ReproductionDocument(Stored):
    """A `ReproductionDocument` stands for reproduce.json, of which only the format's version is checked."""

    newest_format = REPRODUCTION_FORMAT_VERSION


class PreviousDocument(Stored):
    """A `PreviousDocument` lists the files that a folder's last replacement removed and added, for a rollback.

    It is stored as .previous/publication.json.
    """

    id: str
    published: str
    marker: str
    lease: str
    replaced: list[str]
    added: list[str]
    note: dict[str, Any] = {}

    def place(self, name: str) -> str:
        """Return the path at which the replaced file `name` is kept for a rollback, relative to the output folder."""
        return f".previous/{self.id}/{name}"


class PlanDocument(Stored):
    """A `PlanDocument` lists the moves that publish a folder's new files. It is stored as .publishing/plan.json.

    A folder of results permanently holds an empty plan in a newer format, which keeps the swap out of it.
    """

    newest_format = RESULTS_FORMAT_VERSION
    format_version: int = FORMAT_VERSION
    marker: str
    lease: str
    outgoing: dict[str, str | None]  # None: deleted
    incoming: dict[str, str]
