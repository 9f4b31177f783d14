"""From the options of `recam train` to the kind of training that they ask for."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from recam.core.errors import UsageError
from recam.core.flags import as_flag, build
from recam.core.formats import Recipe
from recam.core.options import EnsembleOptions, RecipeOptions, TrainOptions
from recam.core.presets import BEST_BLENDING, BEST_RECIPE
from recam.systems import DEFAULT_SYSTEM, ENSEMBLE, TRAINABLE, recipe_for, recipe_with
from recam.training.best import train_best
from recam.training.config import EnsembleJob, TrainJob
from recam.training.ensemble import train_ensemble
from recam.training.job import train as fine_tune

_OF_ENSEMBLES = [field.name for field in fields(EnsembleOptions)]
_OF_RECIPES = [field.name for field in fields(RecipeOptions)]


def train(options: TrainOptions) -> dict[str, Any]:
    given = {name: value for name, value in vars(options).items() if value not in (None, (), [])}
    chosen = {name: given[name] for name in _OF_RECIPES if name in given}
    blending = {name: given[name] for name in _OF_ENSEMBLES if name in given}
    if options.preset == "best":
        if options.system:
            raise UsageError(f"--preset best chooses its own systems. Leave out '{options.system}'.")
        _refuse(given, ("member", "similarity", "vectors", "context", "summarizer"), "is not for --preset best")
        if not (recipe := recipe_with(BEST_RECIPE, chosen)).holdout:
            raise UsageError("--preset best learns its ensemble on held-out rows. Give a --holdout above 0.")
        job = build(TrainJob, options, system=DEFAULT_SYSTEM, preset="paper", recipe=recipe)
        return train_best(EnsembleJob(job, **BEST_BLENDING | blending))
    if options.system in (None, "best"):
        raise UsageError(f"Give --preset best and no SYSTEM, or one of {', '.join(TRAINABLE)}, {ENSEMBLE}.")
    if options.system == ENSEMBLE:
        usual = {name: getattr(Recipe(), name) for name in ("dropout", "holdout")}
        changed = {name: value for name, value in given.items() if name not in usual or value != usual[name]}
        of_members = [name for name in _OF_RECIPES if name not in ("seed", "dev_rows")] + ["model", "similarity"]
        _refuse(changed, of_members, "is for training a member, not the ensemble")
        if not options.member:
            raise UsageError("An ensemble needs its systems, such as --member mlm --member runs/classifier.")
        return train_ensemble(EnsembleJob(build(TrainJob, options, recipe=Recipe(**chosen)), **blending))
    recipe = recipe_for(str(options.system), options.choices.preset, **chosen)
    _refuse(given, _OF_ENSEMBLES, f"is for an ensemble, not for {options.system}")
    return fine_tune(build(TrainJob, options, recipe=recipe))


def _refuse(given: Mapping[str, Any], names: Iterable[str], why: str) -> None:
    for name in filter(given.__contains__, names):
        raise UsageError(f"{as_flag('no_' * (given[name] is False) + name)} {why}. Leave it out.")
