"""The pipeline of a system whose own small network runs, and is trained, on top of a frozen encoder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from recam.core.errors import UsageError
from recam.models.batch import pack
from recam.models.cache_backend import Shelf
from recam.models.inputs import Input, Output
from recam.models.model import Model
from recam.models.trainable import Learner
from recam.models.vectors import embed
from recam.systems.head import Headed, Network, by_reading
from recam.systems.pipeline import Pipeline, Summarize
from recam.systems.processor import Reading

HEAD_FILE = "model-head.safetensors"
_ROWS_AT_ONCE = 32

VectorShelves = Callable[[str], Shelf[np.ndarray]]  # by the encoder's identity


class Head(Learner):
    """Its examples are readings. It is saved beside a copy of the encoder, so that the folder needs no other."""

    def __init__(self, network: Network, encoder: Model) -> None:
        self.runtime, self._encoder = encoder.runtime, encoder
        self.network = network.to(self.runtime.device).eval()

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return dict(self.network.named_parameters())

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return self.network.optimizer(learning_rate)

    def losses(self, examples: Sequence[Any]) -> Iterator[Tensor]:
        return (self.network.loss(self.network(readings), readings) for readings in _chunks(examples))

    def set_dropout(self, on: bool) -> None:
        self.network.train(on)

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        self._encoder.save({}, folder)
        save_file({name: weight.detach().cpu().contiguous() for name, weight in weights.items()}, folder / HEAD_FILE)


class HeadPipeline(Pipeline):
    processor: Headed
    learner: Head

    def __init__(self, processor: Headed, model: Model, summarize: Summarize, shelves: VectorShelves | None) -> None:
        super().__init__(processor, model, summarize)
        self._shelf = shelves(model.identity) if shelves and model.identity else None
        self.learner = Head(processor.network(model.embeddings, model.runtime), model)
        if not processor.recipe:
            try:
                self.learner.network.load_state_dict(load_file(model.folder / HEAD_FILE))
            except (OSError, RuntimeError, SafetensorError) as error:
                name = processor.name
                raise UsageError(
                    f"{model.folder} holds no head for {name}. Make one with `recam train {name}`."
                ) from error

    def prepare(self, readings: Sequence[Reading]) -> list[Reading]:
        inputs = [self.processor.inputs(reading) if reading.vectors is None else [] for reading in readings]
        if not any(inputs):
            return list(readings)
        vectors = iter(embed(self.runner, [one for own in inputs for one in own], self._shelf))
        return [
            replace(reading, vectors=torch.from_numpy(np.stack(list(islice(vectors, len(own)))))) if own else reading
            for reading, own in zip(readings, inputs, strict=True)
        ]

    def loss(self, reading: Reading) -> Tensor:
        states = [
            self.model.layers.hidden_states(pack([one], self.model.runtime)) for one in self.processor.inputs(reading)
        ]
        return super().loss(
            replace(reading, vectors=torch.stack([own.mean(0) for own in states])) if states else reading
        )

    def _run(self, readings: Sequence[Reading], encode: Callable[[Reading], list[Input]]) -> list[list[Output]]:
        """An output for each window, with the network's logit for each option."""
        outputs: list[Output] = []
        for chunk in _chunks(self.prepare([window for reading in readings for window in reading.by_window()])):
            with self.model.runtime.model_lock, torch.no_grad():
                logits = self.learner.network(chunk).cpu()
            outputs += [Output(own.tolist(), []) for own in by_reading(logits, chunk)]
        in_order = iter(outputs)
        return [list(islice(in_order, 1 + len(reading.later_windows))) for reading in readings]


def _chunks(readings: Sequence[Reading]) -> list[Sequence[Reading]]:
    return [readings[start : start + _ROWS_AT_ONCE] for start in range(0, len(readings), _ROWS_AT_ONCE)]
