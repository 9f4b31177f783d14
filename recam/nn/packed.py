"""RoBERTa's layers over sequences laid end to end, so that no work is spent on padding.

Shapes: T tokens of all sequences, W wanted positions, L tokens of one sequence, H width, N heads, D = H / N.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import GELUActivation

from recam.nn.frozen import PrepackedLinear
from recam.nn.tokens import Input

MODEL_TYPES = ("roberta", "xlm-roberta")

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def packed_hidden_states(roberta: Any, batch: Sequence[Input], fused_attention: bool) -> Tensor:
    """The last layer's output at the wanted positions, [W, H]."""
    lengths = [len(sequence.ids) for sequence in batch]
    first_position = roberta.embeddings.padding_idx + 1
    ids = torch.tensor([[token for sequence in batch for token in sequence.ids]])
    positions = torch.cat([torch.arange(length) for length in lengths])[None] + first_position
    hidden_TH = roberta.embeddings(input_ids=ids, position_ids=positions, token_type_ids=torch.zeros_like(ids))[0]

    attend = _fused_attention if fused_attention else _plain_attention
    *lower, last = roberta.encoder.layer
    for layer in lower:
        hidden_TH = _layer(layer, attend, hidden_TH, lengths, hidden_TH, lengths)
    # Nothing reads the last layer's other positions, so they serve as keys and values only.
    starts = accumulate(lengths, initial=0)
    wanted = [start + position for start, sequence in zip(starts, batch, strict=False) for position in sequence.wanted]
    return _layer(last, attend, hidden_TH[wanted], [len(sequence.wanted) for sequence in batch], hidden_TH, lengths)


def _layer(
    layer: Any, attend: Attend, asking: Tensor, asking_lengths: list[int], hidden_TH: Tensor, lengths: list[int]
) -> Tensor:
    attention = layer.attention.self
    heads = attention.num_attention_heads
    dropout = attention.dropout.p if attention.training else 0.0

    def per_sequence(projected: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        return projected.unflatten(-1, (heads, -1)).transpose(0, 1).split(sizes, dim=1)

    attended = [
        attend(query, key, value, dropout).transpose(0, 1)
        for query, key, value in zip(
            per_sequence(attention.query(asking), asking_lengths),
            per_sequence(attention.key(hidden_TH), lengths),
            per_sequence(attention.value(hidden_TH), lengths),
            strict=True,
        )
    ]
    mixed = layer.attention.output(torch.cat(attended).flatten(1), asking)
    return layer.output(layer.intermediate(mixed), mixed)


def _fused_attention(query_NLD: Tensor, key_NLD: Tensor, value_NLD: Tensor, dropout: float) -> Tensor:
    return functional.scaled_dot_product_attention(query_NLD[None], key_NLD[None], value_NLD[None], None, dropout)[0]


def _plain_attention(query_NLD: Tensor, key_NLD: Tensor, value_NLD: Tensor, dropout: float) -> Tensor:
    query_NLD = query_NLD.contiguous() * query_NLD.shape[-1] ** -0.5
    # Softmax ignores what all keys share. Without it the scores are smaller, and bf16 rounds them less.
    key_NLD = key_NLD.contiguous()
    key_NLD = key_NLD - key_NLD.mean(1, keepdim=True)
    few = 2 * torch.get_num_threads()  # heads whose scores stay in the cores' caches
    groups = zip(query_NLD.split(few), key_NLD.split(few), value_NLD.contiguous().split(few), strict=True)
    return torch.cat(
        [functional.dropout((query @ key.mT).softmax(-1), dropout) @ value for query, key, value in groups]
    )


def fuse_activations(layers: nn.ModuleList) -> None:
    """Have oneDNN apply GELU while the feed-forward product is still in the cache."""
    for feed_forward in (layer.get_submodule("intermediate") for layer in layers):
        dense, activation = feed_forward.dense, feed_forward.intermediate_act_fn
        if isinstance(dense, PrepackedLinear) and isinstance(activation, GELUActivation):
            dense.fuse_gelu, feed_forward.intermediate_act_fn = True, nn.Identity()
