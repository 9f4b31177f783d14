"""Settings: what users ask for, and the complete descriptions that workers get and folders store."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict


class Context(StrEnum):
    """What a model reads with the question."""

    PASSAGE = "passage"
    NONE = "none"
    SUMMARY = "summary"
    SUMMARY3 = "summary3"
    FIT = "fit"
    WINDOWS = "windows"

    @property
    def summarizes(self) -> bool:
        return self in (Context.SUMMARY, Context.SUMMARY3, Context.FIT)


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    GPU = "gpu"


class Precision(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"
    BF16 = "bf16"


class Similarity(StrEnum):
    DOT = "dot"
    COSINE = "cosine"
    EUCLIDEAN = "euclidean"


class Loss(StrEnum):
    """What the right word competes with while a masked LM trains."""

    VOCABULARY = "vocabulary"
    OPTIONS = "options"


class Preset(StrEnum):
    PAPER = "paper"
    SMALL = "small"


class TrainingPreset(StrEnum):
    PAPER = Preset.PAPER
    SMALL = Preset.SMALL
    BEST = "best"


@dataclass(frozen=True)
class PresetValues:
    model: str
    summarizer: str
    top_layers: int | None
    t5: str = "google-t5/t5-large"
    electra: str = "google/electra-large-discriminator"
    bert: str = "google-bert/bert-base-uncased"


PRESETS = {
    Preset.PAPER: PresetValues("FacebookAI/roberta-large", "google/pegasus-xsum", None),
    Preset.SMALL: PresetValues(
        "FacebookAI/roberta-base", "google-t5/t5-small", 4, "google-t5/t5-small", "google/electra-base-discriminator"
    ),
}


@dataclass(frozen=True)
class ModelChoices:
    """The flags that shape a system. None leaves the choice to the preset, the system or its folder."""

    preset: Preset = Preset.PAPER
    model: str | None = None
    context: Context | None = None
    summarizer: str | None = None
    max_tokens: int | None = None
    reread_below: float | None = None
    similarity: Similarity | None = None
    vectors: str | None = None


@dataclass(frozen=True)
class Caches:
    summaries: str
    embeddings: str | None = None

    @property
    def folders(self) -> list[str]:
        return [folder for folder in (self.summaries, self.embeddings) if folder]


@dataclass(frozen=True)
class Hardware:
    """Where and how fast a job runs."""

    workers: int | None = None
    device: Device = Device.AUTO
    precision: Precision = Precision.AUTO
    verbose: bool = False
    tuned_gpu: bool = True
    max_wait: float = 1800  # in seconds, for nodes, workers or weights
    deadline: float | None = None  # in seconds, for the whole run
    compile_at_once: bool = False  # for a timing, whose warm-up should pay for it
    fallback: str | None = None  # why a job has given up the tuned path

    def untuned(self, reason: str) -> "Hardware":
        return replace(self, tuned_gpu=False, fallback=reason)


@dataclass(frozen=True)
class Gates:
    """Limits on a run's new rows, as shares. An int for `max_rejected` is a number of rows."""

    min_accuracy: float | None = None
    max_drop: float | None = None
    max_rejected: int | float | None = None

    def over(self, earlier: "Gates") -> "Gates":
        """A rerun by hand may well lack a flag, which is no reason to drop the gate that rows have failed."""
        return replace(earlier, **{name: limit for name, limit in vars(self).items() if limit is not None})


@dataclass(frozen=True)
class ScoreJob:
    inputs: list[str]
    output: str
    systems: list[str] = field(default_factory=list)
    choices: ModelChoices = ModelChoices()
    hardware: Hardware = Hardware()
    subtask: str | None = None
    overwrite: bool = False
    summary_cache: str | None = None
    prune: bool = False
    retry_rejected: bool = False
    accept: bool = False
    gates: Gates = Gates()
    nightly: bool = False
    embedding_cache: str | None = None
    min_confidence: float | None = None


class Stored(BaseModel):
    """A value that is written to an output folder, and so is part of its format."""

    model_config = ConfigDict(frozen=True, defer_build=True)  # built at first use, which --help never is

    @property
    def fingerprint(self) -> str:
        # Without defaults, so that a setting added later leaves earlier results valid.
        return digest(_without_places(self.model_dump(mode="json", exclude_defaults=True)))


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
    loss: Loss = Loss.VOCABULARY


@dataclass(frozen=True)
class _Best:
    """A tuned masked LM reads the start of each passage, and all of it where that leaves it unsure."""

    name: str = TrainingPreset.BEST.value
    first_tokens: int = 128
    second_context: Context = Context.WINDOWS

    @property
    def blending(self) -> dict[str, Any]:
        """The fields of EnsembleJob. The temperature is for rows that are harder than those trained on."""
        return {"ask_below": 0.85, "in_passage": True, "rarity": True, "temperature": 1.5}

    @property
    def recipe(self) -> Recipe:
        """Its held-out rows are those that the ensemble learns on."""
        return Recipe(
            loss=Loss.OPTIONS, learning_rate=4e-6, batch_size=4, top_layers=8, dropout=False, holdout=0.15, dev_rows=0
        )


