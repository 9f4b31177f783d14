"""Compute Pegasus and BART for inference.

Shapes: B passages, K beams, S tokens of a passage, T tokens of all passages, H width, N heads, D = H / N, V words.
The products run in the runtime's precision, and the sums between them in fp32.
"""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recam.core import heartbeat
from recam.models import attention
from recam.models.batch import Batch
from recam.models.linear import ACTIVATIONS, FrozenLinear
from recam.models.norm import add_norm
from recam.models.runtime import Runtime
from recam.models.seq2seq.encoder_decoder import Attend, EncoderDecoder


class Pegasus(EncoderDecoder):
    """A `Pegasus` computes the encoder and the decoder of a Pegasus or BART model for the beam search."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        super().__init__(runtime, model.lm_head.weight, model.final_logits_bias[0])
        self._config = model.config
        self._encoder = _Stack(model.model.encoder, model.config, runtime)
        self._decoder = _Stack(model.model.decoder, model.config, runtime)
        self._cross_attention_kv = [
            FrozenLinear(runtime, layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
            for layer in model.model.decoder.layers
        ]
        self.layers, self.heads = model.config.decoder_layers, model.config.decoder_attention_heads
        self.width = model.config.d_model

    @staticmethod
    def supports(config: Any) -> bool:
        return config.model_type in ("pegasus", "bart") and config.activation_function in ACTIVATIONS

    def encode(self, batch: Batch) -> Iterator[Tensor]:
        def attend(_: int, qkv: Tensor) -> Tensor:
            return attention.attend(qkv, self._config.encoder_attention_heads, batch, self.runtime)

        hidden_TH = self._encoder.run(batch.ids_T, batch.positions_T, attend)
        return (kv(hidden_TH) for kv in self._cross_attention_kv)

    def _decoder_states(
        self, tokens_BK: Tensor, position: Tensor, attend_self: Attend, attend_source: Attend
    ) -> Tensor:
        return self._decoder.run(tokens_BK, position, attend_self, attend_source)


class _Stack:
    """A `_Stack` is the encoder or the decoder of Pegasus or BART.

    Pegasus normalizes before each branch and after the stack. BART does so before the stack and after each branch.
    """

    def __init__(self, stack: Any, config: Any, runtime: Runtime) -> None:
        self._runtime, self._norm_first = runtime, config.model_type == "pegasus"
        self._scale = config.d_model**0.5 if config.scale_embedding else 1.0
        self._words = stack.embed_tokens.weight.detach().to(runtime.device)
        positions = stack.embed_positions
        self._positions = positions.weight.detach()[getattr(positions, "offset", 0) :].to(runtime.device)
        self._layers = [self._branches(layer, config.activation_function, runtime) for layer in stack.layers]
        # Either way, one norm follows the embeddings and one follows each branch.
        names = ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm")
        norms = [getattr(layer, name) for layer in stack.layers for name in names if hasattr(layer, name)]
        norms = [*norms, stack.layer_norm] if self._norm_first else [stack.layernorm_embedding, *norms]
        self._norms = [deepcopy(norm).to(runtime.device, torch.float32).requires_grad_(False) for norm in norms]

    def run(self, ids: Tensor, positions: Tensor, *attends: Attend) -> Tensor:
        """Run the encoder or decoder of Pegasus or BART on token ids, and return its normalized final hidden states.

        `attends` has a function for each attention in a layer.
        """
        hidden = self._words[ids].float() * self._scale + self._positions[positions]
        norms = iter(self._norms)
        normed = next(norms)(hidden)
        if not self._norm_first:
            hidden = normed
        for number, branches in enumerate(self._layers):
            heartbeat.tick()
            for (linear_in, linear_out), attend in zip(branches, (*attends, None), strict=True):
                branch = linear_out(attend(number, linear_in(normed)) if attend else linear_in(normed))
                hidden, normed = add_norm(hidden, branch, next(norms), self._runtime, keeps_sum=self._norm_first)
        return normed

    @staticmethod
    def _branches(layer: Any, activation: str, runtime: Runtime) -> list[tuple[FrozenLinear, FrozenLinear]]:
        """Return the input and output linear layers of each of a layer's attentions, and then those of its MLP."""
        self_attention, cross_attention = layer.self_attn, getattr(layer, "encoder_attn", None)
        is_decoder = cross_attention is not None
        linear = partial(FrozenLinear, runtime, few_rows=is_decoder)
        qkv = linear(self_attention.q_proj, self_attention.k_proj, self_attention.v_proj)
        attention_out = linear(self_attention.out_proj)
        branches = [(qkv, attention_out)]
        if cross_attention:
            branches.append((linear(cross_attention.q_proj), linear(cross_attention.out_proj)))
        mlp_in, mlp_out = linear(layer.fc1, activation=activation), linear(layer.fc2)
        return [*branches, (mlp_in, mlp_out)]
