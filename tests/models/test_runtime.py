import pytest
import torch

from recam.core.errors import UsageError
from recam.models.runtime import Runtime


@pytest.mark.parametrize(
    ("capabilities", "precision", "dtype"),
    [
        ({"avx512_bf16": True}, "auto", torch.bfloat16),
        ({"amx_bf16": True}, "auto", torch.bfloat16),
        ({"avx512_f": True, "avx512_bf16": False}, "auto", torch.float32),
        ({"avx512_bf16": True}, "fp32", torch.float32),
        ({}, "bf16", torch.bfloat16),
    ],
)
def test_a_cpu_gets_bf16_only_where_it_is_native_or_asked_for(monkeypatch, capabilities, precision, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert Runtime.choose(False, precision).dtype is dtype


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_gpu_never_gets_fp16(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    assert Runtime.choose(True, "auto") == Runtime(torch.device("cuda"), dtype, tuned_gpu=True)


def test_a_gpu_that_torch_cannot_use_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match="--device cpu"):
        Runtime.choose(True, "auto")
