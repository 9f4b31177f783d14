"""A Hugging Face encoder that runs its head only where an output is wanted."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, AutoModelForPreTraining, AutoModelForSequenceClassification

from recam.errors import UsageError
from recam.nn.batching import map_batched, padded, token_batches
from recam.nn.examples import Choice, Example
from recam.nn.frozen import freeze_linears
from recam.nn.optimizer import Learner
from recam.nn.packed import MODEL_TYPES, PackedRoberta
from recam.nn.pretrained import load_pretrained, position_limit
from recam.nn.runtime import Runtime
from recam.nn.tokens import Input, PlainTokenizer
from recam.settings import Recipe

Result = TypeVar("Result")


class Encoder(Learner):
    """The layers compute in the runtime's precision. Embeddings, heads and trained weights stay in fp32."""

    roberta_head: str

    def __init__(self, folder: Path, runtime: Runtime, recipe: Recipe | None = None) -> None:
        """With a `recipe`, the weights that it trains get gradients."""
        self.runtime = runtime
        self._folder = folder
        self.model, tokenizer = self._load(training=recipe is not None)
        self.tokenizer = PlainTokenizer(tokenizer)
        self.mask_id: int = tokenizer.mask_token_id
        self.position_limit = position_limit(self.model, tokenizer)
        self._pad_id = tokenizer.pad_token_id or 0
        self._frozen_layers = self._freeze(recipe.top_layers if recipe else 0)
        self.packed: PackedRoberta | None = None
        if runtime.tuned and self.model.config.model_type in MODEL_TYPES:
            self.packed = PackedRoberta(self.model.base_model, len(self._frozen_layers), runtime)
            if not recipe:
                freeze_linears(getattr(self.model, self.roberta_head), replace(runtime, dtype=torch.float32))
        for module in self._frozen_layers.modules():
            if isinstance(module, nn.Linear):
                module.to(runtime.dtype)
        self.model.to(runtime.device)
        self.token_budget = min(runtime.token_budget(), 8192) if recipe else runtime.token_budget()

    def logits(self, batch: Sequence[Input]) -> Tensor:
        """One fp32 row for each wanted position of each sequence, in order."""
        if not self.packed:
            return self._padded_logits(batch)
        with self.runtime.autocast():
            hidden = self.packed.hidden_states(batch)
        return getattr(self.model, self.roberta_head)(hidden.float()[:, None]).flatten(1)

    def log_scores(self, batch: Sequence[Input]) -> Tensor:
        """What options are compared by, in the shape of `logits`."""
        return self.logits(batch).log_softmax(-1)

    def map(self, function: Callable[[list[Input]], list[Result]], inputs: Sequence[Input]) -> list[Result]:
        """Apply `function`, which runs the model, to batches of a good size, without gradients."""
        # The padded pass hooks the model, so two cannot run at once.
        side_by_side = self.runtime.on_cpu and self.packed is not None
        with self.runtime.turn:
            lengths = [len(one.ids) for one in inputs]
            return map_batched(torch.no_grad()(function), inputs, lengths, self.token_budget, side_by_side)

    def losses(self, examples: Sequence[Example | Choice]) -> Iterator[Tensor]:
        lengths = [sum(len(one.ids) for one in example.inputs) for example in examples]
        for indices in token_batches(lengths, self.token_budget):
            inputs = [one for index in indices for one in examples[index].inputs]
            scores = dict(zip(inputs, self.log_scores(inputs).split([len(one.wanted) for one in inputs]), strict=True))
            yield torch.stack([examples[index].loss(scores) for index in indices]).sum()

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.trained_weights().values(), learning_rate, fused=True)

    def set_dropout(self, on: bool) -> None:
        """Frozen layers never drop out: they cannot adapt to it, and it is slow on a CPU."""
        self.model.train(on)
        self._frozen_layers.eval()

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write the starting model with `weights` in it. It is read afresh, since freezing rounds weights."""
        model, tokenizer = self._load(training=True)
        model.load_state_dict(weights, strict=False)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    @abstractmethod
    def _load(self, training: bool) -> tuple[Any, Any]:
        """The model in fp32, and its tokenizer."""

    @abstractmethod
    def _padded_logits(self, batch: Sequence[Input]) -> Tensor:
        """`logits` through the model's own forward pass."""

    def _forward(self, batch: Sequence[Input], select: Callable[[Tensor], Tensor]) -> Tensor:
        """The model's own pass over a padded batch, with its head in fp32 on what `select` keeps."""

        # Each architecture names its head differently, but all feed it the base model's output.
        def before_head(_module: nn.Module, _inputs: Any, output: Any) -> None:
            output.last_hidden_state = select(output.last_hidden_state).float()
            if getattr(output, "pooler_output", None) is not None:
                output.pooler_output = output.pooler_output.float()
            # In bf16, logits near 30 are 0.125 apart, and options would tie.
            torch.set_autocast_enabled(self.runtime.device.type, False)

        inputs = padded([sequence.ids for sequence in batch], self._pad_id, self.runtime.device)
        with self.runtime.autocast(), self.model.base_model.register_forward_hook(before_head):
            return self.model(**inputs).logits

    def _forward_at_gaps(self, batch: Sequence[Input]) -> Tensor:
        rows = [row for row, sequence in enumerate(batch) for _ in sequence.wanted]
        columns = [position for sequence in batch for position in sequence.wanted]
        return self._forward(batch, lambda hidden: hidden[rows, columns][None])[0]

    def _freeze(self, top_layers: int | None) -> nn.ModuleList:
        """Leave only the top layers and the head trainable: all if None, and nothing if 0. Returns the other layers."""
        if top_layers is None:
            return nn.ModuleList()
        base, depth = self.model.base_model, self.model.config.num_hidden_layers
        stacks = (module for module in base.modules() if isinstance(module, nn.ModuleList) and len(module) == depth)
        layers = next(stacks, nn.ModuleList())
        if top_layers and not layers:
            raise UsageError(f"{self._folder} has no separate layers to choose from. Pass --top-layers all.")
        frozen = max(0, len(layers) - top_layers)
        # The masked LM's output matrix is the embedding table, and so freezes with it.
        (base if top_layers else self.model).requires_grad_(False)
        layers[frozen:].requires_grad_(True)
        if top_layers and getattr(base, "pooler", None):
            base.pooler.requires_grad_(True)
        return nn.ModuleList(list(layers)[:frozen])


