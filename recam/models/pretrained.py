"""Open Hugging Face models from a folder."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, logging
from transformers.generation.utils import ALL_CACHE_NAMES

from recam.core import heartbeat
from recam.core.errors import UsageError, first_line
from recam.core.imports import importing

CACHE_KEYWORD = ALL_CACHE_NAMES[0]  # `past_key_values`, until Transformers renamed it
_UNSTATED_LIMIT = 512
_NO_LIMIT = 1 << 20  # a tokenizer that knows no limit reports an enormous one


def set_transformers_verbosity(verbose: bool) -> None:
    """Silence Transformers' warnings and progress bars, unless `verbose`."""
    if not verbose:
        logging.set_verbosity_error()
        logging.disable_progress_bar()


@importing()
def load_config(folder: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(folder)
    except Exception as error:  # a damaged file raises any type
        raise UsageError(f"{folder} does not open with AutoConfig: {first_line(error)}.") from error


@heartbeat.waiting("a model to load")
@importing()  # Transformers imports a model's code as it opens the first one
def load_pretrained(
    auto_class: Any, folder: Path, dtype: torch.dtype, new_head: bool = False, **config: Any
) -> tuple[Any, Any]:
    """Load a model and its tokenizer from a folder, and raise a `UsageError` if they are damaged or do not match.

    Weights that the folder lacks are an error too, unless `new_head` says that a head is to be trained.
    """
    try:
        model, loading = auto_class.from_pretrained(
            folder,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=new_head,
            use_kernels=False,  # on a GPU, each worker would download whatever the hub has that day
            **config,
        )
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file raises any type, and `tokenizers` raises a bare Exception
        raise UsageError(f"{folder} does not open with {auto_class.__name__}: {first_line(error)}.") from error
    # Pegasus-XSum's file leaves out its position tables, which are computed and not learnt.
    computed = tuple(name for name, module in model.named_modules() if "Sinusoidal" in type(module).__name__)
    missing = [name for name in loading["missing_keys"] if not name.startswith(computed)]
    if missing and not new_head:
        raise UsageError(
            f"{folder} lacks weights that {type(model).__name__} needs, such as {min(missing)}. "
            "Use a model of that kind, or make one with `recam train`."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what Transformers makes up when the files are missing
        raise UsageError(f"{folder} holds no tokenizer. Save the model's tokenizer into it.")
    # No text gives a special token, and BART-large-CNN has one that its table lacks.
    needed = 1 + max(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids))
    rows = len(model.get_input_embeddings().weight)
    if needed > rows:
        raise UsageError(
            f"The tokenizer of {folder} has {needed:,} tokens, and its model knows {rows:,}. "
            "Save the model's own tokenizer into it, or call resize_token_embeddings and save the model again."
        )
    for weight in (*model.parameters(), *model.buffers()):  # they are mapped from the file, which may be written over
        weight.data = weight.data.clone()
    for layers in (module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
        for layer in layers:
            layer.register_forward_hook(heartbeat.tick)
    return model.eval(), tokenizer


def position_limit(model: Any, tokenizer: Any) -> int:
    """Return the most tokens that the model takes in one input."""
    positions = getattr(model.config, "max_position_embeddings", None) or _NO_LIMIT
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts positions from after its padding id
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    limit = min(positions, tokenizer.model_max_length)
    return limit if limit < _NO_LIMIT else _UNSTATED_LIMIT
