"""Compute linear layers in int8, which an x86 CPU multiplies twice as fast as its fastest floats.

Weights have a scale for each output channel. Inputs have a fixed scale for each input channel, which the weights take
back, as in SmoothQuant (Xiao et al., 2023). So a row's result does not depend on the other rows of its batch.
"""

import torch
from torch import Tensor, nn

_SMOOTHING = 0.7  # how much of the difference between the input channels' ranges moves into the weights
_SPARSE_QUANTILE, _SPARSE_HEADROOM = 0.99, 1.2
_SPARSE_ZERO = 24  # the level that stands for 0, which a GELU's output is never far below
_LEVELS = 255
# Without VNNI, the sum of two products saturates at 16 bits. That is rare, and costs less than weights of 7 bits would.
_LARGEST_WEIGHT = 127
_FRACTION_BITS = 4
_FRACTIONS = 1 << _FRACTION_BITS  # of a level
_TYPICAL_ROWS = 1024


def has_fast_int8() -> bool:
    """True if this CPU multiplies int8 matrices faster than floats."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))


class Int8Linear:
    """An `Int8Linear` computes linear layers that share their input as one int8 matrix product.

    Its first input is the sample that it takes its scales from. The product's kernel scales the result back, adds the
    bias and applies the activation.
    """

    def __init__(
        self, dtype: torch.dtype, *linears: nn.Linear, activation: str | None = None, sparse_inputs: bool = False
    ) -> None:
        """Set up an int8 layer that stands for `linears`, whose weights are quantized only at its first call.

        Pass `sparse_inputs` if an activation feeds them.
        """
        self._dtype, self._unquantized, self._activation = dtype, linears, activation or "none"
        self._sparse_inputs, self._zero = sparse_inputs, _SPARSE_ZERO if sparse_inputs else _LEVELS // 2

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._unquantized:
            self._quantize(inputs)
        weights = self._weight, self._weight_scale, self._weight_zeros, self._bias
        approximation = "none" if self._activation == "gelu" else ""
        return torch.ops.onednn.qlinear_pointwise(
            self._levels(inputs), 1.0, 0, *weights, 1.0, 0, self._dtype, self._activation, [], approximation
        )

    def _levels(self, inputs: Tensor) -> Tensor:
        """Quantize the inputs to uint8."""
        # In fixed point, since torch is several times as fast on int16 as on bf16, whose 8 bits could not hold a sum.
        scaled = torch.addcmul(self._input_shift, inputs, self._input_scale)
        fractions = scaled.clamp_(-self._zero * _FRACTIONS, (_LEVELS - self._zero) * _FRACTIONS).to(torch.int16)
        fractions.add_(self._zero * _FRACTIONS + _FRACTIONS // 2)
        return fractions.bitwise_right_shift_(_FRACTION_BITS).to(torch.uint8)

    def _quantize(self, sample: Tensor) -> None:
        """Calibrate this int8 linear layer: take its input scales from `sample`, and quantize its weights to match."""
        weight = torch.cat([linear.weight.detach() for linear in self._unquantized])
        bias = torch.cat([linear.bias.detach() for linear in self._unquantized])
        mean = sample.mean(0, dtype=torch.float32)
        centre = torch.zeros_like(mean) if self._sparse_inputs else mean
        peaks = torch.maximum(centre - sample.amin(0), sample.amax(0) - centre) + 1e-6
        ranges = _sparse_ranges(peaks) if self._sparse_inputs else _smoothed_ranges(peaks, weight)
        self._input_scale = (_FRACTIONS * (_LEVELS - self._zero) / ranges).to(self._dtype)
        self._input_shift = (-centre * self._input_scale).to(self._dtype)

        mean_output = weight @ mean + bias
        weight *= _FRACTIONS / self._input_scale.float()
        self._weight_scale = torch.maximum(weight.amax(1), -weight.amin(1)).clamp(min=1e-20) / _LARGEST_WEIGHT
        weight.div_(self._weight_scale[:, None]).round_()
        # The bias takes back the offsets, and the mean rounding error, which is large where most inputs are near 0.
        self._bias = mean_output - self._weight_scale * (weight @ self._levels(sample).mean(0, dtype=torch.float32))
        self._weight = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), [_TYPICAL_ROWS, weight.shape[1]])
        self._weight_zeros = torch.zeros(len(bias), dtype=torch.int64)
        self._unquantized = ()


def _smoothed_ranges(peaks: Tensor, weight: Tensor) -> Tensor:
    """Return the range over which each input channel of a linear layer is quantized to int8.

    A range is wider where small weights make the channel's rounding matter less.
    """
    weight_peaks = torch.maximum(weight.amax(0), -weight.amin(0)).clamp(min=1e-6)
    shape = peaks**_SMOOTHING / weight_peaks ** (1 - _SMOOTHING)
    return shape * (peaks / shape).max()


def _sparse_ranges(peaks: Tensor) -> Tensor:
    """Return the int8 quantization range, with headroom, for each channel of an input that comes from an activation.

    A channel that was quiet on the sample may answer to a word that the sample lacks.
    """
    return (_SPARSE_HEADROOM * peaks).clamp(min=peaks.quantile(_SPARSE_QUANTILE))
