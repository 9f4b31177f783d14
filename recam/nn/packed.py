"""RoBERTa's layers over sequences laid end to end, so that no work is spent on padding.

Shapes: T tokens of all sequences, W wanted positions, L tokens of one sequence, H width, N heads, D = H / N.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recam.nn.tokens import Input

MODEL_TYPES = ("roberta", "xlm-roberta")


def packed_hidden_states(roberta: Any, batch: Sequence[Input]) -> Tensor:
    """The last layer's output at the wanted positions, [W, H]."""
    lengths = [len(sequence.ids) for sequence in batch]
    first_position = roberta.embeddings.padding_idx + 1
    ids = torch.tensor([[token for sequence in batch for token in sequence.ids]])
    positions = torch.cat([torch.arange(length) for length in lengths])[None] + first_position
    hidden_TH = roberta.embeddings(input_ids=ids, position_ids=positions, token_type_ids=torch.zeros_like(ids))[0]

    *lower, last = roberta.encoder.layer
    for layer in lower:
        hidden_TH = _layer(layer, hidden_TH, lengths, hidden_TH, lengths)
    # Nothing reads the last layer's other positions, so they serve as keys and values only.
    starts = accumulate(lengths, initial=0)
    wanted = [start + position for start, sequence in zip(starts, batch, strict=False) for position in sequence.wanted]
    return _layer(last, hidden_TH[wanted], [len(sequence.wanted) for sequence in batch], hidden_TH, lengths)


def _layer(layer: Any, asking: Tensor, asking_lengths: list[int], hidden_TH: Tensor, lengths: list[int]) -> Tensor:
    attention = layer.attention.self
    heads = attention.num_attention_heads
    dropout = attention.dropout.p if attention.training else 0.0

    def per_sequence(projected: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        return projected.unflatten(-1, (heads, -1)).transpose(0, 1)[None].split(sizes, dim=2)

    attended = [
        functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout)[0].transpose(0, 1)
        for query, key, value in zip(
            per_sequence(attention.query(asking), asking_lengths),
            per_sequence(attention.key(hidden_TH), lengths),
            per_sequence(attention.value(hidden_TH), lengths),
            strict=True,
        )
    ]
    mixed = layer.attention.output(torch.cat(attended).flatten(1), asking)
    return layer.output(layer.intermediate(mixed), mixed)
