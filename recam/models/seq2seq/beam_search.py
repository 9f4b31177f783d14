"""Run a beam search with Pegasus, BART or T5. In fp32 it gives the same tokens as `generate`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recam.core import heartbeat
from recam.models.batcher import Batcher
from recam.models.batching import is_out_of_memory
from recam.models.cuda_graphs import CudaGraphRunner
from recam.models.inputs import Input
from recam.models.seq2seq.beam_cache import BeamCache
from recam.models.seq2seq.beam_config import BeamConfig
from recam.models.seq2seq.beams import Beams, Hypothesis, Phase
from recam.models.seq2seq.encoder_decoder import EncoderDecoder

_CPU_BEAMS = 192  # in one batch: enough that a step's products outweigh reading the weights
_CPU_BYTES = 3 << 30  # Linux would kill the worker, and give it no chance to halve its batch
_GPU_BEAMS = 4096
_STEPS_PER_WAIT = 8
_ORDINARY = Phase(forced=None, last=False)

Passages = Sequence[Sequence[int] | np.ndarray]


@dataclass(frozen=True)
class _Shape:
    """A `_Shape` holds the sizes of one decoding step, which are all that the host decides about it.

    On a GPU they take 4, 2 and 2 values, so there are at most 16 CUDA graphs.
    """

    passages: int
    source_length: int
    steps: int


class BeamSearch:
    """A `BeamSearch` summarizes any number of tokenized passages, in batches that fit the memory."""

    def __init__(self, model: EncoderDecoder, config: BeamConfig, longest_passage: int) -> None:
        self._model, self._config, self._longest = model, config, longest_passage
        self.runtime = model.runtime
        self._workspace: _Workspace | None = None
        self._batch_size = max(1, self._fitting_passages())

    def __call__(self, passages: Passages) -> list[list[int]]:
        """Summarize tokenized passages by beam search, and return each summary's tokens, start and end included."""
        return [best.tokens for best in self.hypotheses(passages)]

    def hypotheses(self, passages: Passages) -> list[Hypothesis]:
        """Search for each passage's best summary, and return its tokens and score.

        A batch that runs out of memory is halved, and so are all later ones.
        """
        found: dict[int, Hypothesis] = {}
        left = sorted(range(len(passages)), key=lambda index: -len(passages[index]))
        while left:
            batch = left[: self._next_size(len(left))]
            try:
                found.update(zip(batch, self._search([passages[index] for index in batch]), strict=True))
                left = left[len(batch) :]
            except (RuntimeError, MemoryError) as error:
                if self._batch_size == 1 or not is_out_of_memory(error):
                    raise
                self._workspace, self._batch_size = None, self._batch_size // 2
        return [found[index] for index in range(len(passages))]

    def _fitting_passages(self) -> int:
        """Estimate how many passages can be searched at once within the device's memory."""
        model, config, runtime = self._model, self._config, self._model.runtime
        cached = 2 * model.layers * model.width * (self._longest + config.max_length * config.beams)
        passage_bytes = cached * runtime.dtype.itemsize + config.beams * model.words * 6  # logits, in bf16 and fp32
        if runtime.on_cpu:
            return min(_CPU_BEAMS // max(config.beams, 4), _CPU_BYTES // passage_bytes)
        return min(_GPU_BEAMS // config.beams, runtime.free_bytes() // 2 // passage_bytes)

    def _next_size(self, left: int) -> int:
        """Return how many of the `left` remaining passages go into the next batch."""
        if not self._model.runtime.tuned_gpu:
            # Batches of like size, since a last one of two passages would take as many steps as a full one.
            return math.ceil(left / math.ceil(left / self._batch_size))
        # Spare places are computed too, so a size that would be a quarter empty gives way to the next smaller.
        sizes = _halvings(self._batch_size, 4)
        return next((size for size in sizes if left >= 0.75 * size), sizes[-1])

    @torch.no_grad()
    def _search(self, batch: Passages) -> list[Hypothesis]:
        runtime = self._model.runtime
        sizes = _halvings(self._batch_size, 4) if runtime.tuned_gpu else range(1, self._batch_size + 1)
        places = _fitting(sizes, len(batch))
        if not self._workspace or self._workspace.passages < places:
            self._workspace = None  # freed before the larger one is made
            self._workspace = _Workspace(self._model, self._config, places, self._longest, sizes)
        longest = max(map(len, batch))
        source_length = _fitting(_halvings(self._longest, 2), longest) if runtime.tuned_gpu else longest
        with runtime.attention_kernels():
            return self._workspace.search(batch, source_length)


class _Workspace:
    """A `_Workspace` holds the memory for searching one batch at a time, and the CUDA graphs that point into it."""

    def __init__(
        self, model: EncoderDecoder, config: BeamConfig, passages: int, source_length: int, sizes: Sequence[int]
    ) -> None:
        """Allocate the key-value cache, the beams and the buffers for a beam search over `passages` passages at once.

        `sizes` are the numbers of passages that a step may run on.
        """
        self._model, self._config, self._sizes, self._fixed_shapes = model, config, sizes, model.runtime.tuned_gpu
        self.passages = passages
        self._cache = BeamCache(model, config, passages, source_length)
        self._beams = Beams(passages, config, model.runtime.device)
        self._log_probabilities = torch.empty(passages, config.beams, model.words, device=model.runtime.device)
        self._graphs: CudaGraphRunner[_Shape] = CudaGraphRunner(model.runtime)
        self._batcher = Batcher(model.runtime, uses_our_layers=True, fixed_shapes=model.takes_fixed_shapes)

    def search(self, batch: Passages, source_length: int) -> list[Hypothesis]:
        config, spare = self._config, _fitting(self._sizes, len(batch)) - len(batch)  # computed, and never read
        self._cache.start([*map(len, batch), *[1] * spare], source_length)
        self._beams.start()
        self._batcher.run([Input(np.asarray(ids), range(0)) for ids in batch], self._cache.keep_sources)

        found: dict[int, Hypothesis] = {}
        running = list(range(len(batch)))
        for length in range(1, config.max_length):
            heartbeat.tick()  # a step that is replayed runs no Python
            steps = _fitting(_halvings(config.max_length, 2), length) if self._fixed_shapes else length
            shape = _Shape(_fitting(self._sizes, len(running)), source_length, steps)
            phase = Phase.after(length, config)
            if phase == _ORDINARY:
                self._graphs(self._step, shape)
            else:
                self._step(shape, phase)
            if phase.last or self._is_time_to_look(length):
                running = self._drop_finished(running, found, length)
                if not running:
                    break
        # A passage is left only if its scores are not finite.
        return [found.get(passage, Hypothesis([], math.nan)) for passage in range(len(batch))]

    def _is_time_to_look(self, length: int) -> bool:
        """True if the search should check for finished passages after this step.

        A check makes the host wait for the device, so with fixed shapes it comes only every few steps.
        """
        is_due = length > _STEPS_PER_WAIT and length % _STEPS_PER_WAIT == 0
        return length >= self._config.min_length and (is_due or not self._fixed_shapes)

    def _step(self, shape: _Shape, phase: Phase = _ORDINARY) -> None:
        """Run the decoder on each beam's newest token, and extend the beams by one token."""
        beams, passages = self._beams, shape.passages
        attends = self._cache.attention(beams.ancestors_BKM[:passages, :, : shape.steps], beams.position)
        newest = beams.tokens_BKM[:passages].index_select(2, beams.position)[..., 0]
        log_probabilities = self._log_probabilities[:passages].copy_(
            self._model.decode(newest, beams.position, *attends)
        )
        beams.advance(torch.log_softmax(log_probabilities, -1, out=log_probabilities), phase)

    def _drop_finished(self, running: list[int], found: dict[int, Hypothesis], steps: int) -> list[int]:
        """Put the finished passages' summaries into `found`, and return the passages that the next step runs on.

        If the unfinished passages fit a smaller batch, the last of them move into the finished ones' places. Otherwise
        all stay where they are.
        """
        results = self._beams.results(len(running))
        found.update((passage, best) for passage, (is_done, best) in zip(running, results, strict=True) if is_done)
        done = [is_done for is_done, _ in results]
        left = done.count(False)
        if left and _fitting(self._sizes, left) == _fitting(self._sizes, len(running)):
            return running
        holes = [place for place in range(left) if done[place]]
        movers = [place for place in range(left, len(running)) if not done[place]]
        states: list[Tensor] = [*self._beams.by_passage, *self._cache.by_passage(steps)]
        for hole, mover in zip(holes, movers, strict=True):
            running[hole] = running[mover]
            for state in states:
                state[hole] = state[mover]
        return running[:left]


def _halvings(largest: int, count: int) -> list[int]:
    """Return `count` sizes: `largest`, half of it, a quarter of it and so on, each rounded up."""
    return [math.ceil(largest / 2**times) for times in range(count)]


def _fitting(sizes: Sequence[int], needed: int) -> int:
    """Return the smallest of `sizes` that is at least `needed`."""
    return min(size for size in sizes if size >= needed)
