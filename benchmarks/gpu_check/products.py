"""Time matrix products in int8 and fp8 at RoBERTa's shapes, against the usual ones. recam uses neither on a GPU."""

import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu_check.results import Finding, Job
from benchmarks.gpu_check.workspace import Workspace
from recam.core.errors import first_line

_REPEATS = 10
_LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}

Product = Callable[[], Tensor]


def time_all(job: Job) -> Iterator[Finding]:
    """Time RoBERTa's four matrix products in the usual precision, in int8 and in fp8, and yield the ratios.

    A format that the device lacks, or that is slower, is a measurement and no failure.
    """
    space = Workspace(job)
    runtime, tokens = space.runtime(), space.size.rows["tokens of a product"]
    width, inner = space.size.roberta["hidden_size"], space.size.roberta["intermediate_size"]
    shapes = {
        "qkv": (width, 3 * width),
        "attention_out": (width, width),
        "mlp_in": (width, inner),
        "mlp_out": (inner, width),
    }
    operands = {
        name: tuple(torch.randn(rows, columns, device=runtime.device).to(runtime.dtype) for rows in (tokens, outputs))
        for name, (columns, outputs) in shapes.items()
    }
    usual = {name: _seconds(lambda pair=pair: functional.linear(*pair)) for name, pair in operands.items()}
    yield Finding("usual", usual)
    for format_name, products in {"int8": _in_int8, "fp8": _in_fp8}.items():
        try:
            seconds = {name: list(map(_seconds, products(*pair))) for name, pair in operands.items()}
        except RuntimeError as error:
            yield Finding(format_name, None, f"{format_name} does not run here: {first_line(error)}")
            continue
        alone, scaled = (sum(usual.values()) / sum(column) for column in zip(*seconds.values(), strict=True))
        note = f"{format_name}: {alone:.2f}x the usual products, and {scaled:.2f}x with scaling as separate kernels"
        yield Finding(format_name, {"seconds": seconds, "ratio": alone, "ratio_with_scaling": scaled}, note)


def _in_int8(inputs: Tensor, weight: Tensor) -> tuple[Product, Product]:
    """Return two functions: the int8 product alone, and the product with the scaling of its input and result."""
    levels, weight_levels = _quantized(inputs, torch.int8), _quantized(weight, torch.int8).T
    scale = torch.ones(len(weight), dtype=inputs.dtype, device=inputs.device)
    return (
        lambda: torch._int_mm(levels, weight_levels),
        lambda: torch._int_mm(_quantized(inputs, torch.int8), weight_levels) * scale,
    )


def _in_fp8(inputs: Tensor, weight: Tensor) -> tuple[Product, Product]:
    """Return two functions: the fp8 product alone, and the product with the scaling of its input.

    The kernel itself scales the result.
    """
    fp8, scale = torch.float8_e4m3fn, torch.ones((), device=inputs.device)
    rounded, rounded_weight = _quantized(inputs, fp8), _quantized(weight, fp8).T

    def product(left: Tensor) -> Tensor:
        return torch._scaled_mm(left, rounded_weight, scale, scale, out_dtype=inputs.dtype)

    return lambda: product(rounded), lambda: product(_quantized(inputs, fp8))


def _quantized(values: Tensor, dtype: torch.dtype) -> Tensor:
    largest = _LARGEST[dtype]
    return (values * (largest / 4)).clamp_(-largest, largest).to(dtype)


def _seconds(product: Callable[..., Tensor]) -> float:
    """Return the mean seconds of one call of `product`, after a warm-up."""
    product()[0, 0].item()  # which waits for the device
    started = time.perf_counter()
    for _ in range(_REPEATS):
        result = product()
    result[0, 0].item()
    return (time.perf_counter() - started) / _REPEATS
