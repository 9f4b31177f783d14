"""Load a model for a task, and choose whether our layers or Transformers' compute it."""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from recam.core.errors import UsageError
from recam.core.formats import Recipe
from recam.models import roberta
from recam.models.architectures import Architecture, architecture_of, require_architecture
from recam.models.batch import Batch, pack
from recam.models.batching import on_one_thread
from recam.models.inputs import Input, Task
from recam.models.pretrained import load_pretrained, position_limit
from recam.models.roberta import Roberta
from recam.models.runtime import Runtime
from recam.models.sample_text import sample_sequences
from recam.models.startup_check import check_roberta, checked
from recam.models.tokenize.tokens import PlainTokenizer
from recam.models.transformers_layers import TransformersLayers

_ARCHITECTURES = {
    Task.MASKED_LM: Architecture.MASKED_LM,
    Task.VECTORS: Architecture.MASKED_LM,
    Task.DISCRIMINATOR: Architecture.ELECTRA,
    Task.SEQ2SEQ: Architecture.ENCODER_DECODER,
    Task.CAUSAL_LM: Architecture.DECODER,
}
_SAMPLE_LENGTHS = (*[64] * 8, 128, 384)  # of the text that int8's scales are taken from


@dataclass(frozen=True)
class Model:
    """A `Model` is a loaded model on its device, with its tokenizer and the layers that compute it.

    The layers compute in the runtime's precision. Embeddings, heads and trained weights stay in fp32.
    """

    task: Task
    folder: Path
    runtime: Runtime
    config: Any
    tokenizer: PlainTokenizer
    position_limit: int
    embeddings: nn.Embedding
    layers: Roberta | TransformersLayers
    trained_weights: dict[str, nn.Parameter]  # by Transformers' names and in its order, whichever layers compute
    identity: str | None  # for Task.VECTORS: a digest of the weights and the precision, which keys the cache
    int8_layers: Roberta | None = None

    @property
    def uses_our_layers(self) -> bool:
        return isinstance(self.layers, Roberta)

    def log_scores(self, batch: Batch) -> Tensor:
        """Run the model on a batch, and return each class's log-probability at the positions whose output is wanted.

        The shape is [wanted positions, classes]. A discriminator gives its negated logits instead. Options are compared
        by these scores.
        """
        logits = self.layers.logits(batch)
        return -logits if self.task is Task.DISCRIMINATOR else logits.log_softmax(-1)

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Save a fine-tuned model and its tokenizer to `folder`: the starting model, with `weights` put in.

        The starting model is read afresh, since freezing has rounded some of the loaded weights.
        """
        model, tokenizer = _open(self.task, self.folder, training=True)
        if unknown := model.load_state_dict(weights, strict=False).unexpected_keys:
            raise KeyError(f"{self.folder} has no weight called {unknown[0]}")
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    def weights_in(self, folder: Path) -> dict[str, Tensor]:
        """Load the model that `save` wrote to `folder`, and return the values of its trainable weights by name."""
        saved = _open(self.task, folder, training=False)[0].state_dict()
        return {name: saved[name].clone() for name in self.trained_weights}  # the file may be mapped, and be replaced


def load_model(task: Task, folder: Path, runtime: Runtime, recipe: Recipe | None = None) -> Model:
    """Load the model in `folder` onto the runtime's device, with the fastest layers that can compute it.

    With a `recipe`, the weights that it trains get gradients. Without one, all are frozen.
    """
    if task is Task.CAUSAL_LM and architecture_of(folder) is Architecture.ENCODER_DECODER:
        task = Task.SEQ2SEQ
    model, stored_tokenizer = _open(task, folder, training=recipe is not None)
    tokenizer, limit = PlainTokenizer(stored_tokenizer), position_limit(model, stored_tokenizer)
    identity = _identity(model, runtime) if task is Task.VECTORS else None
    top_layers = recipe.top_layers if recipe else 0
    frozen = _freeze_both_stacks(model, top_layers) if task is Task.SEQ2SEQ else _freeze(folder, model, top_layers)
    model.to(runtime.device)

    layers: Roberta | TransformersLayers | None = None
    if runtime.tuned and roberta.is_supported(model.config):
        check = partial(check_roberta, model=model, tokenizer=tokenizer, limit=limit, runtime=runtime)
        layers = checked(partial(Roberta, model), check, "RoBERTa", runtime)
    if layers is None:
        for module in frozen.modules():
            if isinstance(module, nn.Linear):
                module.to(runtime.dtype)
        layers = TransformersLayers(model, task, tokenizer, runtime, frozen)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    embeddings = model.get_input_embeddings()
    int8 = None
    if runtime.int8 and isinstance(layers, Roberta) and task is not Task.VECTORS:  # vectors are cached as exact ones
        int8 = _in_int8(layers, model, tokenizer, limit, runtime)
    return Model(task, folder, runtime, model.config, tokenizer, limit, embeddings, layers, trained, identity, int8)


def _in_int8(layers: Roberta, model: Any, tokenizer: PlainTokenizer, limit: int, runtime: Runtime) -> Roberta:
    """Return a copy of recam's RoBERTa layers that computes in int8, calibrated on the bundled sample text."""
    lengths = [min(length, limit) for length in _SAMPLE_LENGTHS]
    inputs = [Input(ids, range(len(ids))) for ids in sample_sequences(tokenizer, lengths, hasattr(model, "lm_head"))]
    # Sums may round differently with another number of threads, and every worker must get the same scales.
    with on_one_thread(), torch.no_grad():
        return layers.in_int8(model, pack(inputs, runtime))


