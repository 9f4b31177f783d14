"""Adding a branch to the residual stream, and normalizing the sum."""

from torch import Tensor, nn

from recam.models.runtime import Runtime


def add_norm(
    hidden: Tensor, branch: Tensor, norm: nn.LayerNorm, runtime: Runtime, keeps_sum: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the new residual stream, and `norm(hidden + branch)` rounded for the next product.

    The stream goes on as the sum if `keeps_sum`, and else as the normalized sum. `hidden` may be overwritten.
    """
    if runtime.triton:
        return hidden, runtime.kernels.add_norm(hidden, branch, norm, keeps_sum)
    total = hidden + branch
    normed = norm(total)
    return total if keeps_sum else normed, normed.to(branch.dtype)
