"""Name the models behind a run's systems, where the systems' descriptions give only a folder."""

from contextlib import suppress

from recam.core.errors import RecamError
from recam.core.formats import ModelRef, ScoreSettings, SystemDocument
from recam.storage import files, model_digests, s3, weights


def origin_sentences(settings: ScoreSettings, reads_s3: bool) -> list[str]:
    """Return sentences that say which model each trained folder started from, and which model summarizes.

    Without `reads_s3`, folders in S3 are passed over, so that a report on local results needs no network.
    """
    chains = [chain for system in settings.systems.values() for chain in system.chains]
    models = dict.fromkeys(stage.model for chain in chains for stage in chain.stages)
    readable = [model for model in models if reads_s3 or not files.is_s3(model.name)]
    sentences = list(filter(None, map(_trained_from, readable)))
    sentences += [f"Summaries are by {chain.summarizer.name}." for chain in chains if chain.stages and chain.summarizer]
    return list(dict.fromkeys(sentences))


def _trained_from(model: ModelRef) -> str | None:
    """Return a sentence that names what recam trained `model` from, if its folder still holds those weights."""
    if model.on_hub:
        return None
    with suppress(RecamError), s3.short_retries():  # a report must not depend on the system's folder
        owner = model_digests.owner(model.name)
        if owner and weights.pin_folder(model.name, [model]).revision == model.revision:
            folder, description = owner
            return f"{folder} was trained from {' and '.join(starting_models(SystemDocument(**description)))}."
    return None


def starting_models(document: SystemDocument) -> list[str]:
    """Return the names of the models that a trained system's stages started from, without repeats."""
    if document.start:
        return [document.start.model.name]
    return list(dict.fromkeys(stage.model.name for chain in document.system.chains for stage in chain.stages))
