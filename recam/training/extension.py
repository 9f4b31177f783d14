"""`--extend`: whether a finished system can be trained on to the settings that are asked for."""

import math
from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import Recipe, SystemSpec
from recam.outputs import trained
from recam.training.config import FinishedTraining

_OF_LENGTH = {"epochs", "max_steps", "patience", "evaluations_per_epoch"}


def can_extend(folder: str, settings: dict[str, Any]) -> bool:
    stored = trained.read_training(folder)
    return bool(stored and not _obstacle(stored, settings))


def training_to_extend(folder: str, settings: dict[str, Any]) -> FinishedTraining | None:
    """None if the folder holds no system yet, or this very one, so that the command can be run again."""
    stored = trained.read_training(folder)
    if not stored or not trained.changed_settings(stored, settings):
        return None
    if obstacle := _obstacle(stored, settings):
        raise UsageError(f"--extend cannot go on from {folder}: {obstacle}. Only its length may grow.")
    system = trained.open_system(folder)
    assert system
    return FinishedTraining(folder, system, stored["stages"], stored.get("seconds", 0))


def _obstacle(stored: dict[str, Any], settings: dict[str, Any]) -> str:
    if changes := trained.changed_settings(stored, {name: settings[name] for name in settings.keys() - {"recipe"}}):
        return changes
    for stage in SystemSpec(**settings["system"]).stages:
        before, now = (Recipe(**own["recipe"]).of_stage(stage.name) for own in (stored, settings))
        for name, value in now:
            old = getattr(before, name)
            is_shorter = name in ("epochs", "max_steps") and (value or math.inf) < (old or math.inf)
            if is_shorter or (value != old and name not in _OF_LENGTH):
                return f"{name} was {old}, is {value}"
    return ""
