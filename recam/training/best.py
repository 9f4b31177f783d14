"""`--preset best` tunes a masked LM on most of the rows, and fits an ensemble of its two readings on the rest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from recam.cluster.job_context import open_job
from recam.core.digests import digest
from recam.core.errors import UsageError
from recam.core.formats import Recipe
from recam.core.presets import BEST_FIRST_TOKENS, BEST_RECIPE, BEST_SECOND_CONTEXT
from recam.inference.choose import named_system
from recam.outputs import trained
from recam.storage import files
from recam.systems import recipe_with
from recam.training.config import EnsembleConfig
from recam.training.ensemble import TunedMember, train_ensemble
from recam.training.job import check_workers, train
from recam.training.publish import judged
from recam.training.rows import TrainingRows, content_digest, read_training_rows
from recam.training.splits import split

_TUNING_FIELDS = ("rows", "stages", "hardware", "seconds")  # of the tuned model's system.json, kept in the ensemble's


def best_recipe(chosen: Mapping[str, Any]) -> Recipe:
    """Return the training hyperparameters of `--preset best`, with the user's `chosen` ones applied.

    It raises a `UsageError` if they hold out no rows.
    """
    recipe = recipe_with(BEST_RECIPE, chosen)
    if not recipe.holdout:
        raise UsageError("best learns its ensemble on held-out rows. Give a --holdout above 0.")
    return recipe


def train_best(options: EnsembleConfig, shared: str | None = None) -> dict[str, Any]:
    """Train `--preset best`: fine-tune a masked LM, and fit an ensemble of two ways of running it on held-out rows.

    One way reads the start of a passage, and the other reads more. The ensemble is published to the output folder, and
    the content of its system.json is returned. Jobs that are given the same `shared` folder tune the model and score
    with it only once.
    """
    training = options.training
    # The last step is kept, since held-out rows that picked one would flatter it.
    recipe = training.recipe.model_copy(update={"holdout": 0})
    tuning = replace(
        training, max_tokens=training.max_tokens or BEST_FIRST_TOKENS, recipe=recipe, overwrite=False, min_accuracy=None
    )
    blending = replace(training, model=None, max_tokens=None, context=BEST_SECOND_CONTEXT)
    check_workers(tuning)
    with open_job(training.output, training) as context:
        output = context.output
        known_models = trained.starting_models(output, training.overwrite)
        [first_stage] = named_system(tuning.system, tuning.choices, known_models).stages
        trained.require_free(output, [first_stage.model])
        rows = read_training_rows(training)
        splits = split(rows.labelled, rows.dev, training.recipe)
        tuning_settings = {
            "start": first_stage.model_dump(mode="json"),
            "recipe": training.recipe.model_dump(mode="json"),
            "precision": training.precision,
            "all_data": content_digest(rows.labelled, rows.dev),
        }
        settings = {"preset": "best", **tuning_settings, **options.settings}
        context.lock()
        if not training.overwrite and (finished := trained.read_if_same_settings(output, settings)):
            return judged(finished, training.min_accuracy, output)
        # The workspace lies among the checkpoints, so an interrupted run finds it and publishing clears it away.
        workspace = files.join(shared or trained.checkpoints(output), digest(tuning_settings))
        tuned = files.join(workspace, "tuned")
        with context.connected():
            description = train(replace(tuning, output=tuned), TrainingRows(list(splits.train), [], [], 0))
            record = {**settings, "tuning": {name: description[name] for name in _TUNING_FIELDS if name in description}}
            ensemble = replace(options, training=blending, member=[tuned, f"{training.system}={tuned}"])
            return train_ensemble(ensemble, rows, TunedMember(tuned, record, files.join(workspace, "answers")))
