"""Count what a GPU would be asked to do, by running its code on the `meta` device, which computes only shapes."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recam.models.runtime import Runtime

aten = torch.ops.aten
# Their results' sizes depend on the data, so the host waits for those.
_SIZED_BY_DATA = {aten.nonzero, aten.masked_select, aten._unique2, aten.repeat_interleave, aten.bincount}


@dataclass(frozen=True)
class MetaGpu(Runtime):
    """A `MetaGpu` is a runtime on the `meta` device that takes the branches of a GPU with so many gigabytes."""

    gigabytes: int = 80

    @classmethod
    def of(cls, gigabytes=80, dtype=torch.bfloat16):
        return cls(torch.device("meta"), dtype, tuned_gpu=True, gigabytes=gigabytes)

    @property
    def has_flash_attention(self):
        return self.dtype is torch.bfloat16

    def free_bytes(self):
        return self.total_bytes() - (3 << 30)

    def total_bytes(self):
        return self.gigabytes * 10**9


class Counts(TorchDispatchMode):
    """A `Counts` records its own thread's operations, copies to the device, and waits for the device.

    What comes back from the device is zeros.
    """

    def __init__(self):
        super().__init__()
        self.copies = self.waits = 0
        self.operations, self.products, self.attention = Counter(), [], []
        self.shapes = []  # of every operation on the device

    def __enter__(self):
        self._lists = _ListsSent(self).__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._lists.__exit__(*error)

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        named, kind = named or {}, function.overloadpacket
        tensors = [tensor for tensor in tree_leaves((arguments, named)) if isinstance(tensor, torch.Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors)
        self.operations[kind] += 1
        if kind is aten._local_scalar_dense and on_device:
            self.waits += 1
            return 0
        if kind is aten._to_copy and (target := named.get("device")) and (target.type == "meta") != on_device:
            if on_device:
                self.waits += 1
                return torch.zeros(arguments[0].shape, dtype=named.get("dtype") or arguments[0].dtype)
            self.copies += 1
            if not named.get("non_blocking"):
                self.waits += 1
        elif on_device:
            from_host = any(not tensor.is_meta and tensor.ndim for tensor in tensors)
            has_mask = any(tensor.dtype is torch.bool for tensor in tensors[1:])
            by_mask = kind in (aten.index, aten.index_put_) and has_mask
            if from_host:
                self.copies += 1
            if from_host or by_mask or kind in _SIZED_BY_DATA:
                self.waits += 1
            self.shapes.append((kind, *(tuple(tensor.shape) for tensor in tensors)))
        if kind is aten._flash_attention_forward:
            self.attention.append((len(arguments[0]), len(arguments[3]), *arguments[5:8]))
        result = function(*arguments, **named)
        if kind is aten.addmm:
            self.products.append(tuple(result.shape))
        return result


class _ListsSent(TorchFunctionMode):
    """A `_ListsSent` counts the blocking copies of Python's values to the device, which the dispatcher misses."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function, types, arguments=(), named=None):
        result, name = function(*arguments, **named or {}), getattr(function, "__name__", "")
        if name in ("__getitem__", "__setitem__"):
            index = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            sent = arguments[0].is_meta and any(isinstance(part, list | range) for part in index)
        else:
            sent = name in ("tensor", "as_tensor", "new_tensor") and result.is_meta
        if sent:
            self._counts.copies += 1
            self._counts.waits += 1
        return result


def flash_as_documented(query, key, value, bounds, longest, dropout):
    """Compute on a CPU what the FlashAttention kernel would. Tokens beyond the bounds get NaN, for unwritten."""
    assert bounds.dtype is torch.int32 and bounds[0] == 0 and 0 <= bounds.diff().min() <= bounds.diff().max() <= longest
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    parts = [
        scaled_dot_product_attention(query[:, start:stop], key[:, start:stop], value[:, start:stop], None, dropout)
        for start, stop in pairwise(bounds.tolist())
        if start < stop
    ]
    return torch.cat([*parts, query[:, bounds[-1] :] * torch.nan], 1).transpose(0, 1)
