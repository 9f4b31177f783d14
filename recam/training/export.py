"""Write a trained stage into the draft of its system, and check later that its files there are undamaged."""

import math
import tempfile
from pathlib import Path

from recam.core import heartbeat
from recam.core.errors import RecamError
from recam.core.records import Question
from recam.storage import files, weights
from recam.systems.capitals import with_lower_case_options
from recam.systems.chain import load_pipeline
from recam.systems.pipeline import Pipeline
from recam.training.loop import StageTraining

Digests = dict[str, str]  # the SHA-256 of each file, by its name


def export(stage: Pipeline, training: StageTraining, row: Question, target: str) -> Digests:
    """Write a stage's best weights to `target`, and return the digests of the files.

    The weights are first loaded back from their files, and must give finite scores for `row`.
    """
    with heartbeat.waiting("the trained weights to be written"), tempfile.TemporaryDirectory() as folder:
        with weights.opened(stage.processor.spec.model):  # the frozen weights are read again
            stage.trainable.save(training.best_weights, Path(folder))
        _require_answer(stage, Path(folder), row)
        written = files.walk(folder)
        for file in written:
            files.copy(file.uri, files.join(target, files.basename(file.uri)))
        return {files.basename(file.uri): files.sha256(file) for file in written}


def is_whole(target: str, digests: Digests) -> bool:
    """Return whether every file in `digests` exists in `target` and still has its digest."""
    with heartbeat.waiting("the trained weights to be checked"):
        stored = {name: files.stat(files.join(target, name)) for name in digests}
        return all(file and files.sha256(file) == digests[name] for name, file in stored.items())


def _require_answer(stage: Pipeline, folder: Path, row: Question) -> None:
    """Load a saved model from `folder`, score `row` with it, and raise an error if its loss is not finite."""
    spec = stage.processor.spec
    if spec.context != "none":
        spec = spec.model_copy(update={"context": "passage"})  # so that no summarizer is needed
    loaded = load_pipeline(spec, folder, stage.model.runtime, lambda _: [])
    [metrics] = loaded.metrics(loaded.read([with_lower_case_options(row)]))
    if not math.isfinite(metrics.loss):
        raise RecamError(
            f"The trained {spec.name} model gives scores that are not finite, so it replaces nothing. "
            "Lower --learning-rate."
        )
