"""Faster matrix products for weights that will not change."""

import torch
from torch import Tensor, nn

from recam.nn.runtime import Runtime

_TYPICAL_ROWS = 1024


class PrepackedLinear(nn.Module):
    """A CPU linear layer whose weights are put in oneDNN's layout once, not at every call. It has no gradient."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.fuse_gelu = False
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach().to(dtype), _TYPICAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.detach().to(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        activation, approximation = ("gelu", "none") if self.fuse_gelu else ("none", "")
        return torch.ops.mkldnn._linear_pointwise(
            inputs.to(self._weight.dtype), self._weight, self._bias, activation, [], approximation
        )


def freeze_linears(module: nn.Module, runtime: Runtime, prepack: bool) -> None:
    """Store the linear layers below `module` as `runtime` computes them. Their fp32 weights are gone afterwards."""
    supported = torch.backends.mkldnn.is_available() and (
        runtime.dtype is torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    for name, child in module.named_children():
        if not isinstance(child, nn.Linear):
            freeze_linears(child, runtime, prepack)
        elif prepack and supported:
            setattr(module, name, PrepackedLinear(child, runtime.dtype))
        else:
            child.to(runtime.dtype)
