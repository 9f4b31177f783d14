"""Choose the device and the number format that a worker computes in."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from recam.core.errors import UsageError
from recam.core.formats import Precision
from recam.core.options import Device
from recam.models.device_lock import DeviceLock
from recam.models.int8 import has_fast_int8

_NATIVE_BF16_CPU = ("avx512_bf16", "amx_bf16", "bf16")  # x86, then Arm
_BYTES_PER_TOKEN = 1 << 16  # of a large encoder's layer in scoring, with room to spare
_MOST_TOKENS = 1 << 16


@dataclass(frozen=True)
class Runtime:
    """A `Runtime` holds a worker's device and dtype, and says which of the faster code paths can run on them."""

    device: torch.device
    dtype: torch.dtype  # never float16: Pegasus overflows in it
    tuned_gpu: bool = False
    triton: bool = False  # our own kernels replace some of torch's; a model gets them once they pass its check
    differentiable: bool = False  # gradients pass through frozen layers too
    int8: bool = False  # models also get layers with int8 products, for the early steps of --fast
    processes: int = 1  # how many share the GPU's memory
    # A thread holds this lock while a model loads or runs.
    model_lock: DeviceLock = field(default_factory=DeviceLock, compare=False, repr=False)
    # Why a part of the tuned path is given up: our layers for a model, or our kernels in them.
    fallbacks: list[str] = field(default_factory=list, init=False, compare=False, repr=False)

    @classmethod
    def choose(cls, use_gpu: bool, precision: Precision, tuned_gpu: bool = True) -> "Runtime":
        """Return a `Runtime`, which holds the torch device and dtype to compute in, for a CPU or a GPU.

        The precision "auto" is bf16 where that is native, and else fp32. Asking for a GPU that torch cannot use is a
        `UsageError`.
        """
        if use_gpu and not torch.cuda.is_available():
            raise UsageError(
                f"Ray offers a GPU, but torch {torch.__version__} cannot use it. "
                "Install torch's CUDA build and a driver, or pass --device cpu."
            )
        bf16 = _has_native_bf16(use_gpu) if precision == "auto" else precision == "bf16"
        device = torch.device("cuda" if use_gpu else "cpu")
        return cls(device, torch.bfloat16 if bf16 else torch.float32, use_gpu and tuned_gpu)

    def for_fast(self) -> "Runtime":
        """Return a copy of these device settings for --fast, with int8 products on if this CPU is faster at them."""
        return replace(self, int8=self.on_cpu and has_fast_int8())

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def tuned(self) -> bool:
        """True if our own layers and beam search replace Transformers'."""
        return (self.on_cpu or self.tuned_gpu) and not self.differentiable

    @cached_property
    def has_flash_attention(self) -> bool:
        return self.tuned_gpu and self.dtype is torch.bfloat16 and _has_native_bf16(use_gpu=True)

    @cached_property
    def has_triton(self) -> bool:
        """True if our Triton kernels are worth a try: Triton is installed, and the GPU runs FlashAttention."""
        return self.has_flash_attention and find_spec("triton") is not None

    @property
    def kernels(self) -> Any:
        """Import and return our Triton kernels. The import is late, since only torch's CUDA builds have Triton."""
        return import_module("recam.models.kernels")

    @property
    def fused_attention_pays(self) -> bool:
        """True if torch's fused attention kernel is faster here than plain matrix products.

        On a CPU without AMX, the fused kernel is no faster in bf16 than in fp32, while plain products are.
        """
        return not self.on_cpu or self.dtype is torch.float32 or bool(torch.cpu.get_capabilities().get("amx_bf16"))

    def free_bytes(self) -> int:
        """Return the GPU's free memory, including what torch has reserved and does not use."""
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused

    def total_bytes(self) -> int:
        """Return the size of the GPU's memory."""
        return torch.cuda.mem_get_info(self.device)[1]

    def token_budget(self) -> int:
        """Return how many tokens an encoder should score in one batch on this device. It is a power of two."""
        if self.on_cpu:
            return 1024  # what stays in a core's cache
        fitting = max(1024, self.free_bytes() // max(4, 2 * self.processes) // _BYTES_PER_TOKEN)
        return min(_MOST_TOKENS if self.tuned_gpu else _MOST_TOKENS // 2, 1 << (fitting.bit_length() - 1))

    def send(self, array: np.ndarray) -> torch.Tensor:
        """Copy an array to the device without waiting.

        From pinned memory the copy queues behind the last batch, and the host goes on.
        """
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def receive(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor from the device to the CPU, and return the copy.

        The caller holds `model_lock`, which other threads may take while it waits.
        """
        if self.device.type != "cuda":
            return tensor.cpu()
        # A plain copy would also wait for what those threads queue meanwhile.
        copy = tensor.to("cpu", non_blocking=True)
        self.model_lock.wait_for(torch.cuda.current_stream().record_event())
        return copy.clone()  # out of pinned memory, which is scarce

    def attention_kernels(self) -> AbstractContextManager[object]:
        """Return a context in which torch may use any attention kernel except cuDNN's.

        Torch prefers cuDNN's on an H100, and that kernel plans anew for each shape.
        """
        others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        return nullcontext() if self.on_cpu else sdpa_kernel(others)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype is torch.bfloat16)

    def describe(self) -> dict[str, Any]:
        """Return the device's name and the precision, for a run's report.

        On a GPU it also says whether recam's own GPU code is on, and gives the reasons for any fallback from it.
        """
        cpu = str(torch.cpu.get_capabilities().get("cpu_name") or "CPU")
        description: dict[str, Any] = {
            "device": cpu if self.on_cpu else torch.cuda.get_device_name(self.device),
            "precision": "bf16" if self.dtype is torch.bfloat16 else "fp32",
        }
        if not self.on_cpu:
            description["tuned_gpu"] = self.tuned_gpu
        if self.fallbacks:
            description["fallback"] = "; ".join(dict.fromkeys(self.fallbacks))
        return description


def wants_gpu(device: Device) -> bool:
    """True if this process should compute on a GPU. Raise a `UsageError` if --device asks for one and there is none."""
    if device == "gpu" and not torch.cuda.is_available():
        raise UsageError(f"torch {torch.__version__} finds no GPU on this machine. Pass --device cpu.")
    return device != "cpu" and torch.cuda.is_available()


def _has_native_bf16(use_gpu: bool) -> bool:
    # Emulated bf16 is slower than fp32.
    if use_gpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(capabilities.get(name) for name in _NATIVE_BF16_CPU)
