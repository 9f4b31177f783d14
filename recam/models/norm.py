"""Add a branch to the residual stream, and normalize the sum."""

from torch import Tensor, nn

from recam.models.runtime import Runtime


def add_norm(
    hidden: Tensor, branch: Tensor, norm: nn.LayerNorm, runtime: Runtime, keeps_sum: bool = False
) -> tuple[Tensor, Tensor]:
    """Add a branch to the residual stream, and return the new stream and the normalized sum in the branch's dtype.

    The stream goes on as the sum if `keeps_sum`, and else as the normalized sum. `hidden` may be overwritten.
    """
    if runtime.triton and not branch.requires_grad:
        return hidden, runtime.kernels.add_norm(hidden, branch, norm, keeps_sum)
    if runtime.triton and not keeps_sum:
        return runtime.kernels.add_norm_with_gradients(hidden, branch, norm)
    total = hidden + branch
    normed = norm(total)
    return total if keeps_sum else normed, normed.to(branch.dtype)
