"""Lay out the examples of one forward and backward pass as tensors on the device.

Shapes: E examples, O options of one, G tokens of an option's gap.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from torch import Tensor

from recam.models.batch import Batch, pack
from recam.models.examples import Choice, Example, MultiGapExample
from recam.models.runtime import Runtime

Row = Example | Choice | MultiGapExample

_FEWEST_FIXED = (4, 1, 4)  # examples, options and tokens of a fixed shape


@dataclass(frozen=True)
class TrainingPass:
    """A `TrainingPass` holds the inputs, targets and loss weights of one forward and backward pass, on the device."""

    batch: Batch
    targets_2EOG: Tensor  # each target's place among the wanted positions, and its class; -1 where there is none
    weights_E: Tensor  # each example's weight in the pass's loss
    rights_E: Tensor | None  # the right options, if the examples are choices

    @classmethod
    def of(cls, rows: Sequence[Row], scale: float, runtime: Runtime, step: int | None) -> "TrainingPass":
        """Pack training examples of one kind into device tensors for one forward and backward pass.

        Each row has the weight `scale` in the loss. With a `step`, the pass is filled up to one of a few fixed shapes.
        """
        inputs = [sequence for row in rows for sequence in row.inputs]
        by_row = [row.gaps if isinstance(row, MultiGapExample) else (row,) for row in rows]
        examples = [gap for gaps in by_row for gap in gaps]
        weights = [scale / len(gaps) for gaps in by_row for _ in gaps]
        most_tokens = max(len(option.targets) for example in examples for option in example.options)
        shape = [len(examples), max(len(example.options) for example in examples), most_tokens]
        if step:
            shape = [max(1 << (size - 1).bit_length(), least) for size, least in zip(shape, _FEWEST_FIXED, strict=True)]
        # The spare examples repeat a real one, since the loss of one without options would be NaN.
        spare = shape[0] - len(examples)
        examples, weights = examples + examples[:1] * spare, weights + [0] * spare

        first_wanted = dict(
            zip(inputs, accumulate((len(sequence.wanted) for sequence in inputs), initial=0), strict=False)
        )
        targets = np.full((2, *shape), -1)
        for number, example in enumerate(examples):
            for nth, option in enumerate(example.options):
                wanted = first_wanted[option.input] + option.first + np.arange(len(option.targets))
                targets[:, number, nth, : len(wanted)] = wanted, option.targets
        rights = [example.right for example in examples if isinstance(example, Choice)]
        return cls(
            pack(inputs, runtime, step),
            runtime.send(targets),
            runtime.send(np.array(weights, np.float32)),
            runtime.send(np.array(rights)) if rights else None,
        )

    @property
    def tensors(self) -> list[Tensor]:
        """Return every input, target and weight tensor that the loss reads from this fixed-shape training batch."""
        batch = self.batch
        inputs = batch.ids_T, batch.positions_T, batch.bounds, batch.wanted_W
        return [tensor for tensor in (*inputs, self.targets_2EOG, self.weights_E, self.rights_E) if tensor is not None]

    @property
    def shape(self) -> Hashable:
        """Return a key that is equal for passes that launch the same kernels, and so can share a CUDA graph."""
        return self.batch.longest, *(tensor.shape for tensor in self.tensors)
