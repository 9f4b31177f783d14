"""The benchmark job finds its rows and models, and times each work on this machine."""

import logging
import os
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import torch

from recam.core.agreement import fewest_rows, learning_rows, most_learning_rows
from recam.core.environment import library_versions
from recam.core.errors import UsageError
from recam.core.formats import BENCH_FAST_FORMAT_VERSION, FORMAT_VERSION
from recam.core.options import ModelChoices
from recam.core.presets import PRESETS
from recam.core.records import Question
from recam.experiments.bench import random_models
from recam.experiments.bench.timing import BenchRows, release_memory
from recam.experiments.bench.workload import made_up_rows, samples
from recam.experiments.bench.works import Benchmarks
from recam.experiments.options import BenchOptions
from recam.inference.choose import choose_system
from recam.inputs.shards import list_shards
from recam.inputs.slices import usable_rows
from recam.models.pretrained import set_transformers_verbosity
from recam.models.runtime import Runtime, wants_gpu
from recam.storage import weights

# Rows in a round, on a CPU and on a GPU.
_ROWS = {
    "scoring": (32, 4096),
    "summaries": (16, 512),
    "cascade": (32, 8192),
    "training": (4, 256),
    "host": (512, 512),
    "fast": (64, 4096),
    "fast_host": (512, 512),
}
_CPU_PRACTICE_ROWS = 8
_SPARE_ROWS = 1024  # so that a small sample can be drawn from every length
_MOST_ROWS_READ = 100_000

log = logging.getLogger(__name__)


def bench(options: BenchOptions) -> dict[str, Any]:
    """Benchmark recam against other libraries on each chosen workload, such as scoring, summaries or training.

    The result has each workload's figures, with the hardware, the models and the library versions.
    """
    set_transformers_verbosity(options.verbose)
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or the peers would download some
    use_gpu = wants_gpu(options.device)
    runtime = Runtime.choose(use_gpu, options.precision, options.tuned_gpu)
    rows_by_work = _rows_by_work(options, use_gpu)
    others = {f"recam --system {name}": choose_system(name, ModelChoices(), ()) for name in options.system}
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="recam-") as scratch:
        folders = _Folders(
            options, [row for data in rows_by_work.values() for row in (*data.practice, *data.rows)], Path(scratch)
        )
        if {"summaries", "cascade"} & rows_by_work.keys():
            folders.check("summarizer")  # a missing model should not show after minutes of timing
        works = Benchmarks(runtime, cache(folders.make), options.reread_below, options.compile_peers)
        for work, data in rows_by_work.items():
            log.info("Timing %s on %d rows.", work, len(data.rows))
            if work == "fast" and (agreement := options.promised_agreement):
                results[work] = works.fast(data, agreement, others)
            elif work != "cascade":
                results[work] = getattr(works, work)(data)
            elif options.ray and find_spec("ray"):
                from recam.experiments.bench.on_ray import one_worker

                with one_worker(options.execution, runtime, scratch) as on_ray:
                    results[work] = works.cascade(data, on_ray)
            else:
                results[work] = works.cascade(data, None)
            release_memory()
    fallbacks = [
        contender["fallback"] for work in results.values() for contender in work["contenders"] if contender["fallback"]
    ]
    fallback = {"fallback": fallbacks[0]} if fallbacks else {}
    return {
        "format_version": BENCH_FAST_FORMAT_VERSION if options.fast else FORMAT_VERSION,
        "hardware": {**runtime.describe(), **fallback, "threads": torch.get_num_threads()},
        "versions": library_versions(),
        "made_up_rows": not options.inputs,
        "models": folders.used,
        "works": results,
    }


