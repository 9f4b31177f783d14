"""A frozen encoder's last hidden states as vectors, each computed once."""

import hashlib
from collections.abc import Sequence

import numpy as np

from recam.models.cache_backend import CacheBackend
from recam.models.inputs import Input
from recam.models.runner import Runner


def embed(runner: Runner, inputs: Sequence[Input], cache: CacheBackend[np.ndarray] | None) -> list[np.ndarray]:
    """`Runner.vectors`, of which only those are computed that are not in the cache."""
    keys = [
        hashlib.sha256(np.concatenate([[one.wanted[0], one.wanted[-1] + 1], one.ids], dtype="<i8").tobytes()).digest()
        for one in inputs
    ]
    known = cache.find(keys) if cache else {}
    new = {key: one for key, one in zip(keys, inputs, strict=True) if key not in known}
    made = dict(zip(new, runner.vectors(list(new.values())), strict=True))
    if cache:
        cache.add(made)
        cache.save()
    known |= made
    return [known[key] for key in keys]
