"""Check the options of `recam train`, and start the kind of training that they ask for."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

from recam.cluster.job_context import open_job
from recam.core.errors import GateError, UsageError
from recam.core.flags import as_flag, build
from recam.core.formats import FORMAT_VERSION, Recipe
from recam.core.options import EnsembleOptions, RecipeOptions, TrainOptions
from recam.core.presets import BEST_BLENDING, BEST_RECIPE
from recam.outputs import trained
from recam.storage import files
from recam.systems import DEFAULT_SYSTEM, ENSEMBLE, TRAINABLE, recipe_for
from recam.training.best import best_recipe, train_best
from recam.training.config import EnsembleConfig, FineTuneOptions
from recam.training.ensemble import train_ensemble
from recam.training.job import train as fine_tune

_ENSEMBLE_OPTIONS = [field.name for field in fields(EnsembleOptions)]
_RECIPE_OPTIONS = [field.name for field in fields(RecipeOptions)]

log = logging.getLogger(__name__)


def train(options: TrainOptions) -> dict[str, Any]:
    """Train the system that the options ask for, and return the content of its system.json.

    With several seeds, one system is trained for each, and the result has their contents under `seeds`.
    """
    if options.extend and options.overwrite:
        raise UsageError("--extend goes on from the output's system, and --overwrite starts anew. Give one of them.")
    if len(options.seed) > 1:
        return _train_each_seed(options)
    return _train_with_seed(options, options.seed[0] if options.seed else 0)


def _train_each_seed(options: TrainOptions) -> dict[str, Any]:
    """Train one system for each seed, each in a subfolder of the output, and return their descriptions by seed.

    If any falls below --min-accuracy, a `GateError` is raised only after the last has been trained.
    """
    if options.system == ENSEMBLE:
        raise UsageError("No seed changes an ensemble's weights. Give several when you train its members.")
    with open_job(options.output, options) as context:
        if trained.read_description(context.output):
            raise UsageError(f"{context.output} holds a system, and several seeds need a folder of their own.")
        # The caches lie outside each seed's folder, so that the seeds share them.
        caches: dict[str, Any] = {
            "summary_cache": options.summary_cache or files.join(context.output, "summaries"),
            "embedding_cache": options.embedding_cache or files.join(context.output, "embeddings"),
        }
        context.end_checks()
        systems: dict[str, dict[str, Any]] = {}
        failures: list[str] = []
        for seed in options.seed:
            log.info("Seed %d", seed)
            try:
                seed_options = replace(options, output=files.join(context.output, f"seed-{seed}"), **caches)
                systems[str(seed)] = _train_with_seed(seed_options, seed)
            except GateError as error:  # the other seeds are judged on their own
                systems[str(seed)] = error.result or {}
                failures.append(f"Seed {seed}: {error}")
    result = {"format_version": FORMAT_VERSION, "seeds": systems}
    if failures:
        raise GateError("\n".join(failures)).with_result(result)
    return result


def _train_with_seed(options: TrainOptions, seed: int) -> dict[str, Any]:
    """Train what the options ask for with one seed, and return the content of the result's system.json.

    That is `--preset best`, an ensemble or a single system. Options that do not apply to it raise a `UsageError`.
    """
    given = {name: value for name, value in vars(options).items() if value not in (None, (), [])}
    recipe_settings: dict[str, Any] = {name: given[name] for name in _RECIPE_OPTIONS if name in given} | {"seed": seed}
    blend_settings = {name: given[name] for name in _ENSEMBLE_OPTIONS if name in given}
    if options.extend and (options.preset == "best" or options.system == ENSEMBLE):
        raise UsageError("An ensemble cannot be trained on, since its weights suit its members as they are.")
    dev_rows = given.get("dev_rows", BEST_RECIPE.dev_rows if options.preset == "best" else None)
    if options.min_accuracy is not None and options.dev and dev_rows == 0:
        raise UsageError("--min-accuracy judges by --dev, of which no row would be reported on. Pass --dev-rows N.")

    if options.preset == "best":
        _check_best(options, given)
        recipe = best_recipe(recipe_settings)
        training = build(FineTuneOptions, options, system=DEFAULT_SYSTEM, preset="paper", recipe=recipe)
        return train_best(EnsembleConfig(training, **BEST_BLENDING | blend_settings))
    if options.system in (None, "best"):
        raise UsageError(f"Give --preset best and no SYSTEM, or one of {', '.join(TRAINABLE)}, {ENSEMBLE}.")
    if options.system == ENSEMBLE:
        _check_ensemble(options, given)
        training = build(FineTuneOptions, options, recipe=Recipe(**recipe_settings))
        return train_ensemble(EnsembleConfig(training, **blend_settings))
    choose_recipe = partial(recipe_for, str(options.system), options.choices.preset, **recipe_settings)
    recipes = {"recipe": choose_recipe(), "many_gaps_recipe": choose_recipe(many_gaps=True)}
    _refuse(given, _ENSEMBLE_OPTIONS, f"is for an ensemble, not for {options.system}")
    return fine_tune(build(FineTuneOptions, options, **recipes))


def _check_best(options: TrainOptions, given: Mapping[str, Any]) -> None:
    """Raise a `UsageError` if `--preset best` comes with a system, or with an option that the preset decides."""
    if options.system:
        raise UsageError(f"--preset best chooses its own systems. Leave out '{options.system}'.")
    decided = ["member", "similarity", "vectors", "context", "summarizer", "prompt", "patience"]
    decided += [name for name in given if name.startswith("classifier_")]
    _refuse(given, decided, "is not for --preset best")


def _check_ensemble(options: TrainOptions, given: Mapping[str, Any]) -> None:
    """Raise a `UsageError` if an ensemble has no member, or comes with an option that only a member can use."""
    defaults = {name: getattr(Recipe(), name) for name in ("dropout", "holdout")}
    changed = {name: value for name, value in given.items() if name not in defaults or value != defaults[name]}
    member_options = [name for name in _RECIPE_OPTIONS if name != "dev_rows"] + ["model", "similarity"]
    _refuse(changed, member_options, "is for training a member, not the ensemble")
    if not options.member:
        raise UsageError("An ensemble needs its systems, such as --member mlm --member runs/classifier.")


def _refuse(given: Mapping[str, Any], names: Iterable[str], why: str) -> None:
    """Raise a `UsageError` that names the flag and `why`, if any of the options in `names` was given."""
    for name in names:
        if name in given:
            flag = as_flag(f"no_{name}" if given[name] is False else name)
            raise UsageError(f"{flag} {why}. Leave it out.")