BEST = _Best()


@dataclass(frozen=True)
class TrainJob:
    system: str
    train: list[str]
    output: str
    dev: list[str] = field(default_factory=list)
    choices: ModelChoices = ModelChoices()
    recipe: Recipe = field(default_factory=Recipe)
    hardware: Hardware = Hardware()
    subtask: str | None = None
    overwrite: bool = False
    summary_cache: str | None = None
    embedding_cache: str | None = None


ASK_BELOW = 0.95


@dataclass(frozen=True)
class EnsembleJob:
    training: TrainJob
    members: list[str]  # each NAME, NAME=MODEL or DIR
    ask_below: float = ASK_BELOW
    in_passage: bool = False
    rarity: bool = False
    temperature: float = 1

    @property
    def settings(self) -> dict[str, Any]:
        """As system.json has them, where null stands for a default that it may lack."""
        unusual = {"rarity": self.rarity or None, "temperature": None if self.temperature == 1 else self.temperature}
        return {"ask_below": self.ask_below, "in_passage": self.in_passage, **unusual}


@dataclass(frozen=True)
class GenerateJob:
    inputs: list[str]
    output: str
    dev: list[str]
    preset: Preset
    model: str | None
    per_passage: int
    seed: int
    hardware: Hardware
    overwrite: bool


@dataclass(frozen=True)
class ReproduceJob:
    data: str
    output: str
    only: list[str]
    labels: str | None
    choices: ModelChoices
    models: dict[str, str]  # by the names of PresetValues
    recipe: dict[str, Any]  # in place of each system's own
    hardware: Hardware
    overwrite: bool


class Work(StrEnum):
    """What `recam bench` times."""

    SCORING = "scoring"
    SUMMARIES = "summaries"
    CASCADE = "cascade"
    TRAINING = "training"
    HOST = "host"


@dataclass(frozen=True)
class BenchJob:
    inputs: list[str]  # none: made-up rows
    works: list[Work]
    choices: ModelChoices
    hardware: Hardware
    random_model: bool
    random_summarizer: bool
    rows: int | None  # in a round
    rounds: int
    through_ray: bool
    compile_peers: bool = True


@dataclass(frozen=True)
class ScaleJob:
    inputs: list[str]  # none: made-up rows
    output: str
    workers: list[int]  # rising
    systems: list[str]
    choices: ModelChoices
    hardware: Hardware
    repeats: int
    rows: int | None
    grow: bool
    train: bool
    batch_size: int | None
    simulate: float | None  # a stand-in's rows a second
    hourly_price: float | None
    overwrite: bool


class ModelRef(Stored):
    """Exact weights: a hub name with its commit, or a folder with a digest of its files."""

    name: str
    revision: str
    on_hub: bool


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


class SystemSpec(Stored):
    """Everything that decides a system's answers. It has either stages or an ensemble."""

    name: str
    stages: tuple[StageSpec, ...]
    summarizer: ModelRef | None
    trained_on: tuple[str, ...] = ()
    ensemble: Ensemble | None = None

    @property
    def chains(self) -> tuple["SystemSpec", ...]:
        """The systems with stages that it is made of."""
        return self.ensemble.members if self.ensemble else (self,)

    def with_chains(self, chains: Sequence["SystemSpec"]) -> "SystemSpec":
        if not self.ensemble:
            return chains[0]
        return self.model_copy(update={"ensemble": self.ensemble.model_copy(update={"members": tuple(chains)})})

    @property
    def models(self) -> list[ModelRef]:
        by_chain = ([*(stage.model for stage in chain.stages), chain.summarizer] for chain in self.chains)
        return [model for own in by_chain for model in own if model]


ANY_SUBTASK = "*"


class ScoreSettings(Stored):
    """Everything that decides a scoring run's rows. Its digest is the run's fingerprint."""

    systems: dict[str, SystemSpec]  # by subtask, or ANY_SUBTASK
    subtask: str | None
    precision: Precision
    min_confidence: float | None = None

    def system_for(self, subtask: str) -> SystemSpec | None:
        return self.systems.get(subtask) or self.systems.get(ANY_SUBTASK)

    @property
    def models(self) -> list[ModelRef]:
        return [model for system in self.systems.values() for model in system.models]


def _without_places(value: Any) -> Any:
    """Weights are the same weights in any folder."""
    if isinstance(value, dict):
        return value["revision"] if "on_hub" in value else {key: _without_places(child) for key, child in value.items()}
    return [_without_places(child) for child in value] if isinstance(value, list) else value


DIGEST = "[0-9a-f]{16}"  # what `digest` gives, as a regular expression


def digest(value: Any) -> str:
    """A short name for a JSON value, the same on every machine."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def differences(before: dict[str, Any], after: dict[str, Any]) -> str:
    """The first few settings that differ, as `name was A, is B`."""
    old, new = dict(_leaves(before, "")), dict(_leaves(after, ""))
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return "; ".join(f"{name} was {old.get(name)}, is {new.get(name)}" for name in changed[:3])


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(child, f"{path}.{key}")
    else:
        yield path.removeprefix("."), value
