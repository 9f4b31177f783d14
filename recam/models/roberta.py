"""RoBERTa over sequences laid end to end, for scoring and for training.

It computes with the parameters of a Transformers model, which keep their names, and runs none of its code.
Products are in the runtime's precision. Embeddings, the sums between layers and the head are in fp32: in bf16, logits
near 30 are 0.125 apart, and options would tie.
Shapes: T tokens of all sequences, W wanted positions, H width.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recam.core import heartbeat
from recam.models.attention import attend
from recam.models.batch import Batch
from recam.models.compiled import LazyCompile
from recam.models.linear import ACTIVATIONS, TrainedLinear, linear
from recam.models.runtime import Runtime

Function = Callable[[Tensor], Tensor]


def is_supported(config: Any) -> bool:
    return (
        config.model_type in ("roberta", "xlm-roberta") and config.hidden_act in ACTIVATIONS and not config.is_decoder
    )


@dataclass(frozen=True)
class _Layer:
    project: Function  # to queries, keys and values
    mix: Function
    attention_norm: nn.LayerNorm
    expand: Function
    contract: Function
    output_norm: nn.LayerNorm
    is_trained: bool

    @classmethod
    def of(cls, layer: Any, activation: str, runtime: Runtime) -> "_Layer":
        attention, output = layer.attention, layer.output
        return cls(
            linear(runtime, attention.self.query, attention.self.key, attention.self.value),
            linear(runtime, attention.output.dense),
            attention.output.LayerNorm,
            linear(runtime, layer.intermediate.dense, activation=activation),
            linear(runtime, output.dense),
            output.LayerNorm,
            output.dense.weight.requires_grad,
        )


class Roberta:
    def __init__(self, model: Any, runtime: Runtime) -> None:
        """`model` is on the device. Its frozen layers are copied, so it can be dropped afterwards."""
        self._runtime, self._config, self._dropout = runtime, model.config, False
        self._embeddings = model.base_model.embeddings
        self._layers = [_Layer.of(layer, model.config.hidden_act, runtime) for layer in model.base_model.encoder.layer]
        is_trained = self._layers[-1].is_trained
        # Not in training, where a resumed run must round as an unbroken one does.
        self._add_norm = _add_norm if is_trained else LazyCompile(_add_norm, runtime)
        exact, of_head = replace(runtime, dtype=torch.float32), TrainedLinear if is_trained else linear
        if head := getattr(model, "lm_head", None):
            self._head = [of_head(exact, head.dense, activation="gelu"), head.layer_norm, of_head(exact, head.decoder)]
            self._head_dropout = 0.0
        else:
            head = model.classifier
            self._head = [of_head(exact, head.dense, activation="tanh"), of_head(exact, head.out_proj)]
            self._head_dropout = head.dropout.p

    def set_dropout(self, on: bool) -> None:
        self._dropout = on

    def logits(self, batch: Batch) -> Tensor:
        """[W, classes]"""
        hidden = self.hidden_states(batch)
        for part in self._head:
            hidden = part(_dropped(hidden, self._head_dropout * self._dropout))
        return hidden

    def hidden_states(self, batch: Batch) -> Tensor:
        """The last layer's output at the wanted positions, [W, H]."""
        config, tables = self._config, self._embeddings
        hidden = tables.word_embeddings(batch.ids_T) + tables.token_type_embeddings.weight[0]
        hidden = tables.LayerNorm(hidden + tables.position_embeddings(batch.positions_T + tables.padding_idx + 1))
        hidden = rounded = _dropped(hidden, config.hidden_dropout_prob * self._dropout)
        for layer in self._layers:
            heartbeat.tick()
            # Frozen layers never drop out: they cannot adapt to it, and it is slow on a CPU.
            drops = self._dropout and layer.is_trained
            of_weights, of_states = config.attention_probs_dropout_prob * drops, config.hidden_dropout_prob * drops
            attended = attend(layer.project(rounded), config.num_attention_heads, batch, self._runtime, of_weights)
            if layer is self._layers[-1]:  # nothing reads its other positions
                attended, hidden = (one.index_select(0, batch.wanted_W) for one in (attended, hidden))
            hidden, rounded = self._joined(hidden, layer.mix(attended), of_states, layer.attention_norm)
            hidden, rounded = self._joined(hidden, layer.contract(layer.expand(rounded)), of_states, layer.output_norm)
        return hidden

    def _joined(self, hidden: Tensor, branch: Tensor, dropout: float, norm: nn.LayerNorm) -> tuple[Tensor, ...]:
        return self._add_norm(hidden, _dropped(branch, dropout), norm.weight, norm.bias, norm.eps)


def _add_norm(hidden: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    """In fp32, and rounded for the next product. Compiled, it is one kernel that moves half the bytes."""
    hidden = functional.layer_norm(hidden + branch, weight.shape, weight, bias, eps)
    return hidden, hidden.to(branch.dtype)


def _dropped(values: Tensor, share: float) -> Tensor:
    return functional.dropout(values, share) if share else values
