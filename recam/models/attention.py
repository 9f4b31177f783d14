"""Attention within each of a batch's sequences, so that no work is spent on padding.

Shapes: T tokens of all sequences, B sequences, L tokens of one, H width, N heads, D = H / N.
"""

from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from recam.models.batch import Batch
from recam.models.runtime import Runtime


def attend(projected_T3H: Tensor, heads: int, batch: Batch, runtime: Runtime, dropout: float = 0) -> Tensor:
    """From the queries, keys and values side by side, to [T, H]."""
    query, key, value = projected_T3H.unflatten(1, (3, heads, -1)).unbind(1)
    if runtime.triton and not (dropout or query.requires_grad):
        return runtime.kernels.attend_packed(query, key, value, batch.bounds, batch.longest).flatten(1)
    if runtime.has_flash_attention:
        return _flash(query, key, value, batch.bounds, batch.longest, dropout).flatten(1)
    if runtime.tuned_gpu:
        return _padded(query, key, value, batch, runtime, dropout).flatten(1)
    of_one = _fused if runtime.fused_attention_pays else _plain
    sequences = zip(*(one.transpose(0, 1).split(batch.lengths, 1) for one in (query, key, value)), strict=True)
    return torch.cat([of_one(query, key, value, dropout) for query, key, value in sequences]).flatten(1)


def attend_with_bias(projected_T3H: Tensor, bias_NLL: Tensor, batch: Batch, runtime: Runtime) -> Tensor:
    """Attend within the sequences of a batch of an exact shape, with a bias on the scores that they all share."""
    projected_T3ND = projected_T3H.unflatten(1, (3, len(bias_NLL), -1))
    query, key, value = projected_T3ND.unbind(1)
    if runtime.triton:
        return runtime.kernels.attend_packed(query, key, value, batch.bounds, batch.longest, bias_NLL).flatten(1)
    if runtime.tuned_gpu:
        return _padded(query, key, value, batch, runtime, 0, bias_NLL).flatten(1)
    attended = []
    for length, sequence_L3ND in zip(batch.lengths, projected_T3ND.split(batch.lengths), strict=True):
        query, key, value = sequence_L3ND.permute(1, 2, 0, 3)[:, None]
        result_1NLD = functional.scaled_dot_product_attention(query, key, value, bias_NLL[None, :, :length, :length])
        attended.append(result_1NLD[0].transpose(0, 1))
    return torch.cat(attended).flatten(1)


def attend_equal_lengths(
    projected_T3H: Tensor, heads: int, batch: Batch, runtime: Runtime, dropout: float = 0
) -> Tensor:
    """Like `attend` on a CPU, but with one call for neighbouring sequences of one length, as cut passages have."""
    runs = [(len(list(sequences)), length) for length, sequences in groupby(batch.lengths)]
    attended = []
    for (count, length), run in zip(runs, projected_T3H.split([count * length for count, length in runs]), strict=True):
        query, key, value = run.view(count, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        if runtime.fused_attention_pays:
            result_BNLD = functional.scaled_dot_product_attention(query, key, value, None, dropout)
        else:
            scores_BNLL = (query * query.shape[-1] ** -0.5) @ key.contiguous().mT
            result_BNLD = functional.dropout(scores_BNLL.softmax(-1), dropout) @ value
        attended.append(result_BNLD.transpose(1, 2).reshape(count * length, -1))
    return torch.cat(attended) if len(attended) > 1 else attended[0]


def _flash(query_TND: Tensor, key_TND: Tensor, value_TND: Tensor, bounds: Tensor, longest: int, p: float) -> Tensor:
    """The kernel behind torch's `varlen_attn`, which does not pass dropout on to it."""
    return torch.ops.aten._flash_attention_forward(
        query_TND, key_TND, value_TND, bounds, bounds, longest, longest, p, is_causal=False, return_debug_mask=False
    )[0]


def _padded(
    query_TND: Tensor,
    key_TND: Tensor,
    value_TND: Tensor,
    batch: Batch,
    runtime: Runtime,
    p: float,
    bias_NLL: Tensor | None = None,
) -> Tensor:
    """FlashAttention has no fp32, and a call for each sequence would leave a GPU idle."""
    sources_BL, real_BL, places_T = batch.padding
    query, key, value = (one[sources_BL].transpose(1, 2) for one in (query_TND, key_TND, value_TND))
    mask = real_BL[:, None, None]
    if bias_NLL is not None:
        mask = torch.where(mask, bias_NLL, -torch.inf)
    with runtime.attention_kernels():
        attended = functional.scaled_dot_product_attention(query, key, value, mask, p)
    return attended.transpose(1, 2).flatten(0, 1).index_select(0, places_T)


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
