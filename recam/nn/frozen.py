"""Faster matrix products for weights that will not change."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from recam.nn.runtime import Runtime

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": functional.gelu, "relu": functional.relu}
_TYPICAL_ROWS = 1024


class FrozenLinear(nn.Module):
    """Linear layers that share their input, as one product. It has no gradient.

    On a CPU the weights are put in oneDNN's layout once, not at every call, and the activation is applied while the
    product is still in the cache.
    """

    def __init__(self, runtime: Runtime, *linears: nn.Linear, activation: str | None = None) -> None:
        super().__init__()
        self._activation = activation
        self._weight = torch.cat([linear.weight.detach() for linear in linears]).to(runtime.device, runtime.dtype)
        self._bias = torch.cat([linear.bias.detach() for linear in linears]).to(runtime.device, runtime.dtype)
        self._prepacked = runtime.on_cpu and _has_onednn(runtime.dtype)
        if self._prepacked:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._weight.dtype)
        if self._prepacked:
            approximation = "none" if self._activation == "gelu" else ""
            return torch.ops.mkldnn._linear_pointwise(
                inputs, self._weight, self._bias, self._activation or "none", [], approximation
            )
        product = functional.linear(inputs, self._weight, self._bias)
        return ACTIVATIONS[self._activation](product) if self._activation else product


def freeze_linears(module: nn.Module, runtime: Runtime) -> None:
    """Replace the linear layers below `module`. Their fp32 weights are gone afterwards."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, FrozenLinear(runtime, child))
        else:
            freeze_linears(child, runtime)


def _has_onednn(dtype: torch.dtype) -> bool:
    return torch.backends.mkldnn.is_available() and (
        dtype is torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
