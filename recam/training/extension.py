"""`--extend`: whether a finished system can be trained on to the settings that are asked for."""

import math
from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import Recipe, SystemSpec
from recam.outputs import trained
from recam.training.config import FinishedTraining

_OF_LENGTH = {"epochs", "max_steps", "patience", "evaluations_per_epoch"}


def training_to_extend(folder: str, stored: dict[str, Any], settings: dict[str, Any]) -> FinishedTraining | None:
    """None if the `stored` system is this very one, so that the command can be run again."""
    if not trained.changed_settings(stored, settings):
        return None
    if obstacle := obstacle_to_extending(stored, settings):
        raise UsageError(f"--extend cannot go on from {folder}: {obstacle}. Only its length may grow.")
    system = trained.open_system(folder)
    assert system
    record: dict[str, Any] = {"after": [*stored.get("extended", {}).get("after", ()), last_steps(stored["stages"])]}
    return FinishedTraining(folder, system, stored["stages"], stored.get("seconds", 0), record)


def last_steps(stages: list[dict[str, Any]]) -> list[int]:
    return [stage["evaluations"][-1]["step"] for stage in stages]


def obstacle_to_extending(stored: dict[str, Any], settings: dict[str, Any]) -> str:
    for stage in SystemSpec(**settings["system"]).stages:
        before, now = (Recipe(**own.get("recipe", {})).of_stage(stage.name) for own in (stored, settings))
        for name, value in now:
            old = getattr(before, name)
            is_shorter = name in ("epochs", "max_steps") and (value or math.inf) < (old or math.inf)
            if is_shorter or (value != old and name not in _OF_LENGTH):
                return f"{name} was {old}, is {value}"
    return trained.changed_settings(stored, {name: value for name, value in settings.items() if name != "recipe"})
