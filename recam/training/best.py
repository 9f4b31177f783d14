"""`--preset best`: tune a masked LM on most of the rows, and learn on the rest how to weigh its two readings."""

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

_OF_TUNING = ("rows", "stages", "hardware", "seconds")


def best_recipe(chosen: Mapping[str, Any]) -> Recipe:
    if not (recipe := recipe_with(BEST_RECIPE, chosen)).holdout:
        raise UsageError("best learns its ensemble on held-out rows. Give a --holdout above 0.")
    return recipe


def train_best(options: EnsembleConfig, shared: str | None = None) -> dict[str, Any]:
    """Returns the content of system.json. Jobs with one `shared` folder tune and ask their members only once."""
    whole = options.training
    # The last step is kept, since held-out rows that picked one would flatter it.
    recipe = whole.recipe.model_copy(update={"holdout": 0})
    tuning = replace(
        whole, max_tokens=whole.max_tokens or BEST_FIRST_TOKENS, recipe=recipe, overwrite=False, min_accuracy=None
    )
    joining = replace(whole, model=None, max_tokens=None, context=BEST_SECOND_CONTEXT)
    check_workers(tuning)
    with open_job(whole.output, whole) as context:
        output = context.output
        known = trained.starting_models(output, whole.overwrite)
        [start] = named_system(tuning.system, tuning.choices, known).stages
        trained.require_free(output, [start.model])
        read = read_training_rows(whole)
        splits = split(read.labelled, read.dev, whole.recipe)
        shaping_the_weights = {
            "start": start.model_dump(mode="json"),
            "recipe": whole.recipe.model_dump(mode="json"),
            "precision": whole.precision,
            "all_data": content_digest(read.labelled, read.dev),
        }
        settings = {"preset": "best", **shaping_the_weights, **options.settings}
        context.lock()
        if not whole.overwrite and (finished := trained.if_trained_so(output, settings)):
            return judged(finished, whole.min_accuracy, output)
        # Among the checkpoints, an interrupted run finds it and publishing clears it away.
        work = files.join(shared or trained.checkpoints(output), digest(shaping_the_weights))
        tuned = files.join(work, "tuned")
        with context.connected():
            description = train(replace(tuning, output=tuned), TrainingRows(list(splits.train), [], [], 0))
            record = {**settings, "tuning": {name: description[name] for name in _OF_TUNING if name in description}}
            ensemble = replace(options, training=joining, member=[tuned, f"{whole.system}={tuned}"])
            return train_ensemble(ensemble, read, TunedMember(tuned, record, files.join(work, "answers")))
