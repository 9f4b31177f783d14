"""These records say what a training job is to do, and pass between its driver and workers.

The driver imports this module, so it must not import Transformers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.queue import Queue

from recam.cluster.placement import Placement
from recam.core.formats import Recipe, SystemSpec
from recam.core.options import ExecutionOptions, TrainingInputs
from recam.core.presets import ASK_BELOW
from recam.core.records import Rejection
from recam.outputs.locations import cache_folders, output_folder
from recam.storage.cache_files import Caches
from recam.storage.lease import LeaseToken
from recam.systems import stages_of


@dataclass(frozen=True, kw_only=True)
class FineTuneOptions(TrainingInputs):
    """`FineTuneOptions` say which system to train, on which rows, and by which recipe."""

    system: str
    recipe: Recipe
    many_gaps_recipe: Recipe | None = None  # it replaces `recipe` if a training row has many gaps

    @property
    def smallest_batch(self) -> int:
        """Return the smallest batch size among the system's stages, which bounds the number of workers."""
        return min(self.recipe.of_stage(stage.name).batch_size or stage.batch_size for stage in stages_of(self.system))

    @property
    def caches(self) -> Caches:
        output = output_folder(self.output)
        return cache_folders(output, self.summary_cache, self.embedding_cache or f"{output}/embeddings")


@dataclass(frozen=True)
class EnsembleConfig:
    """An `EnsembleConfig` says which systems an ensemble joins, and how it blends their answers."""

    training: FineTuneOptions
    member: Sequence[str] = ()  # each NAME, NAME=MODEL or DIR
    ask_below: float = ASK_BELOW
    in_passage: bool = False
    rarity: bool = False
    temperature: float = 1

    @property
    def settings(self) -> dict[str, Any]:
        """Return an ensemble's settings for combining its members' answers, as system.json stores them.

        `rarity` and `temperature` are None at their defaults, so that they match a file that lacks them.
        """
        return {
            "ask_below": self.ask_below,
            "in_passage": self.in_passage,
            "rarity": self.rarity or None,
            "temperature": None if self.temperature == 1 else self.temperature,
        }


@dataclass(frozen=True)
class FinishedTraining:
    """A `FinishedTraining` is a published system and its training's record, from which `--extend` goes on."""

    folder: str
    system: SystemSpec  # with the trained weights
    stages: list[dict[str, Any]]
    seconds: float
    record: dict[str, Any]  # `extended` in system.json


@dataclass(frozen=True)
class TrainingConfig:
    """A `TrainingConfig` holds all that the driver hands to each training worker."""

    system: SystemSpec
    recipe: Recipe
    execution: ExecutionOptions
    placement: Placement
    splits: ray.ObjectRef
    paths: list[str]
    workspace: str  # the folder of its checkpoints
    caches: Caches
    token: LeaseToken
    progress: Queue
    earlier: FinishedTraining | None

    @property
    def draft(self) -> str:
        """Return the folder where finished stages wait until the whole system is published."""
        return f"{self.workspace}/draft"


@dataclass(frozen=True)
class TrainingResult:
    """A `TrainingResult` is what the workers report to the driver once every stage is trained."""

    stages: list[dict[str, Any]]
    accuracy: dict[str, float | None]  # of the whole system, on held_out and dev
    rows: dict[str, int]
    rejections: list[Rejection]
    hardware: dict[str, Any]
    seconds: float  # includes the time of earlier tries, up to their checkpoints
