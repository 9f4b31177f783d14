"""What passes between a training job and its workers. The driver and Ray's controller read it without Transformers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.util.queue import Queue

from recam.cluster.placement import Placement
from recam.core import heartbeat
from recam.core.records import Rejection
from recam.core.settings import Caches, Hardware, Recipe, SystemSpec
from recam.storage.lease import LeaseToken


@dataclass(frozen=True)
class TrainingConfig:
    system: SystemSpec
    recipe: Recipe
    hardware: Hardware
    placement: Placement
    splits: ray.ObjectRef
    paths: list[str]
    run: str  # the folder of its checkpoints
    caches: Caches
    token: LeaseToken
    progress: Queue

    @property
    def draft(self) -> str:
        """Where finished stages wait for the others."""
        return f"{self.run}/draft"


class ProgressMessage(NamedTuple):
    """A line from the workers, and how far the stage is."""

    text: str
    step: int = 0
    steps: int = 0
    is_routine: bool = False  # a progress bar says as much


@dataclass(frozen=True)
class TrainingResult:
    stages: list[dict[str, Any]]
    rows: dict[str, int]
    rejections: list[Rejection]
    hardware: dict[str, Any]


def train_system(config: TrainingConfig) -> TrainingResult:
    with heartbeat.waiting("a worker to import torch"):
        from recam.training.worker import train_stages

    return train_stages(config)
