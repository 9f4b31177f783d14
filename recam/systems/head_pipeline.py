"""Run and train a system's own small network on top of a frozen encoder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from recam.core.errors import UsageError
from recam.core.formats import Recipe
from recam.core.records import chunks
from recam.models.batch import pack
from recam.models.cache_backend import CacheBackend
from recam.models.inputs import Input, Output
from recam.models.model import Model
from recam.models.trainable import TrainableModel
from recam.models.vectors import embed
from recam.systems.head import HeadProcessor, Network, by_question
from recam.systems.pipeline import Pipeline
from recam.systems.processor import EncodedQuestion
from recam.systems.scoring_pipeline import Summarize

HEAD_FILE = "model-head.safetensors"
_ROWS_AT_ONCE = 32

VectorCaches = Callable[[str], CacheBackend[np.ndarray]]  # by the encoder's identity


class Head(TrainableModel):
    """A `Head` lets the training loop train a small network, with encoded questions as its examples.

    It is saved beside a copy of the frozen encoder, so that its folder needs no other.
    """

    def __init__(self, network: Network, encoder: Model) -> None:
        self.runtime, self._encoder = encoder.runtime, encoder
        self.network = network.to(self.runtime.device).eval()

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return dict(self.network.named_parameters())

    def optimizer(self, recipe: Recipe) -> torch.optim.Optimizer:
        return self.network.optimizer(recipe.learning_rate)

    def losses(self, examples: Sequence[Any]) -> Iterator[Tensor]:
        return (self.network.loss(self.network(encodings), encodings) for encodings in chunks(examples, _ROWS_AT_ONCE))

    def set_dropout(self, on: bool) -> None:
        self.network.train(on)

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        self._encoder.save({}, folder)
        save_file({name: weight.detach().cpu().contiguous() for name, weight in weights.items()}, folder / HEAD_FILE)

    def load(self, folder: Path) -> dict[str, Tensor]:
        return load_file(folder / HEAD_FILE)


class HeadPipeline(Pipeline):
    """A `HeadPipeline` is a stage that answers with its own small network, from a frozen encoder's vectors."""

    processor: HeadProcessor
    trainable: Head

    def __init__(
        self, processor: HeadProcessor, model: Model, summarize: Summarize, caches: VectorCaches | None
    ) -> None:
        super().__init__(processor, model, summarize)
        self._cache = caches(model.identity) if caches and model.identity else None
        self.trainable = Head(processor.network(model.embeddings, model.runtime), model)
        if not processor.recipe:
            try:
                self.trainable.network.load_state_dict(self.trainable.load(model.folder))
            except (OSError, RuntimeError, SafetensorError) as error:
                name = processor.spec.name
                raise UsageError(
                    f"{model.folder} holds no head for {name}. Make one with `recam train {name}`."
                ) from error

    def prepare(self, encodings: Sequence[EncodedQuestion]) -> list[EncodedQuestion]:
        """Return the tokenized questions with the frozen encoder's vectors attached.

        Vectors that the cache lacks are computed and saved to it.
        """
        inputs = [self.processor.inputs(encoding) if encoding.vectors is None else [] for encoding in encodings]
        if not any(inputs):
            return list(encodings)
        vectors = iter(embed(self.runner, list(chain.from_iterable(inputs)), self._cache))
        prepared = []
        for encoding, question_inputs in zip(encodings, inputs, strict=True):
            if question_inputs:
                stacked = np.stack(list(islice(vectors, len(question_inputs))))
                encoding = replace(encoding, vectors=torch.from_numpy(stacked))
            prepared.append(encoding)
        return prepared

    def loss(self, encoding: EncodedQuestion) -> Tensor:
        # The vectors are computed afresh, since cached ones have no gradient.
        vectors = [
            self.model.layers.hidden_states(pack([sequence], self.model.runtime)).mean(0)
            for sequence in self.processor.inputs(encoding)
        ]
        if vectors:
            encoding = replace(encoding, vectors=torch.stack(vectors))
        return super().loss(encoding)

    def _run(self, encodings: Sequence[EncodedQuestion], inputs: Sequence[list[Input]]) -> list[list[Output]]:
        """Run the small trained network on the frozen encoder's vectors, and return each question's option logits.

        A question has one output for each window of its context.
        """
        outputs: list[Output] = []
        windows = self.prepare([window for encoding in encodings for window in encoding.by_window()])
        for chunk in chunks(windows, _ROWS_AT_ONCE):
            with self.model.runtime.model_lock, torch.no_grad():
                logits = self.trainable.network(chunk).cpu()
            outputs += [Output(option_logits.tolist(), []) for option_logits in by_question(logits, chunk)]
        in_order = iter(outputs)
        return [list(islice(in_order, 1 + len(encoding.later_windows))) for encoding in encodings]
