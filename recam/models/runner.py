"""Run a model over any number of inputs. This module owns the device, and knows nothing of questions or systems."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from recam.models.batch import Batch
from recam.models.batcher import Batcher
from recam.models.inputs import Input, Output
from recam.models.model import Model


class Runner:
    """A `Runner` runs a model on inputs in batches, and brings the results back to the host.

    Results stay on the device until the last batch is queued, and then come back in one copy.
    """

    def __init__(self, model: Model) -> None:
        self._model, self.batcher = model, Batcher(model.runtime, model.uses_our_layers)

    def scores(self, inputs: Sequence[Input], top: int = 0) -> list[Output]:
        """Run the model on the inputs in batches, and return for each the log-scores of the classes that it asks about.

        Each output also has the `top` likeliest classes at every position whose output the input wants.
        """

        def compute(batch: Batch, _: list[int]) -> list[Tensor]:
            log_scores = self._model.log_scores(batch)
            likeliest = log_scores.topk(min(top, log_scores.shape[1])).indices
            return [log_scores[batch.pick_rows_P, batch.pick_classes_P], likeliest.float()]

        outputs: dict[int, Output] = {}
        for indices, (picked, likeliest) in self._run(inputs, compute):
            scores, classes = iter(picked.tolist()), iter(likeliest.astype(int).tolist())
            for index in indices:
                picks, wanted = len(inputs[index].picks), len(inputs[index].wanted)
                outputs[index] = Output(list(islice(scores, picks)), list(islice(classes, wanted)))
        return [outputs[index] for index in range(len(inputs))]

    def vectors(self, inputs: Sequence[Input]) -> list[np.ndarray]:
        """Run the encoder, and return for each input the mean of its last hidden states at the wanted positions."""
        vectors: dict[int, np.ndarray] = {}
        for indices, [states] in self._run(inputs, lambda batch, _: [self._model.layers.hidden_states(batch)]):
            by_input = np.split(states, np.cumsum([len(inputs[index].wanted) for index in indices]))
            vectors.update(
                (index, input_states.mean(0)) for index, input_states in zip(indices, by_input, strict=False)
            )
        return [vectors[index] for index in range(len(inputs))]

    def _run(
        self, inputs: Sequence[Input], compute: Callable[[Batch, list[int]], list[Tensor]]
    ) -> list[tuple[list[int], list[np.ndarray]]]:
        """Call `compute` on each batch, and return each batch's input indices with its results as host arrays."""
        if not inputs:
            return []
        with self._model.runtime.model_lock:
            results = self.batcher.run(inputs, compute)
            tensors = [tensor for _, computed in results for tensor in computed]
            flat = self._model.runtime.receive(torch.cat([tensor.flatten() for tensor in tensors]))
        parts = iter(flat.split([tensor.numel() for tensor in tensors]))
        return [
            (indices, [next(parts).view(tensor.shape).numpy() for tensor in computed]) for indices, computed in results
        ]
