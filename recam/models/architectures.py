"""Tell a model's architecture from its config, and refuse a wrong one by naming the systems that take it."""

from enum import Enum
from pathlib import Path

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from recam.core.errors import UsageError
from recam.models.pretrained import load_config


class Architecture(Enum):
    """An `Architecture` is a kind of model. Its value holds its name in messages, and the flags that take it."""

    MASKED_LM = "masked language model", "--system mlm, top5 and top5-cosine take"
    ELECTRA = "ELECTRA", "--system electra takes"
    ENCODER_DECODER = "encoder-decoder", "--system likelihood and --summarizer take"
    DECODER = "decoder", "--system likelihood takes"


def architecture_of(folder: Path) -> Architecture | None:
    """Return the architecture of the model in a folder, or None if no system takes it."""
    config = load_config(folder)
    if config.is_encoder_decoder:
        return Architecture.ENCODER_DECODER
    if config.model_type == "electra" and "ElectraForMaskedLM" not in (config.architectures or ()):
        return Architecture.ELECTRA
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return Architecture.MASKED_LM
    return Architecture.DECODER if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else None


def require_architecture(folder: Path, wanted: Architecture) -> None:
    """Raise a `UsageError` unless the model in `folder` has the `wanted` architecture."""
    found = architecture_of(folder)
    if found is wanted:
        return
    wanted_name, _ = wanted.value
    if found is None:
        raise UsageError(f"{folder} is no {wanted_name}, and no system takes it. Choose another model.")
    name, takers = found.value
    raise UsageError(f"{folder} is no {wanted_name}. It is of the kind that {takers}: {name}.")
