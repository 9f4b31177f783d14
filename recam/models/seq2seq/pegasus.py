"""Pegasus and BART for inference.

Shapes: B passages, K beams, S tokens of a passage, T tokens of all passages, H width, N heads, D = H / N, V words.
The products run in the runtime's precision, and the sums between them in fp32.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from recam.core import heartbeat
from recam.models import attention
from recam.models.batch import Batch
from recam.models.linear import ACTIVATIONS, FrozenLinear
from recam.models.runtime import Runtime
from recam.models.seq2seq.encoder_decoder import Attend, EncoderDecoder


class Pegasus(EncoderDecoder):
    def __init__(self, model: Any, runtime: Runtime) -> None:
        super().__init__(runtime, model.lm_head.weight, model.final_logits_bias[0])
        self._config = model.config
        self._encoder = _Stack(model.model.encoder, model.config, runtime)
        self._decoder = _Stack(model.model.decoder, model.config, runtime)
        self._source_projections = [
            FrozenLinear(runtime, layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
            for layer in model.model.decoder.layers
        ]
        self.layers, self.heads = model.config.decoder_layers, model.config.decoder_attention_heads
        self.width = model.config.d_model

    @staticmethod
    def supports(config: Any) -> bool:
        return config.model_type in ("pegasus", "bart") and config.activation_function in ACTIVATIONS

    def encode(self, batch: Batch) -> Iterator[Tensor]:
        def attend(_: int, projected: Tensor) -> Tensor:
            return attention.attend(projected, self._config.encoder_attention_heads, batch, self.runtime)

        hidden_TH = self._encoder.run(batch.ids_T, batch.positions_T, attend).to(self.runtime.dtype)
        return (project(hidden_TH) for project in self._source_projections)

    def _decoder_states(self, tokens_BK: Tensor, position: Tensor, attend_own: Attend, attend_source: Attend) -> Tensor:
        return self._decoder.run(tokens_BK, position, attend_own, attend_source)


class _Stack:
    """Pegasus normalizes before each branch and after the stack; BART before the stack and after each branch."""

    def __init__(self, stack: Any, config: Any, runtime: Runtime) -> None:
        self._norm_first = config.model_type == "pegasus"
        self._scale = config.d_model**0.5 if config.scale_embedding else 1.0
        self._words = stack.embed_tokens.weight.detach().to(runtime.device)
        positions = stack.embed_positions
        self._positions = positions.weight.detach()[getattr(positions, "offset", 0) :].to(runtime.device)
        self._norm = _norm(stack.layer_norm if self._norm_first else stack.layernorm_embedding, runtime)
        self._layers = [self._branches(layer, config.activation_function, runtime) for layer in stack.layers]

    def run(self, ids: Tensor, positions: Tensor, *attends: Attend) -> Tensor:
        hidden = self._words[ids].float() * self._scale + self._positions[positions]
        hidden = hidden if self._norm_first else self._norm(hidden)
        for number, branches in enumerate(self._layers):
            heartbeat.tick()
            for (norm, first, second), attend in zip(branches, (*attends, None), strict=True):
                inner = first(norm(hidden) if self._norm_first else hidden)
                hidden += second(attend(number, inner) if attend else inner)
                hidden = hidden if self._norm_first else norm(hidden)
        return self._norm(hidden) if self._norm_first else hidden

    @staticmethod
    def _branches(layer: Any, activation: str, runtime: Runtime) -> list[tuple[nn.Module, FrozenLinear, FrozenLinear]]:
        own = layer.self_attn
        branches = [(layer.self_attn_layer_norm, [own.q_proj, own.k_proj, own.v_proj], None, own.out_proj)]
        if source := getattr(layer, "encoder_attn", None):
            branches.append((layer.encoder_attn_layer_norm, [source.q_proj], None, source.out_proj))
        return [
            (_norm(norm, runtime), FrozenLinear(runtime, *first, activation=between), FrozenLinear(runtime, second))
            for norm, first, between, second in (
                *branches,
                (layer.final_layer_norm, [layer.fc1], activation, layer.fc2),
            )
        ]


def _norm(norm: nn.Module, runtime: Runtime) -> nn.Module:
    return deepcopy(norm).to(runtime.device, torch.float32).requires_grad_(False)
