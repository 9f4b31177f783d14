"""A GPU's part played by the `meta` device, on which the code that a GPU would run computes shapes and no numbers."""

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
    """What comes back from the device is zeros. It sees its own thread only."""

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
        tensors = [one for one in tree_leaves((arguments, named)) if isinstance(one, torch.Tensor)]
        on_device = any(one.is_meta for one in tensors)
        self.operations[kind] += 1
        if kind is aten._local_scalar_dense and on_device:
            self.waits += 1
            return 0
        if kind is aten._to_copy and (target := named.get("device")) and (target.type == "meta") != on_device:
            self.copies += not on_device
            self.waits += on_device or not named.get("non_blocking")
            if on_device:
                return torch.zeros(arguments[0].shape, dtype=named.get("dtype") or arguments[0].dtype)
        elif on_device:
            from_host = any(not one.is_meta and one.ndim for one in tensors)
            by_mask = kind in (aten.index, aten.index_put_) and any(one.dtype is torch.bool for one in tensors[1:])
            self.copies += from_host
            self.waits += from_host or by_mask or kind in _SIZED_BY_DATA
            self.shapes.append((kind, *(tuple(one.shape) for one in tensors)))
        if kind is aten._flash_attention_forward:
            self.attention.append((len(arguments[0]), len(arguments[3]), *arguments[5:8]))
        result = function(*arguments, **named)
        if kind is aten.addmm:
            self.products.append(tuple(result.shape))
        return result


class _ListsSent(TorchFunctionMode):
    """Python's values become tensors on the device by a blocking copy, which the dispatcher does not see."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function, types, arguments=(), named=None):
        result, name = function(*arguments, **named or {}), getattr(function, "__name__", "")
        if name in ("__getitem__", "__setitem__"):
            index = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            sent = arguments[0].is_meta and any(isinstance(one, list | range) for one in index)
        else:
            sent = name in ("tensor", "as_tensor", "new_tensor") and result.is_meta
        self._counts.copies += sent
        self._counts.waits += sent
        return result


def flash_as_documented(query, key, value, bounds, longest, dropout):
    """The kernel on a CPU. Like the real one, it writes only the tokens within the bounds."""
    assert bounds.dtype is torch.int32 and bounds[0] == 0 and 0 <= bounds.diff().min() <= bounds.diff().max() <= longest
    query, key, value = (one.transpose(0, 1) for one in (query, key, value))
    parts = [
        scaled_dot_product_attention(query[:, start:stop], key[:, start:stop], value[:, start:stop], None, dropout)
        for start, stop in pairwise(bounds.tolist())
        if start < stop
    ]
    return torch.cat([*parts, query[:, bounds[-1] :] * torch.nan], 1).transpose(0, 1)
