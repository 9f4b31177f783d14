"""RoBERTa's layers over sequences laid end to end.

Transformers' attention interface could take packed rows too, but not join projections or cut the last layer short.
Shapes: T tokens of all sequences, W wanted positions, H width.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from recam.nn.attention import Packing, pack
from recam.nn.compiled import CompiledWhenRepaid
from recam.nn.frozen import ACTIVATIONS, FrozenLinear, freeze_linears
from recam.nn.runtime import Runtime
from recam.nn.tokens import Input

MODEL_TYPES = ("roberta", "xlm-roberta")


class PackedRoberta:
    def __init__(self, roberta: Any, frozen_layers: int, runtime: Runtime) -> None:
        """The lowest `frozen_layers` are changed in place, and no longer serve the model's own forward pass."""
        self._embeddings, self._layers, self._runtime = roberta.embeddings, roberta.encoder.layer, runtime
        self._after_attention = CompiledWhenRepaid(_after_attention, runtime)
        activation = roberta.config.hidden_act
        for layer in self._layers[:frozen_layers]:
            attention, feed_forward = layer.attention.self, layer.intermediate
            if layer is not self._layers[-1]:
                attention.joined = FrozenLinear(runtime, attention.query, attention.key, attention.value)
                del attention.query, attention.key, attention.value
            if activation in ACTIVATIONS:
                feed_forward.dense = FrozenLinear(runtime, feed_forward.dense, activation=activation)
                feed_forward.intermediate_act_fn = nn.Identity()
            freeze_linears(layer, runtime)

    def hidden_states(self, batch: Sequence[Input]) -> Tensor:
        """The last layer's output at the wanted positions, [W, H]."""
        lengths = [len(sequence.ids) for sequence in batch]
        starts = accumulate(lengths, initial=0)
        places = [start + place for start, sequence in zip(starts, batch, strict=False) for place in sequence.wanted]
        # Sent to the device before the layers start, since a later copy would wait for them.
        wanted = torch.tensor(places, device=self._runtime.device)
        ids, positions = pack([sequence.ids for sequence in batch], self._runtime.device)
        hidden_TH = self._embeddings(
            input_ids=ids[None],
            position_ids=positions[None] + self._embeddings.padding_idx + 1,
            token_type_ids=torch.zeros_like(ids[None]),
        )[0]

        *lower, last = self._layers
        packing = Packing(lengths, lengths, self._runtime)
        for layer in lower:
            hidden_TH = self._after_attention(layer, _attention(layer, packing, hidden_TH, hidden_TH), hidden_TH)
        # Nothing reads the last layer's other positions, so they serve as keys and values only.
        packing = Packing([len(sequence.wanted) for sequence in batch], lengths, self._runtime)
        return _after_attention(last, _attention(last, packing, hidden_TH[wanted], hidden_TH), hidden_TH[wanted])


def _attention(layer: Any, packing: Packing, asking: Tensor, hidden_TH: Tensor) -> Tensor:
    attention = layer.attention.self
    if hasattr(attention, "joined"):
        query, key, value = attention.joined(hidden_TH).chunk(3, -1)
    else:
        query, key, value = attention.query(asking), attention.key(hidden_TH), attention.value(hidden_TH)
    dropout = attention.dropout.p if attention.training else 0
    return packing.attend(query, key, value, attention.num_attention_heads, dropout)


def _after_attention(layer: Any, attended: Tensor, asking: Tensor) -> Tensor:
    mixed = layer.attention.output(attended, asking)
    return layer.output(layer.intermediate(mixed), mixed)
