"""The device and number format that a worker computes in."""

from dataclasses import dataclass
from typing import Any

import torch

from recam.errors import UsageError
from recam.settings import Precision

_NATIVE_BF16_CPU = ("avx512_bf16", "amx_bf16", "bf16")  # x86, then Arm


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype  # never float16: Pegasus overflows in it

    @classmethod
    def choose(cls, use_gpu: bool, precision: Precision) -> "Runtime":
        if use_gpu and not torch.cuda.is_available():
            raise UsageError(
                f"Ray offers a GPU, but torch {torch.__version__} cannot use it. "
                "Install torch's CUDA build and a driver, or pass --device cpu."
            )
        bf16 = _has_native_bf16(use_gpu) if precision is Precision.AUTO else precision is Precision.BF16
        return cls(torch.device("cuda" if use_gpu else "cpu"), torch.bfloat16 if bf16 else torch.float32)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def fused_attention_pays(self) -> bool:
        """On a CPU without AMX, torch's fused kernel is no faster in bf16 than in fp32, while plain products are."""
        return not self.on_cpu or self.dtype is torch.float32 or bool(torch.cpu.get_capabilities().get("amx_bf16"))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype is torch.bfloat16)

    def describe(self) -> dict[str, Any]:
        cpu = str(torch.cpu.get_capabilities().get("cpu_name") or "CPU")
        return {
            "device": cpu if self.on_cpu else torch.cuda.get_device_name(self.device),
            "precision": "bf16" if self.dtype is torch.bfloat16 else "fp32",
        }


def _has_native_bf16(use_gpu: bool) -> bool:
    # Emulated bf16 is slower than fp32.
    if use_gpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(capabilities.get(name) for name in _NATIVE_BF16_CPU)
