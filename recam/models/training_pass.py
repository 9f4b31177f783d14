"""The examples of one forward and backward pass, as tensors on the device.

Shapes: E examples, O options of one, G tokens of an option's gap.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from torch import Tensor

from recam.models.batch import Batch, pack
from recam.models.examples import Choice, Example, Together
from recam.models.runtime import Runtime

Row = Example | Choice | Together

_FEWEST_FIXED = (4, 1, 4)  # examples, options and tokens of a fixed shape


@dataclass(frozen=True)
class TrainingPass:
    batch: Batch
    targets_2EOG: Tensor  # each target's place among the wanted positions, and its class; -1 where there is none
    weights_E: Tensor  # in the pass's loss
    rights_E: Tensor | None  # the right options, if the examples are choices

    @classmethod
    def of(cls, rows: Sequence[Row], scale: float, runtime: Runtime, step: int | None) -> "TrainingPass":
        """Lay out rows of one kind, each of which weighs `scale`. With a `step`, they take one of a few shapes."""
        inputs = [one for row in rows for one in row.inputs]
        by_row = [row.gaps if isinstance(row, Together) else (row,) for row in rows]
        examples = [gap for gaps in by_row for gap in gaps]
        weights = [scale / len(gaps) for gaps in by_row for _ in gaps]
        most_tokens = max(len(option.targets) for example in examples for option in example.options)
        shape = [len(examples), max(len(example.options) for example in examples), most_tokens]
        if step:
            shape = [max(1 << (size - 1).bit_length(), least) for size, least in zip(shape, _FEWEST_FIXED, strict=True)]
        # The spare examples repeat a real one, since the loss of one without options would be NaN.
        spare = shape[0] - len(examples)
        examples, weights = examples + examples[:1] * spare, weights + [0] * spare

        first_wanted = dict(zip(inputs, accumulate((len(one.wanted) for one in inputs), initial=0), strict=False))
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
        """All that the loss reads of a pass in a fixed shape."""
        batch = self.batch
        of_batch = batch.ids_T, batch.positions_T, batch.bounds, batch.wanted_W
        return [one for one in (*of_batch, self.targets_2EOG, self.weights_E, self.rights_E) if one is not None]

    @property
    def shape(self) -> Hashable:
        """A key that is equal for passes that launch the same kernels."""
        return self.batch.longest, *(one.shape for one in self.tensors)
