"""What a training job is to do, and what passes between it and its workers. It needs no Transformers."""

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
    system: str
    recipe: Recipe

    @property
    def smallest_batch(self) -> int:
        return min(self.recipe.of_stage(stage.name).batch_size or stage.batch_size for stage in stages_of(self.system))

    @property
    def caches(self) -> Caches:
        output = output_folder(self.output)
        return cache_folders(output, self.summary_cache, self.embedding_cache or f"{output}/embeddings")


@dataclass(frozen=True)
class EnsembleConfig:
    training: FineTuneOptions
    member: Sequence[str] = ()  # each NAME, NAME=MODEL or DIR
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
class FinishedTraining:
    """What --extend goes on from."""

    folder: str
    system: SystemSpec  # with the trained weights
    stages: list[dict[str, Any]]
    seconds: float
    record: dict[str, Any]  # `extended` in system.json


@dataclass(frozen=True)
class TrainingConfig:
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
        """Where finished stages wait for the others."""
        return f"{self.workspace}/draft"


@dataclass(frozen=True)
class TrainingResult:
    stages: list[dict[str, Any]]
    accuracy: dict[str, float | None]  # of the whole system, on held_out and dev
    rows: dict[str, int]
    rejections: list[Rejection]
    hardware: dict[str, Any]
    seconds: float  # with those of the earlier tries, up to their checkpoints