def _open(task: Task, folder: Path, training: bool) -> tuple[Any, Any]:
    """Load the Transformers model that suits the task, in fp32, and return it with its tokenizer."""
    if task in _ARCHITECTURES:
        require_architecture(folder, _ARCHITECTURES[task])
    if task is Task.CAUSAL_LM:
        return load_pretrained(hf.AutoModelForCausalLM, folder, torch.float32)
    if task is Task.SEQ2SEQ:
        return load_pretrained(hf.AutoModelForSeq2SeqLM, folder, torch.float32)
    if task is Task.CLASSIFIER:
        labels: dict[str, Any] = {"id2label": {0: "wrong", 1: "right"}, "label2id": {"wrong": 0, "right": 1}}
        return load_pretrained(hf.AutoModelForSequenceClassification, folder, torch.float32, training, **labels)
    if task is Task.DISCRIMINATOR:
        return load_pretrained(hf.AutoModelForPreTraining, folder, torch.float32)
    model, tokenizer = load_pretrained(hf.AutoModelForMaskedLM, folder, torch.float32)
    if tokenizer.mask_token_id not in range(model.get_input_embeddings().num_embeddings):
        raise UsageError(f"{folder} has no mask token that its model knows. Use a model such as RoBERTa or BERT.")
    return model, tokenizer


def _identity(model: Any, runtime: Runtime) -> str:
    """Return a digest of the encoder's weights and the runtime's precision."""
    digest = hashlib.sha256(str(runtime.dtype).encode())
    for weight in model.base_model.parameters():
        digest.update(weight.detach().contiguous().numpy())
    return digest.hexdigest()[:16]


def _freeze(folder: Path, model: Any, top_layers: int | None) -> nn.ModuleList:
    """Freeze all of a model except its `top_layers` top layers and its head, and return the frozen layers.

    If `top_layers` is None, nothing is frozen. If it is 0, the head is frozen too.
    """
    if top_layers is None:
        return nn.ModuleList()
    base, depth = model.base_model, model.config.num_hidden_layers
    stacks = (module for module in base.modules() if isinstance(module, nn.ModuleList) and len(module) == depth)
    layers = next(stacks, nn.ModuleList())
    if top_layers and not layers:
        raise UsageError(f"{folder} has no separate layers to choose from. Pass --top-layers all.")
    frozen_count = max(0, len(layers) - top_layers)
    # The masked LM's output matrix is the embedding table, and so freezes with it.
    (base if top_layers else model).requires_grad_(False)
    layers[frozen_count:].requires_grad_(True)
    if top_layers and getattr(base, "pooler", None):
        base.pooler.requires_grad_(True)
    return nn.ModuleList(list(layers)[:frozen_count])


def _freeze_both_stacks(model: Any, top_layers: int | None) -> nn.ModuleList:
    """Freeze all of an encoder-decoder except the top layers of each stack, and return the frozen layers.

    The head is the embedding table, and freezes too. If `top_layers` is None, nothing is frozen.
    """
    frozen = nn.ModuleList()
    if top_layers is not None:
        model.requires_grad_(False)
        for stack in (model.get_encoder(), model.get_decoder()):
            layers = next(child for child in stack.children() if isinstance(child, nn.ModuleList))
            lowest = max(0, len(layers) - top_layers)
            layers[lowest:].requires_grad_(True)
            frozen.extend(layers[:lowest])
    return frozen
