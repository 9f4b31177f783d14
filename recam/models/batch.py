"""Pack sequences end to end into flat arrays, which reach the device in one copy.

Shapes: T tokens of all sequences, B sequences, L tokens of the longest, W wanted positions, P picks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recam.models.inputs import Input
from recam.models.runtime import Runtime

_TOKENS_PER_ROW = 256  # of a fixed shape: fewer than most rows have, so that the first number of rows mostly serves
_PICKS_PER_ROW = 8


class Shape(NamedTuple):
    """A `Shape` holds the sizes of a packed batch's arrays."""

    tokens: int
    longest: int
    sequences: int
    wanted: int
    picks: int

    def fixed(self, step: int) -> "Shape":
        """Round this shape up to one of a few fixed shapes, which CUDA graphs and cached kernels can be reused for.

        The result's number of tokens is a multiple of `step`, or a smaller power of two.
        """
        tokens = self.tokens + -self.tokens % step
        tokens = min(tokens, _grown(_TOKENS_PER_ROW, 2, self.tokens))
        longest = _grown(128, 4, self.longest)
        fillers = math.ceil((tokens - self.tokens) / longest)
        needed = max(self.sequences + fillers, self.wanted, self.picks / _PICKS_PER_ROW)
        rows = _grown(max(tokens // _TOKENS_PER_ROW, 4), 2, needed)
        return Shape(tokens, longest, rows, rows, rows * _PICKS_PER_ROW)


@dataclass(frozen=True)
class Batch:
    """A `Batch` holds inputs on the device, laid end to end with no padding between them.

    In a fixed shape, filler sequences take up the spare tokens and empty ones follow. Nothing reads their output.
    """

    inputs: Sequence[Input]
    longest: int
    ids_T: Tensor
    positions_T: Tensor  # each token's position in its sequence
    bounds: Tensor  # [B + 1], in int32: where each sequence starts, and the last one stops
    wanted_W: Tensor  # the wanted positions, as indices into the tokens
    pick_rows_P: Tensor  # each pick's position, as an index into the wanted positions
    pick_classes_P: Tensor

    @cached_property
    def lengths(self) -> list[int]:
        return [len(sequence.ids) for sequence in self.inputs]

    @cached_property
    def padding(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the indices that turn this packed batch into a padded one, and back.

        They are the token for each padded place [B, L], whether that place is real [B, L], and each token's place [T].
        The batch must not have been rounded up to a fixed shape.
        """
        lengths_B1, device = self.bounds.diff()[:, None], self.bounds.device
        places_L, tokens_T = torch.arange(self.longest, device=device), torch.arange(len(self.ids_T), device=device)
        owners_T = torch.bucketize(tokens_T, self.bounds[1:].long(), right=True)
        # A row is padded with its own tokens, since a neighbour's NaN would spread through the mask.
        sources_BL = self.bounds[:-1, None] + places_L % lengths_B1
        return sources_BL, places_L < lengths_B1, owners_T * self.longest + self.positions_T


def pack(inputs: Sequence[Input], runtime: Runtime, step: int | None = None) -> Batch:
    """Pack token sequences end to end with no padding, and return them as a `Batch` on the device.

    It does not wait for the copy. With a `step`, the batch is filled up to a fixed shape. See `Shape.fixed`.
    """
    lengths = np.array([len(sequence.ids) for sequence in inputs])
    bounds = np.concatenate([[0], lengths.cumsum()])
    wanted = [
        start + place for start, sequence in zip(bounds.tolist(), inputs, strict=False) for place in sequence.wanted
    ]
    firsts = accumulate((len(sequence.wanted) for sequence in inputs), initial=0)
    picks = [
        (first + nth, class_id)
        for first, sequence in zip(firsts, inputs, strict=False)
        for nth, class_id in sequence.picks
    ]
    exact = Shape(int(bounds[-1]), int(lengths.max()), len(inputs), len(wanted), len(picks))
    shape = exact.fixed(step) if step else exact

    # Fillers are attended too: the kernel would leave their output unwritten, and a NaN there spoils every gradient.
    fillers = exact.tokens + shape.longest * np.arange(1, shape.sequences - len(inputs) + 1)
    parts = [
        (shape.tokens, np.concatenate([sequence.ids for sequence in inputs])),
        (shape.tokens, np.arange(exact.tokens) - bounds[:-1].repeat(lengths)),
        (shape.sequences + 1, np.concatenate([bounds, fillers.clip(max=shape.tokens)])),
        (shape.wanted, wanted),
        (shape.picks, [row for row, _ in picks]),
        (shape.picks, [class_id for _, class_id in picks]),
    ]
    sizes = [size for size, _ in parts]
    flat = np.zeros(sum(sizes), np.int64)
    for start, (_, values) in zip(accumulate(sizes, initial=0), parts, strict=False):
        flat[start : start + len(values)] = values
    ids, positions, sent_bounds, *others = runtime.send(flat).split(sizes)
    return Batch(inputs, shape.longest, ids, positions, sent_bounds.int(), *others)


def padded(batch: Sequence[Sequence[int] | np.ndarray], pad_id: int, runtime: Runtime) -> dict[str, Tensor]:
    """Pad token sequences on the right, and return Transformers' `input_ids` and `attention_mask` on the device."""
    lengths = np.array([len(ids) for ids in batch])
    filled = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(filled.shape, pad_id, np.int64)
    ids[filled] = np.concatenate(batch)
    input_ids, attention_mask = runtime.send(np.stack([ids, filled]))
    return {"input_ids": input_ids, "attention_mask": attention_mask}


def _grown(size: int, factor: int, needed: float) -> int:
    """Multiply `size` by `factor` until it is at least `needed`, and return it."""
    while size < needed:
        size *= factor
    return size
