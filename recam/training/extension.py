"""Decide whether `--extend` can train a finished system further, under the settings that are asked for."""

import math
from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import Recipe, SystemSpec
from recam.outputs import trained
from recam.training.config import FinishedTraining

_LENGTH_SETTINGS = {"epochs", "max_steps", "patience", "evaluations_per_epoch"}  # all that --extend may change


def training_to_extend(folder: str, stored: dict[str, Any], settings: dict[str, Any]) -> FinishedTraining | None:
    """Return the finished training run in `folder` that `--extend` is to continue, or raise if that is not allowed.

    Return None if it has these `settings` already, so that the same command can be run again.
    """
    if not trained.changed_settings(stored, settings):
        return None
    if obstacle := obstacle_to_extending(stored, settings):
        raise UsageError(f"--extend cannot go on from {folder}: {obstacle}. Only its length may grow.")
    system = trained.open_system(folder)
    assert system
    record: dict[str, Any] = {"after": [*stored.get("extended", {}).get("after", ()), last_steps(stored["stages"])]}
    return FinishedTraining(folder, system, stored["stages"], stored.get("seconds", 0), record)


def last_steps(stages: list[dict[str, Any]]) -> list[int]:
    """Return the number of the last training step of each of a system's stages, from the stages' reports."""
    return [stage["evaluations"][-1]["step"] for stage in stages]


def obstacle_to_extending(stored: dict[str, Any], settings: dict[str, Any]) -> str:
    """Describe a changed setting that rules out `--extend`, or return "" if only the run's length has grown."""
    for stage in SystemSpec(**settings["system"]).stages:
        old_recipe = Recipe(**stored.get("recipe", {})).of_stage(stage.name)
        new_recipe = Recipe(**settings.get("recipe", {})).of_stage(stage.name)
        for name, new in new_recipe:
            old = getattr(old_recipe, name)
            is_shorter = name in ("epochs", "max_steps") and (new or math.inf) < (old or math.inf)
            if is_shorter or (new != old and name not in _LENGTH_SETTINGS):
                return f"{name} was {old}, is {new}"
    return trained.changed_settings(stored, {name: value for name, value in settings.items() if name != "recipe"})
