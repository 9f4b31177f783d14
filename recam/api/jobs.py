"""The two jobs, and undoing one."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

from recam.api.options import Location, Locations, ScoreOptions, TrainOptions, build, checked, listed, one_location
from recam.core.errors import UsageError
from recam.core.settings import BEST, EnsembleJob, Gates, Hardware, ModelChoices, Preset, Recipe, ScoreJob, TrainJob
from recam.systems import DEFAULT_SYSTEM, ENSEMBLE, TRAINABLE, recipe_for

_OF_ENSEMBLES = ("member", "ask_below", "in_passage", "rarity", "temperature")
_OF_MEMBERS = (*(name for name in Recipe.model_fields if name not in ("seed", "dev_rows")), "model", "similarity")


def score(
    inputs: Locations, output: Location, system: Locations = DEFAULT_SYSTEM, **options: Unpack[ScoreOptions]
) -> dict[str, Any]:
    """Run `recam score`, and return what it prints with --json.

    While a gate holds rows back it raises GateError, whose `result` holds the same.
    """
    given = checked(options, ScoreOptions)
    if not (sources := listed(inputs)):
        raise UsageError("There is no input. Give a file, folder or glob.")
    parts = {"choices": build(ModelChoices, given), "hardware": build(Hardware, given), "gates": build(Gates, given)}
    job = build(ScoreJob, given, inputs=sources, output=one_location(output), systems=listed(system), **parts)

    from recam.scoring import job as scoring

    return scoring.plan(job) if given.get("dry_run") else scoring.score(job)


def rollback(output: Location) -> dict[str, Any]:
    """Run `recam rollback`, and return what it prints with --json."""
    from recam.scoring import job as scoring

    return scoring.rollback(one_location(output))


def train(
    system: str | None = None,
    *,
    train: Locations,
    output: Location,
    dev: Locations | None = None,
    **options: Unpack[TrainOptions],
) -> dict[str, Any]:
    """Run `recam train`, and return the content of system.json. With `preset="best"` there is no `system`."""
    given = checked(options, TrainOptions)
    preset = given.pop("preset", Preset.PAPER)
    is_best = preset == BEST.name
    if is_best and system:
        raise UsageError(f"--preset best chooses its own systems. Leave out '{system}'.")
    if not is_best and system in (None, BEST.name):
        raise UsageError(f"Give --preset best and no SYSTEM, or one of {', '.join(TRAINABLE)}, {ENSEMBLE}.")
    choices = build(ModelChoices, given, preset=Preset.PAPER if is_best else Preset(preset))
    members = listed(given.get("member"))
    if is_best:
        _refuse(given, ("member", "similarity", "vectors", "context", "summarizer"), "is not for --preset best")
        recipe = BEST.recipe.model_copy(update=_chosen_recipe(given))
        if not recipe.holdout:
            raise UsageError("--preset best learns its ensemble on held-out rows. Give a --holdout above 0.")
    elif system == ENSEMBLE:
        usual = {name: getattr(Recipe(), name) for name in ("dropout", "holdout")}
        changed = {name: value for name, value in given.items() if name not in usual or value != usual[name]}
        _refuse(changed, _OF_MEMBERS, "is for training a member, not the ensemble")
        if not members:
            raise UsageError("An ensemble needs its systems, such as --member mlm --member runs/classifier.")
        recipe = Recipe(**_chosen_recipe(given))
    else:
        recipe = recipe_for(str(system), choices.preset, **_chosen_recipe(given))
        _refuse(given, _OF_ENSEMBLES, f"is for an ensemble, not for {system}")
    places = {"train": listed(train), "output": one_location(output), "dev": listed(dev)}
    parts = {"choices": choices, "recipe": recipe, "hardware": build(Hardware, given)}
    job = build(TrainJob, given, system=system or DEFAULT_SYSTEM, **places, **parts)
    together = build(EnsembleJob, BEST.blending | given if is_best else given, training=job, members=members)

    from recam.training.best import train_best
    from recam.training.ensemble import train_ensemble
    from recam.training.job import train as fine_tune

    if is_best:
        return train_best(together)
    return train_ensemble(together) if members else fine_tune(job)


def _chosen_recipe(given: Mapping[str, Any]) -> dict[str, Any]:
    if not 0 < given.get("learning_rate", 1) < math.inf:
        raise UsageError(f"--learning-rate must be above 0, not {given['learning_rate']}.")
    if not 0 <= given.get("holdout", 0) < 1:
        raise UsageError(f"--holdout must be at least 0 and below 1, not {given['holdout']}.")
    return recipe_fields(given)


def recipe_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {name: value for name, value in given.items() if name in Recipe.model_fields and value is not None}
    return chosen | {"top_layers": None} if chosen.get("top_layers") == "all" else chosen


def _refuse(given: Mapping[str, Any], names: tuple[str, ...], why: str) -> None:
    for name in filter(given.__contains__, names):
        raise UsageError(f"--{'no-' * (given[name] is False)}{name.replace('_', '-')} {why}. Leave it out.")
