"""Compute a frozen encoder's last hidden states as vectors, each only once."""

import hashlib
from collections.abc import Sequence

import numpy as np

from recam.models.cache_backend import CacheBackend
from recam.models.inputs import Input
from recam.models.runner import Runner


def embed(runner: Runner, inputs: Sequence[Input], cache: CacheBackend[np.ndarray] | None) -> list[np.ndarray]:
    """Return the encoder's vector for each input. Those that the cache lacks are computed, and saved to it."""
    keys = list(map(_cache_key, inputs))
    known = cache.find(keys) if cache else {}
    new = {key: sequence for key, sequence in zip(keys, inputs, strict=True) if key not in known}
    made = dict(zip(new, runner.vectors(list(new.values())), strict=True))
    if cache:
        cache.add(made)
        cache.save()
    known |= made
    return [known[key] for key in keys]


def _cache_key(sequence: Input) -> bytes:
    span = [sequence.wanted[0], sequence.wanted[-1] + 1]
    return hashlib.sha256(np.concatenate([span, sequence.ids], dtype="<i8").tobytes()).digest()
