"""This package holds our Triton kernels. Reach them through `Runtime.kernels`, since Triton may be missing."""

from recam.models.kernels.attention import attend_cached, attend_packed
from recam.models.kernels.norm import add_norm, add_norm_with_gradients

__all__ = ["add_norm", "add_norm_with_gradients", "attend_cached", "attend_packed"]
