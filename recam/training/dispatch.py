"""From the options of `recam train` to the kind of training that they ask for."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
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

_OF_ENSEMBLES = [field.name for field in fields(EnsembleOptions)]
_OF_RECIPES = [field.name for field in fields(RecipeOptions)]

log = logging.getLogger(__name__)


def train(options: TrainOptions) -> dict[str, Any]:
    """Returns the content of system.json. For several seeds, `seeds` has that of each."""
    if options.extend and options.overwrite:
        raise UsageError("--extend goes on from the output's system, and --overwrite starts anew. Give one of them.")
    if len(options.seed) < 2:
        return _train(options, options.seed[0] if options.seed else 0)
    if options.system == ENSEMBLE:
        raise UsageError("No seed changes an ensemble's weights. Give several when you train its members.")
    with open_job(options.output, options) as context:
        if trained.read_description(context.output):
            raise UsageError(f"{context.output} holds a system, and several seeds need a folder of their own.")
        # Outside each seed's folder, so that the seeds share them.
        caches: dict[str, Any] = {
            "summary_cache": options.summary_cache or files.join(context.output, "summaries"),
            "embedding_cache": options.embedding_cache or files.join(context.output, "embeddings"),
        }
        context.end_checks()
        systems, failed = {}, list[str]()
        for seed in options.seed:
            log.info("Seed %d", seed)
            try:
                own = replace(options, output=files.join(context.output, f"seed-{seed}"), **caches)
                systems[str(seed)] = _train(own, seed)
            except GateError as error:  # the other seeds are judged on their own
                systems[str(seed)], failed = error.result or {}, [*failed, f"Seed {seed}: {error}"]
    result = {"format_version": FORMAT_VERSION, "seeds": systems}
    if failed:
        raise GateError("\n".join(failed)).with_result(result)
    return result


def _train(options: TrainOptions, seed: int) -> dict[str, Any]:
    given = {name: value for name, value in vars(options).items() if value not in (None, (), [])}
    chosen: dict[str, Any] = {name: given[name] for name in _OF_RECIPES if name in given} | {"seed": seed}
    if options.extend and (options.preset == "best" or options.system == ENSEMBLE):
        raise UsageError("An ensemble cannot be trained on, since its weights suit its members as they are.")
    blending = {name: given[name] for name in _OF_ENSEMBLES if name in given}
    dev_rows = given.get("dev_rows", BEST_RECIPE.dev_rows if options.preset == "best" else None)
    if options.min_accuracy is not None and options.dev and dev_rows == 0:
        raise UsageError("--min-accuracy judges by --dev, of which no row would be reported on. Pass --dev-rows N.")
    if options.preset == "best":
        if options.system:
            raise UsageError(f"--preset best chooses its own systems. Leave out '{options.system}'.")
        unfit = ("member", "similarity", "vectors", "context", "summarizer", "prompt", "patience")
        _refuse(
            given, [*unfit, *(name for name in given if name.startswith("classifier_"))], "is not for --preset best"
        )
        training = build(FineTuneOptions, options, system=DEFAULT_SYSTEM, preset="paper", recipe=best_recipe(chosen))
        return train_best(EnsembleConfig(training, **BEST_BLENDING | blending))
    if options.system in (None, "best"):
        raise UsageError(f"Give --preset best and no SYSTEM, or one of {', '.join(TRAINABLE)}, {ENSEMBLE}.")
    if options.system == ENSEMBLE:
        usual = {name: getattr(Recipe(), name) for name in ("dropout", "holdout")}
        changed = {name: value for name, value in given.items() if name not in usual or value != usual[name]}
        of_members = [name for name in _OF_RECIPES if name != "dev_rows"] + ["model", "similarity"]
        _refuse(changed, of_members, "is for training a member, not the ensemble")
        if not options.member:
            raise UsageError("An ensemble needs its systems, such as --member mlm --member runs/classifier.")
        return train_ensemble(EnsembleConfig(build(FineTuneOptions, options, recipe=Recipe(**chosen)), **blending))
    recipe = recipe_for(str(options.system), options.choices.preset, **chosen)
    _refuse(given, _OF_ENSEMBLES, f"is for an ensemble, not for {options.system}")
    return fine_tune(build(FineTuneOptions, options, recipe=recipe))


def _refuse(given: Mapping[str, Any], names: Iterable[str], why: str) -> None:
    for name in filter(given.__contains__, names):
        raise UsageError(f"{as_flag('no_' * (given[name] is False) + name)} {why}. Leave it out.")
