"""Compute RoBERTa over sequences laid end to end, for scoring and for training.

It computes with the parameters of a Transformers model, which keep their names, and runs none of its code.
Products are in the runtime's precision. Embeddings, the sums between layers and the head are computed in fp32: in bf16,
logits near 30 are 0.125 apart, and options would tie.
Shapes: T tokens of all sequences, W wanted positions, H width.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recam.core import heartbeat
from recam.models.attention import attend, attend_equal_lengths
from recam.models.batch import Batch
from recam.models.int8 import Int8Linear
from recam.models.linear import ACTIVATIONS, TrainedLinear, linear
from recam.models.norm import add_norm
from recam.models.runtime import Runtime

Function = Callable[[Tensor], Tensor]


def is_supported(config: Any) -> bool:
    """True if our RoBERTa layers can compute the model that a Transformers config describes."""
    return (
        config.model_type in ("roberta", "xlm-roberta") and config.hidden_act in ACTIVATIONS and not config.is_decoder
    )


@dataclass(frozen=True)
class _Layer:
    """A `_Layer` holds the linear layers and norms of one encoder layer."""

    qkv: Function
    attention_out: Function
    mlp_in: Function
    mlp_out: Function
    attention_norm: nn.LayerNorm
    output_norm: nn.LayerNorm
    is_trained: bool

    @classmethod
    def of(cls, layer: Any, activation: str, make_linear: Callable[..., Function]) -> "_Layer":
        """Build one of recam's RoBERTa encoder layers from the matching Transformers layer.

        `make_linear` gets a field's name and the linear layers to fuse.
        """
        attention, output = layer.attention, layer.output
        return cls(
            make_linear("qkv", attention.self.query, attention.self.key, attention.self.value),
            make_linear("attention_out", attention.output.dense),
            make_linear("mlp_in", layer.intermediate.dense, activation=activation),
            make_linear("mlp_out", output.dense),
            attention.output.LayerNorm,
            output.LayerNorm,
            output.dense.weight.requires_grad,
        )


class Roberta:
    """A `Roberta` computes a RoBERTa or XLM-RoBERTa encoder and its head on packed batches."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        """Build recam's own RoBERTa encoder and head from the weights of a Transformers model that is on the device.

        The Transformers model can be dropped afterwards.
        """
        self.runtime, self._config, self._dropout = runtime, model.config, False
        self._embeddings = model.base_model.embeddings
        self._attend = attend

        def make_linear(_name: str, *linears: nn.Linear, activation: str | None = None) -> Function:
            return linear(runtime, *linears, activation=activation)

        layers = model.base_model.encoder.layer
        self._layers = [_Layer.of(layer, model.config.hidden_act, make_linear) for layer in layers]
        is_trained = self._layers[-1].is_trained
        fp32 = replace(runtime, dtype=torch.float32)
        head_linear = TrainedLinear if is_trained else linear
        if head := getattr(model, "lm_head", None):
            dense = head_linear(fp32, head.dense, activation="gelu")
            self._head = [dense, head.layer_norm, head_linear(fp32, head.decoder)]
            self._head_dropout = 0.0
        else:
            head = model.classifier
            self._head = [head_linear(fp32, head.dense, activation="tanh"), head_linear(fp32, head.out_proj)]
            self._head_dropout = head.dropout.p

    def in_int8(self, model: Any, sample: Batch) -> "Roberta":
        """Return a copy of the model with int8 products, scaled for inputs like `sample`.

        The copy shares the embeddings and the head.
        """

        def make_linear(name: str, *linears: nn.Linear, activation: str | None = None) -> Function:
            return Int8Linear(self.runtime.dtype, *linears, activation=activation, sparse_inputs=name == "mlp_out")

        quantized, layers = copy(self), model.base_model.encoder.layer
        quantized._layers = [_Layer.of(layer, self._config.hidden_act, make_linear) for layer in layers]
        quantized._attend = attend_equal_lengths
        quantized.hidden_states(sample)  # each product takes its scales from its first input
        return quantized

    def set_dropout(self, on: bool) -> None:
        self._dropout = on

    def logits(self, batch: Batch) -> Tensor:
        """Run the encoder and the head, and return the logits at the wanted positions, [W, classes]."""
        hidden = self.hidden_states(batch)
        for part in self._head:
            hidden = part(_dropped(hidden, self._head_dropout if self._dropout else 0.0))
        return hidden

    def hidden_states(self, batch: Batch) -> Tensor:
        """Run the encoder, and return the last layer's output at the wanted positions, [W, H]."""
        config, tables, heads = self._config, self._embeddings, self._config.num_attention_heads
        hidden = tables.word_embeddings(batch.ids_T) + tables.token_type_embeddings.weight[0]
        hidden = tables.LayerNorm(hidden + tables.position_embeddings(batch.positions_T + tables.padding_idx + 1))
        hidden = rounded = _dropped(hidden, config.hidden_dropout_prob if self._dropout else 0.0)
        if self.runtime.triton and not self._layers[-1].is_trained:
            # Moving the stream is all that its kernel costs. fp16 holds a norm's output eight times as finely as bf16.
            hidden = hidden.half()
        for layer in self._layers:
            heartbeat.tick()
            # Frozen layers never drop out: they cannot adapt to it, and it is slow on a CPU.
            if self._dropout and layer.is_trained:
                attention_dropout, dropout = config.attention_probs_dropout_prob, config.hidden_dropout_prob
            else:
                attention_dropout, dropout = 0.0, 0.0
            attended = self._attend(layer.qkv(rounded), heads, batch, self.runtime, attention_dropout)
            if layer is self._layers[-1]:  # nothing reads the last layer's other positions
                attended, hidden = attended.index_select(0, batch.wanted_W), hidden.index_select(0, batch.wanted_W)
            hidden, rounded = self._add_norm(hidden, layer.attention_out(attended), dropout, layer.attention_norm)
            hidden, rounded = self._add_norm(hidden, layer.mlp_out(layer.mlp_in(rounded)), dropout, layer.output_norm)
        return hidden.float()

    def _add_norm(self, hidden: Tensor, branch: Tensor, dropout: float, norm: nn.LayerNorm) -> tuple[Tensor, ...]:
        return add_norm(hidden, _dropped(branch, dropout), norm, self.runtime)


def _dropped(values: Tensor, probability: float) -> Tensor:
    return functional.dropout(values, probability) if probability else values
