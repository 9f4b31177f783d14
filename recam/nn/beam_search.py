"""Beam search for Pegasus and BART. In fp32 it gives the tokens that `generate` gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from recam.nn.batching import map_batched
from recam.nn.beam_cache import BeamCache
from recam.nn.beam_rules import Rules
from recam.nn.beams import Beams, Phase
from recam.nn.compiled import Replayed
from recam.nn.seq2seq import Seq2Seq

_CPU_BEAMS = 192  # in one batch: enough that a step's products outweigh reading the weights
_CPU_BYTES = 3 << 30  # Linux would kill the worker, and give it no chance to halve its batch
_GPU_BEAMS = 4096


@dataclass(frozen=True)
class _Shape:
    """All that the host decides about a step."""

    passages: int
    source_length: int
    steps: int
    phase: Phase


class BeamSearch:
    def __init__(self, model: Seq2Seq, rules: Rules, longest_passage: int) -> None:
        self._model, self._rules, self._longest = model, rules, longest_passage
        self._workspace: _Workspace | None = None
        self._batch_size = max(1, self._fitting_passages())

    def __call__(self, passages: Sequence[Sequence[int]]) -> list[list[int]]:
        """Each passage's best summary, with its start and end tokens."""
        # Batches of like size, since a last one of two passages would take as many steps as a full one.
        size = math.ceil(len(passages) / math.ceil(len(passages) / self._batch_size))
        return map_batched(
            self._search, passages, list(map(len, passages)), size * self._longest, shortest=self._longest
        )

    def _fitting_passages(self) -> int:
        model, rules, runtime = self._model, self._rules, self._model.runtime
        cached = 2 * model.layers * model.width * (self._longest + rules.max_length * rules.beams)
        passage_bytes = cached * runtime.dtype.itemsize + rules.beams * model.words * 6  # logits, in bf16 and fp32
        if runtime.on_cpu:
            return min(_CPU_BEAMS // max(rules.beams, 4), _CPU_BYTES // passage_bytes)
        return min(_GPU_BEAMS // rules.beams, runtime.free_bytes() // 2 // passage_bytes)

    @torch.no_grad()
    def _search(self, batch: list[Sequence[int]]) -> list[list[int]]:
        if not self._workspace or self._workspace.passages < len(batch):
            self._workspace = None  # freed before the larger one is made
            self._workspace = _Workspace(self._model, self._rules, len(batch), self._longest)
        # A CUDA graph serves one shape, so there the shapes are rounded up to a few.
        source_length = _rounded_up(max(map(len, batch)), 64 if self._model.runtime.tuned_gpu else 1)
        return self._workspace.search(batch, min(source_length, self._longest))


class _Workspace:
    """The memory of a search, and the graphs that point into it."""

    def __init__(self, model: Seq2Seq, rules: Rules, passages: int, source_length: int) -> None:
        self._model, self._rules, self._graphs = model, rules, model.runtime.tuned_gpu
        self.passages = passages
        self._cache = BeamCache(model, rules, passages, source_length)
        self._beams = Beams(passages, rules, model.runtime.device)
        self._log_probabilities = torch.empty(passages, rules.beams, model.words, device=model.runtime.device)
        self._replayed: Replayed[_Shape] = Replayed(model.runtime)

    def search(self, batch: Sequence[Sequence[int]], source_length: int) -> list[list[int]]:
        lengths = list(map(len, batch))
        spare = self._places(len(batch)) - len(batch)  # they are computed, and never read
        self._cache.start(lengths + [1] * spare, source_length)
        self._beams.start()
        runtime = self._model.runtime
        map_batched(partial(self._encode, batch), range(len(batch)), lengths, runtime.token_budget(), runtime.on_cpu)

        summaries: dict[int, list[int]] = {}
        running = list(range(len(batch)))
        for length in range(1, self._rules.max_length):
            phase = Phase.after(length, self._rules)
            steps = min(_rounded_up(length, 16 if self._graphs else 1), self._rules.max_length)
            self._replayed(self._step, _Shape(self._places(len(running)), source_length, steps, phase))
            # Looking for finished passages makes the host wait, so a GPU is asked only now and then.
            if phase.last or (phase.may_end and (not self._graphs or length % 4 == 0)):
                running = self._drop_finished(running, summaries, length)
                if not running:
                    break
        # A passage is left only if its scores are not finite.
        return [summaries.get(passage, []) for passage in range(len(batch))]

    def _places(self, passages: int) -> int:
        if not self._graphs:
            return passages
        return min(_rounded_up(passages, 1 << max(3, passages.bit_length() - 2)), self.passages)

    @torch.no_grad()
    def _encode(self, batch: Sequence[Sequence[int]], passages: list[int]) -> list[int]:
        chosen = [batch[passage] for passage in passages]
        self._cache.keep_sources(self._model.encode(chosen), passages, list(map(len, chosen)))
        return passages

    def _step(self, shape: _Shape) -> None:
        beams, passages = self._beams, shape.passages
        attends = self._cache.attention(beams.ancestors_BKM[:passages, :, : shape.steps], beams.position)
        newest = beams.tokens_BKM[:passages].index_select(2, beams.position)[..., 0]
        log_probabilities = self._log_probabilities[:passages].copy_(
            self._model.decode(newest, beams.position, *attends)
        )
        beams.advance(torch.log_softmax(log_probabilities, -1, out=log_probabilities), shape.phase)

    def _drop_finished(self, running: list[int], summaries: dict[int, list[int]], steps: int) -> list[int]:
        """Fill their places with the last of the others, so that the running ones stay together."""
        done = self._beams.done_B[: len(running)].tolist()
        if not any(done):
            return running
        for passage, is_done, tokens in zip(running, done, self._beams.best_BM[: len(running)].tolist(), strict=True):
            if is_done:
                summaries[passage] = [token for token in tokens if token >= 0]
        left = done.count(False)
        holes = [place for place in range(left) if done[place]]
        movers = [place for place in range(left, len(running)) if not done[place]]
        states: list[Tensor] = [*self._beams.by_passage, *self._cache.by_passage(steps)]
        for hole, mover in zip(holes, movers, strict=True):
            running[hole] = running[mover]
            for state in states:
                state[hole] = state[mover]
        return running[:left]


def _rounded_up(number: int, unit: int) -> int:
    return number + -number % unit
