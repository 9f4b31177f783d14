"""Compute attention for inference with one Triton kernel. It has no dropout and no gradient.

Shapes: T tokens of all sequences, B sequences, Q queries and S keys of one, N heads, D a head's width.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(math.log2(math.e))
_FEWEST_ROWS = 16  # and columns, that Triton's products take
_QUERY_BLOCK, _KEY_BLOCK, _WARPS, _STAGES = 64, 64, 4, 3  # the fastest on an H100


def attend_packed(
    query_TND: Tensor, key_TND: Tensor, value_TND: Tensor, bounds: Tensor, longest: int, bias_NQS: Tensor | None = None
) -> Tensor:
    """Compute self-attention by a Triton kernel within each sequence of a packed batch, and return [T, N, D].

    `bounds` divides the tokens into the sequences.
    """
    sequences, result_TND = len(bounds) - 1, query_TND.new_empty(query_TND.shape)
    views = [
        tensor.transpose(0, 1).expand(sequences, -1, -1, -1) for tensor in (query_TND, key_TND, value_TND, result_TND)
    ]
    bias_BNQS = None if bias_NQS is None else bias_NQS.expand(sequences, -1, -1, -1)
    _launch_attention(views, bias_BNQS, bounds, None, longest)
    return result_TND


def attend_cached(query_BNQD: Tensor, key_BNSD: Tensor, value_BNSD: Tensor, bias: Tensor, used_B: Tensor) -> Tensor:
    """Compute attention by a Triton kernel over the first `used_B` keys of each sequence in a key-value cache.

    The result is [B, N, Q, D]. The rest of the cache is not read.
    """
    sequences, heads, queries, head_width = query_BNQD.shape
    result_BNQD = query_BNQD.new_empty(sequences, queries, heads, head_width).transpose(1, 2)
    bias_BNQS = bias.expand(sequences, heads, queries, -1)
    _launch_attention([query_BNQD, key_BNSD, value_BNSD, result_BNQD], bias_BNQS, None, used_B, queries)
    return result_BNQD


def _launch_attention(
    tensors: list[Tensor], bias: Tensor | None, bounds: Tensor | None, used: Tensor | None, queries: int
) -> None:
    """Launch the attention kernel on `tensors`: the queries, keys, values and the result to write.

    The last axis of each, and of `bias`, must be contiguous.
    """
    sequences, heads, _, head_width = tensors[0].shape
    query_block = min(_QUERY_BLOCK, _block(queries))
    _attention[(math.ceil(queries / query_block), heads, sequences)](
        *(argument for tensor in tensors for argument in (tensor, tensor.stride()[:3])),
        bias,
        None if bias is None else bias.stride()[:3],
        bounds,
        used,
        queries,
        head_width**-0.5,
        head_width,
        _block(head_width),
        query_block,
        _KEY_BLOCK,
        num_warps=_WARPS,
        num_stages=_STAGES,
    )


def _block(size: int) -> int:
    return max(_FEWEST_ROWS, triton.next_power_of_2(size))


@triton.jit
def _head_start(tensor: tl.tensor, strides: tl.tuple, first_token: tl.tensor) -> tl.tensor:
    """Return, inside a Triton kernel, the address in a tensor at which this instance's head and sequence start."""
    return (
        tensor + tl.program_id(2).to(tl.int64) * strides[0] + tl.program_id(1) * strides[1] + first_token * strides[2]
    )


@triton.jit(do_not_specialize=["queries"])
def _attention(
    query: tl.tensor,
    query_strides: tl.tuple,
    key: tl.tensor,
    key_strides: tl.tuple,
    value: tl.tensor,
    value_strides: tl.tuple,
    result: tl.tensor,
    result_strides: tl.tuple,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    bounds: tl.tensor,
    used: tl.tensor,
    queries: tl.tensor,
    scale: tl.constexpr,
    head_width: tl.constexpr,
    width_block: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """Compute and store the attention output for one block of one head's queries, as a Triton kernel.

    It uses the running softmax of FlashAttention (Dao et al., 2022).
    """
    if bounds is None:
        first_token, keys = 0, tl.load(used + tl.program_id(2)).to(tl.int32)
    else:
        bound = tl.load(bounds + tl.program_id(2))
        first_token, keys = bound.to(tl.int64), tl.load(bounds + tl.program_id(2) + 1) - bound
        queries = keys
    if tl.program_id(0) * query_block >= queries:
        return
    rows = tl.program_id(0) * query_block + tl.arange(0, query_block)[:, None]
    columns = tl.arange(0, width_block)[None, :]
    is_query = (rows < queries) & (columns < head_width)
    query_QD = tl.load(_head_start(query, query_strides, first_token) + rows * query_strides[2] + columns, is_query, 0)
    key, value = _head_start(key, key_strides, first_token), _head_start(value, value_strides, first_token)

    highest_Q = tl.full([query_block], -1e30, tl.float32)  # finite, in case the bias hides all of a block's keys
    total_Q = tl.zeros([query_block], tl.float32)
    attended_QD = tl.zeros([query_block, width_block], tl.float32)
    for start in range(0, keys, key_block):
        places = start + tl.arange(0, key_block)
        is_key = (places[:, None] < keys) & (columns < head_width)
        key_SD = tl.load(key + places[:, None] * key_strides[2] + columns, is_key, 0)
        scores_QS = tl.dot(query_QD, tl.trans(key_SD)) * (scale * _LOG2_E) + tl.where(places < keys, 0, -float("inf"))
        if bias is not None:
            biases = _head_start(bias, bias_strides, 0) + rows * bias_strides[2] + places[None, :]
            scores_QS += tl.load(biases, (rows < queries) & (places[None, :] < keys), 0).to(tl.float32) * _LOG2_E
        new_highest_Q = tl.maximum(highest_Q, tl.max(scores_QS, 1))
        weights_QS, decay_Q = tl.exp2(scores_QS - new_highest_Q[:, None]), tl.exp2(highest_Q - new_highest_Q)
        value_SD = tl.load(value + places[:, None] * value_strides[2] + columns, is_key, 0)
        attended_QD = tl.dot(weights_QS.to(value_SD.dtype), value_SD, attended_QD * decay_Q[:, None])
        highest_Q, total_Q = new_highest_Q, total_Q * decay_Q + tl.sum(weights_QS, 1)
    places_QD = _head_start(result, result_strides, first_token) + rows * result_strides[2] + columns
    tl.store(places_QD, attended_QD / total_Q[:, None], is_query)
