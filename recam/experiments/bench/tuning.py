"""Find the settings that suit Transformers on this machine, by a short search on practice rows."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from recam.core.errors import first_line
from recam.experiments.bench.peers import Plain, PlainMlm, PlainSummarizer, PlainTraining
from recam.experiments.bench.timing import Rows, fastest, release_memory
from recam.models.batching import is_out_of_memory
from recam.models.runtime import Runtime

Peer = TypeVar("Peer", bound=Plain)

CPU_BATCH = 4
CPU_LEAST_FILL = 7 / 8  # there a padded token costs as much as a real one
_GPU_MLM_BATCHES, _GPU_MLM_ROWS = (64, 128), 1024
_GPU_SUMMARY_BATCHES = (16, 32, 64, 128)

log = logging.getLogger(__name__)


def typical(practice: Rows) -> Rows:
    """Return a CPU-sized batch made of copies of the row with the median passage length, for timing trials.

    Its rows are all of one length, as those of a sorted batch would be.
    """
    return [sorted(practice, key=lambda row: len(row.passage))[len(practice) // 2]] * CPU_BATCH


def best_mlm(folder: Path, runtime: Runtime, practice: Rows, may_compile: bool) -> PlainMlm:
    """Return Transformers' masked LM with the batch size, attention and compilation that are fastest here."""
    if runtime.on_cpu:
        first = PlainMlm(folder, runtime.device, runtime.dtype, least_fill=CPU_LEAST_FILL)
        rows = typical(practice)
        first = _best_attention(first, rows[:2])
        best, seconds = fastest(map(first.resized, (1, CPU_BATCH)), rows, rows[:1])
    else:
        first = PlainMlm(folder, runtime.device, runtime.dtype, few_shapes=True)
        rows = practice[:_GPU_MLM_ROWS]
        best, seconds = fastest(map(first.resized, _up_to(_GPU_MLM_BATCHES, rows)), rows, rows)
    if may_compile:
        _compile_if_faster(best, rows, seconds)
    return best


def best_summarizer(folder: Path, runtime: Runtime, practice: Rows) -> PlainSummarizer:
    """Return Transformers' summarizer with the fastest attention on a CPU, or the fastest batch size on a GPU."""
    first = PlainSummarizer(folder, runtime.device, runtime.dtype, CPU_BATCH)
    if runtime.on_cpu:  # trying batch sizes would take minutes
        return _best_attention(first, typical(practice)[:2])
    rows = practice[: max(_GPU_SUMMARY_BATCHES)]
    return fastest(map(first.resized, _up_to(_GPU_SUMMARY_BATCHES, rows)), rows, rows[:1])[0]


def fit_into_memory(training: PlainTraining, batch: Rows) -> None:
    """Halve the training loop's pass size until two steps on `batch` fit the memory.

    It takes two, since only the second has the optimizer's state beside it.
    """
    while True:
        try:
            training(batch)
            training(batch)
            return
        except RuntimeError as error:
            if training.pass_size == 1 or not is_out_of_memory(error):
                raise
        training.pass_size //= 2
        release_memory()  # outside the handler, whose traceback still holds the tensors


def _up_to(sizes: tuple[int, ...], rows: Rows) -> list[int]:
    """Return the batch sizes that the rows can fill, or the number of rows if they fill none."""
    return [size for size in sizes if size <= len(rows)] or [len(rows)]


def _best_attention(peer: Peer, rows: Rows) -> Peer:
    """Time a Transformers baseline with fused and with eager attention, and return the faster variant.

    Only in bf16 does torch's fused kernel lose on some CPUs, so fp32 is not tried.
    """
    if peer.dtype is torch.float32:
        return peer
    return fastest((peer, replace(peer, attention="eager")), rows, rows[:1])[0]


def _compile_if_faster(peer: PlainMlm, rows: Rows, eager_seconds: float) -> None:
    """Apply `torch.compile` to a baseline model's layers, and undo that if it fails or is no faster.

    It must beat `eager_seconds` on the rows.
    """
    peer.set_compiled(True)
    try:
        if fastest([peer], rows, rows)[1] < eager_seconds:
            # A batch of one, a full one and a padded one each have a graph, and none may be compiled on the clock.
            [ids] = peer.encode(peer.texts(rows[:1]), 64)
            for batch in ([ids], [ids, ids], [ids, ids[:-1]]):
                peer.gap_logits(batch)
            return
    except Exception as error:  # as where there is no C compiler; the compilers' errors share no base class
        log.warning("Transformers goes on without compilation: %s.", first_line(error))
    peer.set_compiled(False)
