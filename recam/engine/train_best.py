"""`--preset best`: tune a masked LM on most of the rows, and learn on the rest how to join it with the untuned one."""

from dataclasses import replace
from typing import Any

from recam.engine import cluster
from recam.engine.choices import named_system
from recam.engine.locations import cache_folders, forbid_cloud_lookups, output_folder
from recam.engine.train import check_workers, train
from recam.engine.train_ensemble import train_ensemble
from recam.engine.training_rows import TrainingRows, content_digest, read_training_rows
from recam.settings import BEST, EnsembleJob, digest
from recam.store import files, s3, trained
from recam.systems.splits import split


def train_best(job: EnsembleJob) -> dict[str, Any]:
    """Returns the content of system.json."""
    forbid_cloud_lookups()
    whole = job.training
    tuning = replace(
        whole,
        choices=replace(
            whole.choices, context=None, summarizer=None, max_tokens=whole.choices.max_tokens or BEST.tuned_tokens
        ),
        # The last step is kept. Held-out rows that picked it would flatter it, and its weight tells if it helped.
        recipe=whole.recipe.model_copy(update={"holdout": 0}),
        overwrite=False,
    )
    joining = replace(
        whole, choices=replace(whole.choices, context=whole.choices.context or BEST.context, max_tokens=None)
    )
    check_workers(tuning)
    with s3.impatiently():
        output = output_folder(whole.output)
        caches = cache_folders(output, whole.summary_cache, whole.embedding_cache)
        known = [] if whole.overwrite else trained.starting_models(output)
        systems = [named_system(step.system, step.choices, known) for step in (tuning, joining)]
        trained.require_free(output, systems[0].models, whole.overwrite, len(systems))
        read = read_training_rows(whole, output, *caches.folders)
    splits = split(read.labelled, read.dev, whole.recipe)
    settings = {
        "preset": BEST.name,
        "recipe": whole.recipe.model_dump(mode="json"),
        "starts_from": [system.fingerprint for system in systems],
        "ask_below": job.ask_below,
        "in_passage": job.in_passage,
        "precision": whole.hardware.precision.value,
        "all_data": content_digest(read.labelled, read.dev),
    }
    if not whole.overwrite and (finished := trained.if_trained_so(output, settings)):
        return finished
    # Among the checkpoints, so that an interrupted run finds it and publishing clears it away.
    member = files.join(trained.checkpoints(output), digest(settings), "tuned")
    with cluster.connected(whole.hardware.verbose):
        tuned = train(replace(tuning, output=member), TrainingRows(splits.train, [], [], 0))
        members = [member, f"{whole.system}={systems[1].stages[0].model.name}"]
        record = {**settings, "tuning": {name: tuned[name] for name in ("rows", "stages", "hardware")}}
        return train_ensemble(replace(job, training=joining, members=members), read, record)
