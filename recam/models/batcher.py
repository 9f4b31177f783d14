"""Feed a device with batches of inputs."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from recam.models.batch import Batch, pack
from recam.models.batching import even_batches, run_batches, token_batches
from recam.models.inputs import Input
from recam.models.runtime import Runtime

Result = TypeVar("Result")

_SIZES = 8  # of fixed shapes, evenly spaced up to the budget


class Batcher:
    """A `Batcher` divides inputs into batches that suit the layers and the device, and runs a function on each.

    It sends each batch without waiting for the one before.
    """

    def __init__(self, runtime: Runtime, uses_our_layers: bool, fixed_shapes: bool = True) -> None:
        self._runtime, self.token_budget = runtime, runtime.token_budget()
        self._fixed_shapes = uses_our_layers and fixed_shapes and runtime.has_flash_attention
        # Transformers' pass is hooked, so two cannot run at once.
        self._side_by_side = uses_our_layers and runtime.on_cpu and not runtime.tuned_gpu

    def run(
        self, inputs: Sequence[Input], function: Callable[[Batch, list[int]], Result]
    ) -> list[tuple[list[int], Result]]:
        """Call `function` on each batch of the inputs, without gradients, and return each batch's indices and result.

        `function` gets the packed batch, and the indices of its inputs.
        """
        lengths = [sequence.size for sequence in inputs]
        step = max(1, self.token_budget // _SIZES)

        @torch.no_grad()
        def run_batch(indices: list[int]) -> Result:
            chosen = [inputs[index] for index in indices]
            return function(pack(chosen, self._runtime, step if self._fixed_shapes else None), indices)

        if self._side_by_side:
            batches = even_batches(lengths, self.token_budget, torch.get_num_threads())
        else:
            batches = token_batches(lengths, self.token_budget, padded=not self._fixed_shapes)
        return run_batches(run_batch, batches, lengths, self._side_by_side)
