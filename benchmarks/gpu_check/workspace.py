"""Provide the random models and made-up rows that the parts of the GPU check share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.results import Finding, Job
from recam.core.environment import library_versions
from recam.core.formats import Precision
from recam.core.presets import PRESETS
from recam.core.records import Question
from recam.experiments.bench import random_models
from recam.experiments.bench.timing import BenchRows
from recam.experiments.bench.workload import made_up_rows, samples
from recam.models.pretrained import set_transformers_verbosity
from recam.models.runtime import Runtime

_PAPER = PRESETS["paper"]
_ROBERTA, _PEGASUS = (random_models.KNOWN_CONFIGS[name] for name in (_PAPER.model, _PAPER.summarizer))
_TINY_STACK = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
_MOST_PRACTICE_ROWS = 2048
_SPARE_ROWS = 64


@dataclass(frozen=True)
class Size:
    """A `Size` gives the models' configs and the numbers of rows at which the check runs."""

    roberta: dict[str, Any]
    pegasus: dict[str, Any]
    rows: dict[str, int]  # for each use


SIZES = {
    "real": Size(
        _ROBERTA,
        _PEGASUS,
        {
            **{"same scores": 64, "same summaries": 16, "same gradients": 8},
            **{"ray-train": 160, "ray-data": 4096, "scoring": 4096, "summaries": 256, "training": 256},
            **{"small steps": 64, "fast": 4096, "ray-fast": 16384, "tokens of a product": 1 << 16},
            **{"profile of scoring": 1024, "profile of summaries": 64, "profile of training": 64},
        },
    ),
    "tiny": Size(
        {
            **_ROBERTA,
            **{"vocab_size": 256, "max_position_embeddings": 130, "initializer_range": 0.1},
            **{"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64},
        },
        {
            **_PEGASUS,
            **{"vocab_size": 256, "max_position_embeddings": 128, "init_std": 0.2, "d_model": 32},
            **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in _TINY_STACK.items()},
        },
        {
            **{"same scores": 8, "same summaries": 4, "same gradients": 4},
            **{"ray-train": 10, "ray-data": 12, "scoring": 4, "summaries": 4, "training": 4},
            **{"small steps": 4, "fast": 128, "ray-fast": 270, "tokens of a product": 32},
            **{"profile of scoring": 4, "profile of summaries": 1, "profile of training": 2},
        },
    ),
}


class Workspace:
    """A `Workspace` gives a part its models' folders, its rows and its runtimes."""

    def __init__(self, job: Job) -> None:
        set_transformers_verbosity(verbose=False)
        self._scratch, self.size = job.scratch, SIZES[job.size]
        self.use_gpu = torch.cuda.is_available()
        if job.size == "tiny":  # more would only wait for each other
            torch.set_num_threads(1)

    def folder(self, role: str) -> Path:
        return self._scratch / role

    def runtime(self, precision: Precision = "auto") -> Runtime:
        """Return a new runtime on the tuned path. Each is new so that a fallback is blamed on the right model."""
        return Runtime.choose(self.use_gpu, precision)

    def data(self, use: str) -> BenchRows:
        """Return made-up practice rows and one timed round for `use`.

        One is enough, since a GPU's speed does not drift.
        """
        count = self.size.rows[use]
        drawn = samples(list(islice(made_up_rows(), 2 * count + _SPARE_ROWS)), 2, count)
        practice, rows = (list(map(_rotated, random_models.with_real_coverage(sample))) for sample in drawn)
        return BenchRows(practice[:_MOST_PRACTICE_ROWS], [rows])


def write_models(job: Job) -> Iterator[Finding]:
    """Describe the machine, and write the random RoBERTa and Pegasus that the other parts load."""
    space = Workspace(job)
    if job.size == "real" and not space.use_gpu:
        remedy = "`make gpu-check SIZE=tiny` runs without one."
        yield Finding("machine", None, problem=f"torch {torch.__version__} finds no GPU on this machine. {remedy}")
        return
    runtime, versions = space.runtime(), library_versions()
    note = "{device} in {precision}, torch {torch}, Transformers {transformers}".format(
        **runtime.describe(), **versions
    )
    yield Finding("machine", {**runtime.describe(), "threads": torch.get_num_threads(), "versions": versions}, note)
    rows = list(islice(made_up_rows(), _SPARE_ROWS))  # which hold every word
    with runtime.device:  # a CPU would take many seconds to draw the weights
        random_models.write_masked_lm(space.size.roberta, rows, space.folder("mlm"))
        random_models.write_summarizer(space.size.pegasus, rows, space.folder("summarizer"))
    yield Finding("configs", {"mlm": space.size.roberta, "summarizer": space.size.pegasus})


def _rotated(row: Question) -> Question:
    """Return the row with its options rotated by its row number.

    Otherwise nearly every answer would be the first option, and answers given to the wrong rows would agree.
    """
    turn = row.row % len(row.options)
    return replace(row, options=row.options[turn:] + row.options[:turn])
