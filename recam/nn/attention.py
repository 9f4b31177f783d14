"""Attention among sequences that are laid end to end, so that no work is spent on padding.

Shapes: T tokens of all sequences, L tokens of one, H width, N heads, D = H / N.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from recam.nn.runtime import Runtime


class Packing:
    """How many of the queries, and of the keys, belong to each sequence."""

    def __init__(self, query_lengths: Sequence[int], key_lengths: Sequence[int], runtime: Runtime) -> None:
        self._query_lengths, self._key_lengths, self._runtime = query_lengths, key_lengths, runtime

    def attend(self, query_TH: Tensor, key_TH: Tensor, value_TH: Tensor, heads: int, dropout: float = 0) -> Tensor:
        query, key, value = (projected.unflatten(-1, (heads, -1)) for projected in (query_TH, key_TH, value_TH))
        if self._runtime.has_varlen and not dropout:
            longest = max(self._query_lengths), max(self._key_lengths)
            attended = varlen_attn(query, key, value, *self._bounds, *longest)
            assert isinstance(attended, Tensor)
            return attended.flatten(1)
        if self._runtime.tuned_gpu:
            return self._attend_padded(query, key, value, dropout)
        attend = _fused if self._runtime.fused_attention_pays else _plain
        sequences = zip(
            query.transpose(0, 1).split(self._query_lengths, 1),
            key.transpose(0, 1).split(self._key_lengths, 1),
            value.transpose(0, 1).split(self._key_lengths, 1),
            strict=True,
        )
        return torch.cat([attend(*sequence, dropout) for sequence in sequences]).flatten(1)

    def _attend_padded(self, query_TND: Tensor, key_TND: Tensor, value_TND: Tensor, dropout: float) -> Tensor:
        """The varlen kernel has no dropout and no fp32, and a call for each sequence would leave a GPU idle."""
        queries_BL, keys_BL, visible_BL, real_T = self._padding
        query, key, value = (
            one.transpose(1, 2) for one in (query_TND[queries_BL], key_TND[keys_BL], value_TND[keys_BL])
        )
        attended = functional.scaled_dot_product_attention(query, key, value, visible_BL[:, None, None], dropout)
        return attended.transpose(1, 2).flatten(0, 1)[real_T].flatten(1)

    @cached_property
    def _padding(self) -> list[Tensor]:
        """Where each padded query and key comes from, which keys are real, and where the real queries went."""
        (queries, asking), (keys, visible) = _padded_places(self._query_lengths), _padded_places(self._key_lengths)
        return [one.to(self._runtime.device) for one in (queries, keys, visible, asking.flatten().nonzero()[:, 0])]

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        queries, keys = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self._runtime.device)
            for lengths in (self._query_lengths, self._key_lengths)
        )
        return queries, keys


def _padded_places(lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    sizes, positions = torch.tensor(lengths)[:, None], torch.arange(max(lengths))
    return sizes.cumsum(0) - sizes + positions % sizes, positions < sizes


def _fused(query_NLD: Tensor, key_NLD: Tensor, value_NLD: Tensor, dropout: float) -> Tensor:
    attended = functional.scaled_dot_product_attention(query_NLD[None], key_NLD[None], value_NLD[None], None, dropout)
    return attended[0].transpose(0, 1)


def _plain(query_NLD: Tensor, key_NLD: Tensor, value_NLD: Tensor, dropout: float) -> Tensor:
    query_NLD = query_NLD.contiguous() * query_NLD.shape[-1] ** -0.5
    # Softmax ignores what all keys share. Without it the scores are smaller, and bf16 rounds them less.
    key_NLD = key_NLD.contiguous()
    key_NLD = key_NLD - key_NLD.mean(1, keepdim=True)
    few = 2 * torch.get_num_threads()  # heads whose scores stay in the cores' caches
    groups = zip(query_NLD.split(few), key_NLD.split(few), value_NLD.contiguous().split(few), strict=True)
    attended = [functional.dropout((query @ key.mT).softmax(-1), dropout) @ value for query, key, value in groups]
    return torch.cat([heads.transpose(0, 1) for heads in attended], 1)


def pack(batch: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens of all sequences, and each one's position in its own."""
    ids = torch.from_numpy(np.concatenate(batch, dtype=np.int64))
    positions = torch.from_numpy(np.concatenate([np.arange(len(sequence)) for sequence in batch]))
    return ids.to(device), positions.to(device)