def _rows_by_work(options: BenchOptions, use_gpu: bool) -> dict[str, BenchRows]:
    """Return, for each workload of a benchmark, the rows to warm up on and the rows of each timed round.

    They are drawn from the input, or made up if there is none. An input with too few rows is a `UsageError`.
    """
    given = _read(options.inputs, options)
    rows_by_work = {}
    for work in options.works:
        cpu_size, gpu_size = _ROWS[work]
        size = gpu_size if use_gpu else cpu_size
        if options.rows:
            size = options.rows
        elif options.inputs:
            size = max(1, min(size, len(given) // (options.rounds + 1)))
        practice_size = size if use_gpu or work.endswith("host") else min(size, _CPU_PRACTICE_ROWS)
        agreement = options.promised_agreement if work == "fast" else None
        if agreement and not options.sample:
            # Practice takes as many rows as a job over the input would learn from.
            practice_size = learning_rows(len(given), agreement) or fewest_rows(agreement)
        needed = options.rounds * size + practice_size
        rows = given if options.inputs else list(islice(made_up_rows(), needed + _SPARE_ROWS))
        if len(rows) < needed:
            raise UsageError(
                f"{options.rounds} rounds and a warm-up need {needed} usable rows with a passage, and the input has "
                f"{len(rows)}. Lower --rows or --rounds, or leave out the input to use made-up rows."
            )
        rounds = samples(rows, options.rounds, size)
        timed = {id(row) for sample in rounds for row in sample}
        [practice] = samples([row for row in rows if id(row) not in timed], 1, practice_size)
        if agreement and options.sample:
            practice = _learning_sample(options, rows, agreement)
        if options.random_model:
            practice = random_models.with_real_coverage(practice)
            rounds = [random_models.with_real_coverage(sample) for sample in rounds]
        rows_by_work[work] = BenchRows(practice, rounds)
    return rows_by_work


def _read(inputs: Sequence[str], options: BenchOptions) -> list[Question]:
    """Return the first usable rows of the inputs that have a passage."""
    rows = usable_rows(list_shards(inputs, form=options.row_format), options.row_format)
    return list(islice((row for row in rows if row.passage), _MOST_ROWS_READ))


def _learning_sample(options: BenchOptions, timed: Sequence[Question], agreement: float) -> list[Question]:
    """Return a random draw of the --sample files' rows, on which --fast learns its confidence thresholds.

    Rows that the benchmark's input has too are left out. If too few remain, that is a `UsageError`.
    """
    texts = {(row.passage, row.text) for row in timed}
    rows = [row for row in _read(options.sample, options) if (row.passage, row.text) not in texts]
    if len(rows) < (fewest := fewest_rows(agreement)):
        raise UsageError(f"--sample needs {fewest} usable rows that are not in the input, and it has {len(rows)}.")
    return Random(0).sample(rows, min(len(rows), most_learning_rows(agreement)))


class _Folders:
    """`_Folders` provides the benchmark's models as local folders, by downloading them or making random ones."""

    def __init__(self, options: BenchOptions, rows: Sequence[Question], scratch: Path) -> None:
        preset = PRESETS[options.preset]
        self._names = {
            "mlm": options.model or preset.model,
            "summarizer": options.summarizer or preset.summarizer,
        }
        self._random = {"mlm": options.random_model, "summarizer": options.random_model or options.random_summarizer}
        self._rows, self._scratch = rows, scratch
        self.used: dict[str, dict[str, Any]] = {}

    def check(self, role: str) -> None:
        """Raise a `UsageError` if the model for `role` is needed from the hub or a folder, and cannot be found."""
        name = self._names[role]
        if self._random[role] and name in random_models.KNOWN_CONFIGS:
            return
        try:
            weights.pin(name)
        except UsageError as error:
            if self._random[role]:
                raise
            raise UsageError(f"{error}\n--random-summarizer times the presets' Pegasus without the hub.") from error

    def make(self, role: str) -> Path:
        """Return the folder of the model for `role`, which is "mlm", "summarizer" or "classifier", fetching or making
        it.
        """
        folder = self._scratch / role
        if role == "classifier":
            random_models.write_classifier(self.make("mlm"), folder)
            return folder
        name, random = self._names[role], self._random[role]
        self.used[role] = {"name": name, "random_weights": random}
        if not random:
            return weights.fetch(weights.pin(name))
        if role == "summarizer":
            self.used[role]["new_tokens"] = random_models.NEW_TOKENS
        if not folder.exists():
            log.info("Making %s with random weights.", name)
            write = random_models.write_masked_lm if role == "mlm" else random_models.write_summarizer
            write(random_models.KNOWN_CONFIGS.get(name) or weights.fetch_config(weights.pin(name)), self._rows, folder)
        return folder
