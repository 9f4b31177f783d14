"""Compute self-attention within each sequence of a packed batch, so that no work is spent on padding.

Shapes: T tokens of all sequences, B sequences, L tokens of one, H width, N heads, D = H / N.
"""

from itertools import groupby, repeat

import torch
from torch import Tensor
from torch.nn import functional

from recam.models.batch import Batch
from recam.models.runtime import Runtime


def attend(qkv_T3H: Tensor, heads: int, batch: Batch, runtime: Runtime, dropout: float = 0) -> Tensor:
    """Compute self-attention within each sequence with the runtime's fastest kernel, and return [T, H].

    `qkv_T3H` holds the queries, keys and values side by side.
    """
    query, key, value = qkv_T3H.unflatten(1, (3, heads, -1)).unbind(1)
    if runtime.triton and not (dropout or query.requires_grad):
        return runtime.kernels.attend_packed(query, key, value, batch.bounds, batch.longest).flatten(1)
    if runtime.has_flash_attention:
        return _flash(query, key, value, batch.bounds, batch.longest, dropout).flatten(1)
    if runtime.tuned_gpu:
        return _padded(query, key, value, batch, runtime, dropout).flatten(1)
    return _by_sequence(query, key, value, batch, runtime, dropout).flatten(1)


def attend_with_bias(qkv_T3H: Tensor, bias_NLL: Tensor, batch: Batch, runtime: Runtime) -> Tensor:
    """Compute self-attention within each sequence, with a bias that is added to every sequence's scores.

    The batch must have an exact shape, with no filler.
    """
    query, key, value = qkv_T3H.unflatten(1, (3, len(bias_NLL), -1)).unbind(1)
    if runtime.triton:
        return runtime.kernels.attend_packed(query, key, value, batch.bounds, batch.longest, bias_NLL).flatten(1)
    if runtime.tuned_gpu:
        return _padded(query, key, value, batch, runtime, 0, bias_NLL).flatten(1)
    return _by_sequence(query, key, value, batch, runtime, 0, bias_NLL).flatten(1)


def attend_equal_lengths(qkv_T3H: Tensor, heads: int, batch: Batch, runtime: Runtime, dropout: float = 0) -> Tensor:
    """Compute self-attention on a CPU, with one call for each run of neighbouring sequences of equal length.

    Passages that are cut to a token limit make long runs.
    """
    runs = [(len(list(sequences)), length) for length, sequences in groupby(batch.lengths)]
    attended = []
    for (count, length), run in zip(runs, qkv_T3H.split([count * length for count, length in runs]), strict=True):
        query, key, value = run.view(count, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        if runtime.fused_attention_pays:
            result_BNLD = functional.scaled_dot_product_attention(query, key, value, None, dropout)
        else:
            scores_BNLL = (query * query.shape[-1] ** -0.5) @ key.contiguous().mT
            result_BNLD = functional.dropout(scores_BNLL.softmax(-1), dropout) @ value
        attended.append(result_BNLD.transpose(1, 2).reshape(count * length, -1))
    return torch.cat(attended) if len(attended) > 1 else attended[0]


def _flash(
    query_TND: Tensor, key_TND: Tensor, value_TND: Tensor, bounds: Tensor, longest: int, dropout: float
) -> Tensor:
    """Compute attention within packed sequences with FlashAttention.

    It calls the kernel behind torch's `varlen_attn`, since that function does not pass dropout on.
    """
    return torch.ops.aten._flash_attention_forward(
        query_TND,
        key_TND,
        value_TND,
        bounds,
        bounds,
        longest,
        longest,
        dropout,
        is_causal=False,
        return_debug_mask=False,
    )[0]


def _padded(
    query_TND: Tensor,
    key_TND: Tensor,
    value_TND: Tensor,
    batch: Batch,
    runtime: Runtime,
    dropout: float,
    bias_NLL: Tensor | None = None,
) -> Tensor:
    """Pad the sequences to one length, compute their attention in one call, and pack the result again.

    This serves where FlashAttention cannot, as in fp32. A call for each sequence would leave a GPU idle.
    """
    sources_BL, real_BL, places_T = batch.padding
    query, key, value = (part[sources_BL].transpose(1, 2) for part in (query_TND, key_TND, value_TND))
    mask = real_BL[:, None, None]
    if bias_NLL is not None:
        mask = torch.where(mask, bias_NLL, -torch.inf)
    with runtime.attention_kernels():
        attended = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
    return attended.transpose(1, 2).flatten(0, 1).index_select(0, places_T)


def _by_sequence(
    query_TND: Tensor,
    key_TND: Tensor,
    value_TND: Tensor,
    batch: Batch,
    runtime: Runtime,
    dropout: float,
    bias_NLL: Tensor | None = None,
) -> Tensor:
    """Compute attention for one packed sequence at a time, in the way that is fastest on this CPU."""
    attend_sequence = _fused if runtime.fused_attention_pays else _plain
    parts = (part.transpose(0, 1).split(batch.lengths, 1) for part in (query_TND, key_TND, value_TND))
    attended = []
    for length, query, key, value in zip(batch.lengths, *parts, strict=True):
        bias = None if bias_NLL is None else bias_NLL[:, :length, :length]
        attended.append(attend_sequence(query, key, value, bias, dropout))
    return torch.cat(attended)


def _fused(query_NLD: Tensor, key_NLD: Tensor, value_NLD: Tensor, bias_NLL: Tensor | None, dropout: float) -> Tensor:
    """Compute one sequence's attention with torch's fused kernel, and return [L, N, D]."""
    mask = None if bias_NLL is None else bias_NLL[None]
    attended = functional.scaled_dot_product_attention(query_NLD[None], key_NLD[None], value_NLD[None], mask, dropout)
    return attended[0].transpose(0, 1)


def _plain(query_NLD: Tensor, key_NLD: Tensor, value_NLD: Tensor, bias_NLL: Tensor | None, dropout: float) -> Tensor:
    """Compute one sequence's attention with plain matrix products, and return [L, N, D]."""
    query_NLD = query_NLD.contiguous() * query_NLD.shape[-1] ** -0.5
    # Softmax ignores what all keys share. Without it the scores are smaller, and bf16 rounds them less.
    key_NLD = key_NLD.contiguous()
    key_NLD = key_NLD - key_NLD.mean(1, keepdim=True)
    at_once = 2 * torch.get_num_threads()  # so few heads that their scores stay in the cores' caches
    groups = [part.split(at_once) for part in (query_NLD, key_NLD, value_NLD.contiguous())]
    biases = repeat(None) if bias_NLL is None else bias_NLL.split(at_once)
    attended = []
    for query, key, value, bias in zip(*groups, biases, strict=False):
        scores = query @ key.mT if bias is None else torch.baddbmm(bias, query, key.mT)
        attended.append((functional.dropout(scores.softmax(-1), dropout) @ value).transpose(0, 1))
    return torch.cat(attended, 1)
