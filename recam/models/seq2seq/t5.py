"""Compute T5 and Flan-T5 for inference.

Shapes: B passages, K beams, T tokens of all passages, L tokens of the longest, H width, N heads, D = H / N.
The products run in the runtime's precision, and the sums between them in fp32.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recam.core import heartbeat
from recam.models import attention
from recam.models.batch import Batch
from recam.models.linear import FrozenLinear
from recam.models.runtime import Runtime
from recam.models.seq2seq.encoder_decoder import Attend, EncoderDecoder, as_linear

Layer = Callable[[Tensor], Tensor]


class T5(EncoderDecoder):
    """A `T5` computes the encoder and the decoder of a T5 or Flan-T5 model for the beam search."""

    takes_fixed_shapes = False  # FlashAttention, which reads those, takes no bias

    def __init__(self, model: Any, runtime: Runtime) -> None:
        config = model.config
        super().__init__(runtime, model.lm_head.weight, model.lm_head.weight.new_zeros(model.lm_head.out_features))
        self.layers, self.heads = config.num_decoder_layers, config.num_heads
        self.width = config.num_heads * config.d_kv
        self._output_scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
        self._encoder, self._decoder = _Stack(model.encoder, config, runtime), _Stack(model.decoder, config, runtime)
        cross_attentions = [block.layer[1].EncDecAttention for block in model.decoder.block]
        self._cross_attention_kv = [_linear(runtime, cross.k.weight, cross.v.weight) for cross in cross_attentions]

    @staticmethod
    def supports(config: Any) -> bool:
        return config.model_type == "t5" and config.feed_forward_proj in ("relu", "gated-gelu")

    def encode(self, batch: Batch) -> Iterator[Tensor]:
        places_L = torch.arange(batch.longest, device=self.runtime.device)
        bias_NLL = self._encoder.position_bias(places_L - places_L[:, None])

        def attend(_: int, qkv: Tensor) -> Tensor:
            return attention.attend_with_bias(qkv, bias_NLL, batch, self.runtime)

        hidden_TH = self._encoder.run(batch.ids_T, attend).to(self.runtime.dtype)
        return (kv(hidden_TH) for kv in self._cross_attention_kv)

    def decoder_bias(self, position: Tensor, steps: int) -> Tensor:
        return self._decoder.position_bias(torch.arange(steps, device=position.device) - position)

    def _decoder_states(
        self, tokens_BK: Tensor, position: Tensor, attend_self: Attend, attend_source: Attend
    ) -> Tensor:
        return self._decoder.run(tokens_BK, attend_self, attend_source) * self._output_scale


class _Stack:
    """A `_Stack` is T5's encoder or decoder. It normalizes before each branch, and after the last."""

    def __init__(self, stack: Any, config: Any, runtime: Runtime) -> None:
        self._runtime, self._config = runtime, config
        self._linear = partial(_linear, runtime, few_rows=stack.is_decoder)
        self._words = stack.embed_tokens.weight.detach().to(runtime.device)
        self._final_norm = self._norm(stack.final_layer_norm)
        self._attentions = [[self._attention(layer) for layer in block.layer[:-1]] for block in stack.block]
        self._mlps = [self._mlp(block.layer[-1]) for block in stack.block]
        # All distances from this one on share a bias, so that the table covers any length.
        self._farthest = config.relative_attention_max_distance
        first_attention = stack.block[0].layer[0].SelfAttention
        bias_1N1M = first_attention.compute_bias(1, 2 * self._farthest + 1, past_seen_tokens=self._farthest)
        self._bias_by_distance = bias_1N1M.detach()[0, :, 0].to(runtime.device, runtime.dtype).contiguous()

    def position_bias(self, distances: Tensor) -> Tensor:
        """Return T5's relative position bias for each head, for keys that stand `distances` after their queries.

        The shape is [N, *distances.shape].
        """
        return self._bias_by_distance[:, distances.clamp(-self._farthest, self._farthest) + self._farthest]

    def run(self, ids: Tensor, *attends: Attend) -> Tensor:
        """Run T5's encoder or decoder on token ids, and return its normalized final hidden states.

        `attends` has a function for each attention in a layer.
        """
        hidden = self._words[ids].float()
        for number, (attentions, mlp) in enumerate(zip(self._attentions, self._mlps, strict=True)):
            heartbeat.tick()
            for (norm, attention_in, attention_out), attend in zip(attentions, attends, strict=True):
                hidden += attention_out(attend(number, attention_in(norm(hidden))))
            hidden += mlp(hidden)
        return self._final_norm(hidden)

    def _attention(self, layer: Any) -> tuple[Layer, Layer, Layer]:
        """Return an attention layer's norm, and its linear layers before and after the attention."""
        is_cross = hasattr(layer, "EncDecAttention")
        weights = layer.EncDecAttention if is_cross else layer.SelfAttention
        # T5 does not scale its scores, and our attention does.
        query = weights.q.weight.float() * self._config.d_kv**0.5
        projections = [query] if is_cross else [query, weights.k.weight, weights.v.weight]
        return self._norm(layer.layer_norm), self._linear(*projections), self._linear(weights.o.weight)

    def _mlp(self, layer: Any) -> Layer:
        weights, norm = layer.DenseReluDense, self._norm(layer.layer_norm)
        mlp_out = self._linear(weights.wo.weight)
        if not self._config.is_gated_act:
            mlp_in = self._linear(weights.wi.weight, activation="relu")
            return lambda hidden: mlp_out(mlp_in(norm(hidden)))
        gate_and_value = self._linear(weights.wi_0.weight, weights.wi_1.weight)

        def gated(hidden: Tensor) -> Tensor:
            gate, value = gate_and_value(norm(hidden)).chunk(2, -1)
            return mlp_out(functional.gelu(gate, approximate="tanh").mul_(value))

        return gated

    def _norm(self, norm: Any) -> Layer:
        weight = norm.weight.detach().to(self._runtime.device, torch.float32)
        return partial(
            functional.rms_norm, normalized_shape=list(weight.shape), weight=weight, eps=norm.variance_epsilon
        )


def _linear(runtime: Runtime, *weights: Tensor, activation: str | None = None, few_rows: bool = False) -> FrozenLinear:
    return FrozenLinear(runtime, *map(as_linear, weights), activation=activation, few_rows=few_rows)
