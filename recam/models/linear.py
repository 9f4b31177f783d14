"""Compute linear layers that share their input as one matrix product, in the runtime's precision."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from recam.models.runtime import Runtime

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "relu": functional.relu,
    "tanh": torch.tanh,
}
_TYPICAL_ROWS = 1024


def linear(runtime: Runtime, *linears: nn.Linear, activation: str | None = None) -> Callable[[Tensor], Tensor]:
    """Fuse linear layers into one function: a `TrainedLinear` if they need gradients, and else a `FrozenLinear`."""
    linear_class = TrainedLinear if linears[0].weight.requires_grad else FrozenLinear
    return linear_class(runtime, *linears, activation=activation)


class TrainedLinear:
    """A `TrainedLinear` computes linear layers that share their input as one product, with gradients.

    The weights stay in fp32, and are rounded to the runtime's precision for each product.
    """

    def __init__(self, runtime: Runtime, *linears: nn.Linear, activation: str | None = None) -> None:
        self._dtype, self._activation = runtime.dtype, activation
        self._weights, self._biases = [layer.weight for layer in linears], [layer.bias for layer in linears]

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = _concatenated(self._weights, self._dtype), _concatenated(self._biases, self._dtype)
        product = functional.linear(inputs.to(self._dtype), weight, bias)
        return ACTIVATIONS[self._activation](product) if self._activation else product


class FrozenLinear:
    """A `FrozenLinear` computes linear layers that share their input as one product, without gradients.

    On most CPUs the weights are put in oneDNN's layout once, not at every call, and the activation is applied while the
    product is still in the cache. On a GPU, the product's kernel applies a GELU or ReLU. Pass `few_rows` if the
    inputs will be small, as in a decoder's step: oneDNN's layout then pays without AVX-512 too.
    """

    def __init__(
        self, runtime: Runtime, *linears: nn.Linear, activation: str | None = None, few_rows: bool = False
    ) -> None:
        self._activation = activation
        self._weight = _concatenated([layer.weight.detach() for layer in linears], runtime.dtype).to(runtime.device)
        self._bias = _concatenated([layer.bias.detach() for layer in linears], runtime.dtype).to(runtime.device)
        self._prepacked = runtime.on_cpu and _onednn_pays(runtime.dtype, few_rows)
        # cuBLAS has only the tanh form of GELU, whose error is below bf16's rounding.
        self._fuses_activation = (
            activation in ("gelu", "relu") and runtime.tuned_gpu and runtime.dtype is torch.bfloat16
        )
        if self._prepacked:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._weight.dtype)
        if self._prepacked:
            approximation = "none" if self._activation == "gelu" else ""
            return torch.ops.mkldnn._linear_pointwise(
                inputs, self._weight, self._bias, self._activation or "none", [], approximation
            )
        if self._fuses_activation:
            use_gelu = self._activation == "gelu"
            product = torch._addmm_activation(self._bias, inputs.flatten(0, -2), self._weight.T, use_gelu=use_gelu)
            return product.unflatten(0, inputs.shape[:-1])
        product = functional.linear(inputs, self._weight, self._bias)
        return ACTIVATIONS[self._activation](product) if self._activation else product


def _concatenated(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([part.to(dtype) for part in parts]) if len(parts) > 1 else parts[0].to(dtype)


def _onednn_pays(dtype: torch.dtype, few_rows: bool) -> bool:
    """True if this CPU multiplies in `dtype` faster with weights that are prepacked for oneDNN."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    # Without AVX-512, MKL's product is a tenth faster, but only many rows make up for its repacking at every call.
    return few_rows or torch.backends.cpu.get_cpu_capability() != "AVX2"