class MaskedEncoder(Encoder):
    """Logits over the vocabulary."""

    roberta_head = "lm_head"

    def _load(self, training: bool) -> tuple[Any, Any]:
        model, tokenizer = load_pretrained(AutoModelForMaskedLM, self._folder, torch.float32)
        if model.config.is_encoder_decoder or tokenizer.mask_token_id is None:
            raise UsageError(f"{self._folder} is no masked language model. Use one such as RoBERTa or BERT.")
        return model, tokenizer

    def _padded_logits(self, batch: Sequence[Input]) -> Tensor:
        return self._forward_at_gaps(batch)


class Discriminator(Encoder):
    """ELECTRA's one logit for a token: that it was replaced."""

    def log_scores(self, batch: Sequence[Input]) -> Tensor:
        return -self.logits(batch)

    def _load(self, training: bool) -> tuple[Any, Any]:
        model, tokenizer = load_pretrained(AutoModelForPreTraining, self._folder, torch.float32)
        if model.config.model_type != "electra":
            raise UsageError(f"{self._folder} is no ELECTRA. Use one such as google/electra-large-discriminator.")
        return model, tokenizer

    def _padded_logits(self, batch: Sequence[Input]) -> Tensor:
        return self._forward_at_gaps(batch)[:, None]


class BinaryEncoder(Encoder):
    """Two logits for a whole sequence, whose wanted position is its first."""

    roberta_head = "classifier"

    def _load(self, training: bool) -> tuple[Any, Any]:
        labels = {"id2label": {0: "wrong", 1: "right"}, "label2id": {"wrong": 0, "right": 1}}
        return load_pretrained(
            AutoModelForSequenceClassification, self._folder, torch.float32, new_head=training, **labels
        )

    def _padded_logits(self, batch: Sequence[Input]) -> Tensor:
        return self._forward(batch, lambda hidden: hidden)
