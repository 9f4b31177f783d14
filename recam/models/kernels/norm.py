"""Add a branch to the residual stream, then normalize and round the sum, with one Triton kernel each way."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

_TOKENS_PER_PROGRAM = 8  # of the backward kernel, which adds up their gradients of the norm's weights


def add_norm(hidden: Tensor, branch: Tensor, norm: nn.LayerNorm, keeps_sum: bool) -> Tensor:
    """Return `norm(hidden + branch)` in the branch's precision, without gradients.

    `hidden` is overwritten with the sum if `keeps_sum`, and else with the normalized sum.
    """
    total, normed = (hidden, None) if keeps_sum else (None, hidden)
    return _launch_forward(hidden, branch, norm.weight, norm.bias, norm.eps, total, normed)


def add_norm_with_gradients(hidden: Tensor, branch: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    """Return `norm(hidden + branch)` with gradients, twice: in the precision of `hidden`, and in that of `branch`."""
    return _AddNorm.apply(hidden, branch, norm.weight, norm.bias, norm.eps)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total, normed = torch.empty_like(hidden), torch.empty_like(hidden)
        context.save_for_backward(total, weight)
        context.eps = eps
        return normed, _launch_forward(hidden, branch, weight, bias, eps, total, normed)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (total, weight), (normed_grad, rounded_grad) = context.saved_tensors, map(Tensor.contiguous, gradients)
        hidden_grad, branch_grad, width = torch.empty_like(total), torch.empty_like(rounded_grad), len(weight)
        tokens = total.numel() // width
        partial_sums = weight.new_empty(math.ceil(tokens / _TOKENS_PER_PROGRAM), 2, width)
        _backward[(len(partial_sums),)](
            *(total, weight, normed_grad, rounded_grad, hidden_grad, branch_grad, partial_sums),
            *(tokens, context.eps, width, triton.next_power_of_2(width), _TOKENS_PER_PROGRAM),
        )
        weight_grad, bias_grad = partial_sums.sum(0)
        return hidden_grad, branch_grad, weight_grad, bias_grad, None


def _launch_forward(
    hidden: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    total: Tensor | None,
    normed: Tensor | None,
) -> Tensor:
    """Launch the kernel that computes `norm(hidden + branch)`, and return the result in the branch's precision.

    The kernel also writes the sum into `total` and the unrounded result into `normed`, if they are given.
    """
    assert hidden.is_contiguous() and branch.is_contiguous()
    width, rounded = len(weight), torch.empty_like(branch)
    _forward[(hidden.numel() // width,)](
        hidden, branch, weight, bias, total, normed, rounded, eps, width, triton.next_power_of_2(width)
    )
    return rounded


@triton.jit
def _standardized(
    values: tl.tensor, inside: tl.tensor, eps: tl.constexpr, width: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the values with a mean of 0 and a variance of 1, and the factor that gave that variance."""
    centred = tl.where(inside, values - tl.sum(values) / width, 0)
    factor = tl.rsqrt(tl.sum(centred * centred) / width + eps)
    return centred * factor, factor


@triton.jit
def _forward(
    hidden: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    rounded: tl.tensor,
    eps: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Add one token's hidden state and branch, and apply the layer norm to the sum, in fp32."""
    columns = tl.arange(0, block)
    inside, places = columns < width, tl.program_id(0).to(tl.int64) * width + columns
    summed = tl.load(hidden + places, inside, 0).to(tl.float32) + tl.load(branch + places, inside, 0).to(tl.float32)
    standardized, _ = _standardized(summed, inside, eps, width)
    result = standardized * tl.load(weight + columns, inside) + tl.load(bias + columns, inside)
    if total is not None:
        tl.store(total + places, summed, inside)
    if normed is not None:
        tl.store(normed + places, result, inside)
    tl.store(rounded + places, result, inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    total: tl.tensor,
    weight: tl.tensor,
    normed_grad: tl.tensor,
    rounded_grad: tl.tensor,
    hidden_grad: tl.tensor,
    branch_grad: tl.tensor,
    partial_sums: tl.tensor,
    tokens: tl.tensor,
    eps: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    tokens_per_program: tl.constexpr,
) -> None:
    """Compute the layer norm's gradients for a few tokens' inputs, and their part of the weight's and the bias's."""
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    scales = tl.load(weight + columns, columns < width, 0)
    weight_grad, bias_grad = tl.zeros([block], tl.float32), tl.zeros([block], tl.float32)
    for offset in range(tokens_per_program):
        token = program * tokens_per_program + offset
        inside, places = (columns < width) & (token < tokens), token * width + columns
        standardized, factor = _standardized(tl.load(total + places, inside, 0), inside, eps, width)
        result_grad = tl.load(normed_grad + places, inside, 0) + tl.load(rounded_grad + places, inside, 0)
        weight_grad += result_grad * standardized
        bias_grad += result_grad
        scaled = result_grad * scales
        total_grad = factor * (scaled - (tl.sum(scaled) + standardized * tl.sum(scaled * standardized)) / width)
        tl.store(hidden_grad + places, total_grad, inside)
        tl.store(branch_grad + places, total_grad, inside)
    tl.store(partial_sums + 2 * program * width + columns, weight_grad, columns < width)
    tl.store(partial_sums + (2 * program + 1) * width + columns, bias_grad, columns < width)
