"""Measure the CPU time that scoring spends outside the model, which is what can leave a GPU idle."""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoTokenizer

from recam.core.agreement import SHORT
from recam.core.formats import ANY_SUBTASK, ScoreSettings, SystemSpec
from recam.core.records import Question
from recam.experiments.bench.ours import local_scorer
from recam.experiments.bench.timing import RowFunction, Rows, Timing
from recam.inference.fast import answer_fast, shortened, try_all_steps
from recam.inputs.columns import QUESTIONS
from recam.inputs.slices import Slice, SliceReader
from recam.inputs.survey import open_checked
from recam.models.batch import Batch
from recam.models.pretrained import set_transformers_verbosity
from recam.models.runner import Runner
from recam.models.runtime import Runtime
from recam.outputs.predictions import scored, write_slice
from recam.storage import files
from recam.systems.chain import Scorer

_CLASSES = 8
_GPU_BATCH_TOKENS = 1 << 16
_CLIMBING_SHARE = 0.2  # of the rows go on from the short step to the exact pass


class _NoLayers:
    """`_NoLayers` stands in for a model's layers, and returns made-up logits at no cost.

    Even a tiny model's attention and head would cost a CPU as much as tokenizing does.
    """

    def __init__(self, fill: Callable[[int, int], Tensor]) -> None:
        self._fill = fill

    def logits(self, batch: Batch) -> Tensor:
        batch.pick_classes_P.copy_(torch.arange(len(batch.pick_classes_P)) % _CLASSES)
        return self._fill(len(batch.wanted_W), _CLASSES)


def scoring_without_layers(system: SystemSpec) -> RowFunction:
    """Return a function that scores rows without any forward pass.

    It tokenizes them, packs them into batches as large as a GPU's, and decodes made-up logits.
    """
    scorer = _without_layers(system, torch.zeros)
    return lambda rows: scorer.answer(system, rows)


def tokenizing(folder: Path) -> RowFunction:
    """Return a function that only tokenizes the rows' passages, with the Rust tokenizer of the model in `folder`."""
    backend = Tokenizer.from_str(AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    return lambda rows: backend.encode_batch_fast([row.passage for row in rows], add_special_tokens=False)


class FastHost:
    """A `FastHost` does all that a worker does for a slice with --fast, except the forward passes."""

    def __init__(self, system: SystemSpec, practice: Rows) -> None:
        self._scorer = _without_layers(system, torch.randn)  # so that margins differ, and some rows climb
        self._settings = ScoreSettings(systems={ANY_SUBTASK: system}, subtask=None, precision="auto")
        trials = try_all_steps(self._settings, practice, self._scorer)
        margins = [trial.readings[SHORT].margin for trial in trials]
        self._thresholds = {SHORT: float(np.quantile(margins, _CLIMBING_SHARE))}

    def score(self, shard: str) -> int:
        """Score a JSON Lines file with made-up logits in place of a model, and return its number of rows.

        The results are written to a Parquet file beside it. This is all the work of --fast except the forward passes.
        """
        file = files.stat(shard)
        assert file
        reader = open_checked(file, QUESTIONS)
        index = reader.index()
        whole = Slice(reader, 0, 1, 0, index.rows, index.span(0, index.rows), file.size)
        rows, _ = SliceReader().read_piece(whole, None)
        questions = [row for row in rows if isinstance(row, Question)]
        outcomes = answer_fast(self._settings, questions, self._scorer, self._thresholds)
        results = [scored(row, outcome, {"run": "bench"}) for row, outcome in zip(questions, outcomes, strict=True)]
        write_slice(f"{shard}.parquet", results)
        return len(results)


_in_this_process: list[FastHost] = []


class FastHostPool:
    """A `FastHostPool` divides rows among single-threaded processes that each run a `FastHost`, and times them."""

    def __init__(self, pool: ProcessPoolExecutor, processes: int) -> None:
        self._pool, self._processes = pool, processes

    def __call__(self, rows: Rows) -> Timing:
        with tempfile.TemporaryDirectory(prefix="recam-") as scratch:
            shards = [f"{scratch}/{number}.jsonl" for number in range(self._processes)]
            for number, shard in enumerate(shards):
                Path(shard).write_text("".join(map(_json_line, rows[number :: self._processes])), "utf-8")
            started = time.perf_counter()
            done = sum(self._pool.map(_score, shards))
            return Timing(time.perf_counter() - started, [None] * done)


@contextmanager
def fast_hosts(system: SystemSpec, practice: Rows, processes: int) -> Iterator[FastHostPool]:
    """Yield a pool of new processes that time --fast scoring without its model, and end them after the block."""
    context = multiprocessing.get_context("spawn")
    arguments = (system, practice, context.Barrier(processes))
    with ProcessPoolExecutor(processes, context, _start, arguments) as pool:
        yield FastHostPool(pool, processes)


def _start(system: SystemSpec, practice: Rows, all_started: Any) -> None:
    """Set up a benchmark's child process to score on one thread with no model, and wait until the others are ready."""
    os.environ["RAYON_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    set_transformers_verbosity(verbose=False)
    _in_this_process.append(FastHost(system, practice))
    all_started.wait()


def _score(shard: str) -> int:
    return _in_this_process[0].score(shard)


def _without_layers(system: SystemSpec, fill: Callable[[int, int], Tensor]) -> Scorer:
    """Return a scorer whose model layers are replaced by `fill`, which makes up logits at no cost.

    That holds both for a system's first stage and for the shortened copy of it that --fast runs.
    """
    scorer = local_scorer(Runtime.choose(False, "fp32"))
    layers: Any = _NoLayers(fill)
    for stage in (scorer.stage(system.stages[0], None), scorer.stage(shortened(system).stages[0], None, int8=True)):
        stage.runner = Runner(replace(stage.model, layers=layers))
        stage.runner.batcher.token_budget = _GPU_BATCH_TOKENS
    return scorer


def _json_line(row: Question) -> str:
    return json.dumps({"article": row.passage, "question": row.text, "options": row.options, "label": row.label}) + "\n"
