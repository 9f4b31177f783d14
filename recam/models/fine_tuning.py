"""Compute a model's training losses and gradients, in as few passes as the memory allows.

Nothing here waits for the device. Shapes: E examples, O options of one, G tokens of an option's gap, V classes.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from recam.core.formats import Recipe
from recam.core.records import group_by
from recam.models.batching import token_batches
from recam.models.cuda_graphs import CudaGraphRunner
from recam.models.model import Model
from recam.models.trainable import TrainableModel
from recam.models.training_pass import Row, TrainingPass

_SHAPE_STEP = 1024  # in tokens: fine enough that under a twentieth of 32 rows' pass is filler, on average
_MOST_GRAPHED_TOKENS = 8192  # a larger pass computes for as long as its kernels take to launch
_GRAPHED_SHARE = 1 / 4  # of the token budget, since the graphs keep their memory beside that of other passes
_CPU_BYTES = 2 << 30  # Linux would kill the worker, and give it no chance to halve its pass
_USABLE = 0.85  # of a GPU's memory; the rest is CUDA's own, and lost between tensors
_BYTES_PER_WEIGHT = 18  # itself, its gradient and Adam's two moments in fp32, and its rounded copy
_FROZEN_BYTES = 3 << 29  # a large model, were none of it trained


class FineTuning(TrainableModel):
    """A `FineTuning` computes the losses and gradients with which a pretrained model's own weights are trained."""

    def __init__(self, model: Model, recipe: Recipe, word_of: Callable[[int], str]) -> None:
        self._model, self._recipe, self._word_of, self.runtime = model, recipe, word_of, model.runtime
        self._fixed_shapes = model.uses_our_layers and model.runtime.has_flash_attention
        self._padded = not model.uses_our_layers or (model.runtime.tuned_gpu and not self._fixed_shapes)
        self.token_budget = self._fitting_tokens()
        self._last_pass: list[int] = []  # the lengths of the latest pass's examples
        self._last_loss, self._dropout = torch.zeros((), device=self.runtime.device), False
        self._graphs: CudaGraphRunner[Hashable] = CudaGraphRunner(self.runtime)
        self._recorded: dict[Hashable, TrainingPass] = {}  # the graphs' inputs

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return self._model.trained_weights

    def optimizer(self, recipe: Recipe) -> torch.optim.Optimizer:
        def decay_of(weight: nn.Parameter) -> float:
            return recipe.weight_decay if weight.ndim > 1 else 0.0  # biases and norms do not decay

        by_decay = group_by(self.trained_weights().values(), decay_of)
        groups = [{"params": weights, "weight_decay": decay} for decay, weights in by_decay.items()]
        return torch.optim.AdamW(groups, recipe.learning_rate, fused=True)

    def losses(self, examples: Sequence[Row]) -> Iterator[Tensor]:
        return (self._loss(self._build_pass(rows)) for rows in self._divide_into_passes(examples))

    def add_gradients(self, examples: Sequence[Row], scale: float, before_last: Callable[[], None]) -> Iterator[Tensor]:
        most_graphed = min(_MOST_GRAPHED_TOKENS, _GRAPHED_SHARE * self.token_budget)
        groups = self._divide_into_passes(examples)
        for rows in groups:
            training_pass = self._build_pass(rows, scale)
            if self._fixed_shapes and len(training_pass.batch.ids_T) <= most_graphed:
                self._replay(training_pass)
            else:
                if rows is groups[-1]:
                    before_last()
                self._backward(training_pass)
            yield self._last_loss

    def use_less_memory(self) -> bool:
        self.token_budget = sum(self._last_pass) * 2 // 3
        self._graphs = CudaGraphRunner(self.runtime)  # which frees the old graphs' memory
        return len(self._last_pass) > 1

    def set_dropout(self, on: bool) -> None:
        self._dropout = on
        self._model.layers.set_dropout(on)

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        self._model.save(weights, folder)

    def load(self, folder: Path) -> dict[str, Tensor]:
        return self._model.weights_in(folder)

    def _divide_into_passes(self, examples: Sequence[Row]) -> list[list[Row]]:
        batches = token_batches(list(map(_size, examples)), self.token_budget, self._padded)
        return [[examples[index] for index in indices] for indices in batches]

    def _build_pass(self, rows: Sequence[Row], scale: float = 1) -> TrainingPass:
        self._last_pass = list(map(_size, rows))
        return TrainingPass.of(rows, scale, self.runtime, _SHAPE_STEP if self._fixed_shapes else None)

    def _backward(self, training_pass: TrainingPass) -> None:
        loss = self._loss(training_pass)
        loss.backward()
        self._last_loss.copy_(loss.detach())

    def _replay(self, training_pass: TrainingPass) -> None:
        """Run a forward and backward pass as a CUDA graph, after copying its tensors into the graph's inputs."""
        shape = self._dropout, training_pass.shape
        recorded = self._recorded.setdefault(shape, training_pass)
        for target, source in zip(recorded.tensors, training_pass.tensors, strict=True):
            target.copy_(source)
        self._graphs(lambda _: self._backward(recorded), shape, size=len(recorded.batch.ids_T))

    def _loss(self, training_pass: TrainingPass) -> Tensor:
        """Run the model on one packed batch of training examples, and return the weighted sum of their losses."""
        log_scores = self._model.log_scores(training_pass.batch)
        rows_EOG, classes_EOG = training_pass.targets_2EOG
        places_EOG = torch.where(rows_EOG < 0, -1, rows_EOG * log_scores.shape[1] + classes_EOG)
        return (self._example_losses(log_scores, places_EOG, training_pass.rights_E) * training_pass.weights_E).sum()

    def _example_losses(self, log_scores: Tensor, places_EOG: Tensor, rights_E: Tensor | None) -> Tensor:
        """Compute each training example's loss from the model's log-scores.

        That is minus the mean log-score of its targets or, with `rights_E`, the cross-entropy of the right option among
        its rivals. `places_EOG` index the flattened scores, and are -1 where there is no target.
        """
        shape = places_EOG.shape
        picked_EOG = log_scores.flatten().gather(0, places_EOG.clamp(min=0).flatten()).view(shape)
        counts_EO = (places_EOG >= 0).sum(-1)
        scores_EO = picked_EOG.masked_fill(places_EOG < 0, 0).sum(-1) / counts_EO.clamp(min=1)
        if rights_E is None:
            return -scores_EO[:, 0]
        absent_EO = counts_EO == 0
        rivals = [scores_EO.masked_fill(absent_EO, -math.inf)]
        if self._recipe.hard_negatives:
            rivals.append(self._hard_negatives(log_scores, places_EOG[..., 0], counts_EO))
        among_rivals_EO = torch.cat(rivals, 1).log_softmax(1)[:, : shape[1]]
        loss = -among_rivals_EO.gather(1, rights_E[:, None])[:, 0]
        if smoothing := self._recipe.label_smoothing:
            # The smoothing of cross_entropy would give the padding and the hard negatives a share too.
            uniform_loss = -(among_rivals_EO.masked_fill(absent_EO, 0).sum(1) / (~absent_EO).sum(1))
            return torch.lerp(loss, uniform_loss, smoothing)
        return loss

    def _hard_negatives(self, log_scores: Tensor, firsts_EO: Tensor, counts_EO: Tensor) -> Tensor:
        """Return hard negatives for each training example: the scores of the likeliest words that begin no option.

        They are taken at the first mask of the example's shortest option.
        """
        classes, absent_EO, words_V = log_scores.shape[1], counts_EO == 0, self._word_numbers
        shortest_E1 = firsts_EO.gather(1, counts_EO.masked_fill(absent_EO, classes).argmin(1, keepdim=True))
        scores_EV = log_scores.index_select(0, shortest_E1[:, 0] // classes)
        taken_EO = words_V[torch.where(absent_EO, shortest_E1, firsts_EO) % classes]
        is_taken_EV = torch.zeros_like(scores_EV, dtype=torch.bool).scatter(1, taken_EO, True)[:, words_V]
        return scores_EV.masked_fill(is_taken_EV | (words_V == 0), -math.inf).topk(self._recipe.hard_negatives).values

    @cached_property
    def _word_numbers(self) -> Tensor:
        """Return a number for each token of the vocabulary, which is equal for tokens that spell the same word.

        Letter case and a leading space make no difference. A token that is no word gets 0.
        """
        numbers = {"": 0}
        words = map(self._word_of, range(self._model.config.vocab_size))
        return self.runtime.send(np.array([numbers.setdefault(word.casefold(), len(numbers)) for word in words]))

    def _fitting_tokens(self) -> int:
        """Estimate how many tokens one training pass can hold within the device's memory.

        The estimate starts from all of the memory and not from what is free, so that a resumed run divides its steps
        alike.
        """
        config, runtime, weights = self._model.config, self.runtime, self.trained_weights()
        trained = sum(weight.numel() for weight in weights.values())
        embeddings = self._model.embeddings.weight
        in_embeddings = embeddings.numel() if embeddings.requires_grad else 0
        # A layer of width H has 12 H² weights. For each token it keeps 14 H numbers, and 10 H bytes of sums and masks.
        layers = max(1, (trained - in_embeddings) / (12 * config.hidden_size**2))
        token_bytes = layers * config.hidden_size * (14 * runtime.dtype.itemsize + 10)
        if runtime.on_cpu:
            return int(np.clip(_CPU_BYTES / token_bytes, 1024, 4096))
        room = _USABLE * runtime.total_bytes() - _BYTES_PER_WEIGHT * trained - _FROZEN_BYTES
        return int(np.clip(room / token_bytes // _SHAPE_STEP, 1, 128)) * _SHAPE_STEP


def _size(row: Row) -> int:
    return sum(sequence.size for sequence in row.inputs)
