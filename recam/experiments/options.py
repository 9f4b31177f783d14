"""Declare and check the options of `recam bench`, `recam scale` and `recam reproduce`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import PlainValidator

from recam.core.errors import UsageError
from recam.core.flags import AboveZero, Flag, Location, Locations, Names, Positive, as_flag
from recam.core.options import (
    DeviceOptions,
    Epochs,
    ExecutionOptions,
    FastOptions,
    Holdout,
    OutputDir,
    Overwrite,
    RereadOption,
    RowOptions,
    Seeds,
    SystemOptions,
    Systems,
    TopLayers,
)
from recam.core.papers import COLUMNS, ROW_NAMES, Row

Work = Literal["scoring", "summaries", "cascade", "training", "host"]
WORKS: tuple[Work, ...] = get_args(Work)
FAST_WORKS = {"scoring": "fast", "host": "fast_host"}  # what --fast times in place of each

_Inputs = Annotated[Locations, Flag("By default, made-up rows as long as those of the dev files.", "[INPUT...]", True)]


@dataclass(frozen=True, kw_only=True)
class BenchOptions(DeviceOptions, RowOptions, FastOptions, RereadOption, SystemOptions):
    inputs: _Inputs = ()
    system: Annotated[Locations, Flag("For --fast: also time this trained system. May be repeated.", "DIR")] = ()
    sample: Annotated[
        Locations, Flag("For --fast: the rows to learn thresholds on. By default others of the input.", "INPUT")
    ] = ()
    only: Annotated[Sequence[Work], Flag(f"Time only this: {', '.join(WORKS)}. May be repeated.", "WORK")] = ()
    random_weights: Annotated[bool, Flag("Build the models from their configs, as without INPUT. It needs no hub.")] = (
        False
    )
    random_summarizer: Annotated[bool, Flag("Build the summarizer from its config. Summaries have 28 tokens.")] = False
    rows: Annotated[Positive | None, Flag("The rows in each round. By default it suits the device.", "N")] = None
    rounds: Annotated[Positive, Flag("The turns that each contender takes.", "N")] = 2
    ray: Annotated[bool, Flag("Run the cascade through Ray, if that is installed.")] = True
    compile_peers: Annotated[bool, Flag("For scoring, try torch.compile and OpenVINO. Each takes a minute.")] = True

    def __post_init__(self) -> None:
        if self.reread_below and ("scoring" not in (self.only or WORKS) or self.random_model):
            raise UsageError("--reread-below needs scoring among the works, real weights, and real rows as INPUT.")
        if not self.promised_agreement and (self.system or self.sample):
            raise UsageError("--system and --sample are for timing --fast. Add --fast.")
        if self.fast and (self.reread_below or set(self.only) - FAST_WORKS.keys()):
            raise UsageError(f"--fast times {' and '.join(FAST_WORKS)}. Time anything else in a run without it.")

    @property
    def works(self) -> list[str]:
        """Return the names of the benchmark workloads that the options select, in their usual order."""
        chosen = [work for work in WORKS if work in (self.only or WORKS)]
        if self.fast:
            return [FAST_WORKS[work] for work in chosen if work in FAST_WORKS]
        return list(chosen)

    @property
    def random_model(self) -> bool:
        """Return whether the models get random weights, which they do on request and whenever the rows are made up.

        Real models would treat made-up rows unlike real ones: few answers among the top five, and odd summaries.
        """
        return self.random_weights or not self.inputs


def _counts(text: str) -> list[int]:
    """Parse numbers of workers such as "1,2,4,8" into a sorted list without repeats."""
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError("Give numbers from 1 with commas between, such as 1,2,4,8")
    return sorted(set(map(int, parts)))


@dataclass(frozen=True, kw_only=True)
class ScaleOptions(DeviceOptions, RowOptions, SystemOptions):
    inputs: _Inputs = ()
    output: OutputDir
    system: Systems = ()
    counts: Annotated[
        Any, PlainValidator(_counts), Flag("The numbers to compare. By default 1,2,4,8.", "N,N,...", name="--workers")
    ] = (1, 2, 4, 8)
    repeats: Annotated[Positive, Flag("The number of runs at each number of workers.", "N")] = 3
    rows: Annotated[Positive | None, Flag("Use the first N rows; with --grow, N for each worker.", "N")] = None
    grow: Annotated[bool, Flag("Let the corpus grow with the workers.")] = False
    train: Annotated[bool, Flag("Time training, not scoring.")] = False
    batch_size: Annotated[
        Positive | None, Flag("The batch size for --train. By default the system's times the most workers.", "N")
    ] = None
    simulate: Annotated[
        AboveZero | None, Flag("In place of the models, wait as if each worker scored RATE rows a second.", "RATE")
    ] = None
    hourly_price: Annotated[AboveZero | None, Flag("One worker's price for an hour, to show costs.", "X")] = None
    overwrite: Overwrite = False

    def __post_init__(self) -> None:
        model_options = ("train", "system", "model", "context", "summarizer", "prompt", "max_tokens")
        given = [name for name in model_options if getattr(self, name)]
        if not self.tuned_gpu:
            given.append("no_tuned_gpu")
        if self.simulate and given:
            raise UsageError(f"--simulate runs no model. Leave out {as_flag(given[0])}.")
        if not self.grow and (self.rows or sys.maxsize) < max(self.counts):
            raise UsageError(f"{max(self.counts)} workers need at least as many rows. Raise --rows.")
        if self.batch_size and not self.train:
            raise UsageError("--batch-size is for training, since scoring sizes its own batches. Add --train.")


@dataclass(frozen=True, kw_only=True)
class ReproduceOptions(ExecutionOptions, SystemOptions):
    output: OutputDir
    data: Annotated[Location, Flag("Where `recam data fetch` put the official files.", "DIR")] = "data"
    only: Annotated[
        Locations, Flag(f"Run these rows, and not all the papers': {', '.join(ROW_NAMES)}.", "ROW,...")
    ] = ()
    subtasks: Annotated[Names, Flag(f"Run these columns, and not all: {', '.join(COLUMNS)}.", "NAME,...")] = ()
    labels: Annotated[Location | None, Flag("The test files' labels. Without them, dev stands in.", "DIR|ZIP")] = None
    t5_model: Annotated[Location | None, Flag("Use this in place of the preset's T5.", "M")] = None
    bert_model: Annotated[Location | None, Flag("Use this in place of the preset's BERT.", "M")] = None
    epochs: Epochs = None
    top_layers: TopLayers = None
    holdout: Holdout = None
    folds: Annotated[bool, Flag("Score each half of dev after training on the other half too.")] = False
    seed: Seeds = ()
    overwrite: Overwrite = False

    def __post_init__(self) -> None:
        if unknown := [name for name in self.subtasks if name not in COLUMNS]:
            raise UsageError(f"No subtask is called '{unknown[0]}'. Choose from {', '.join(COLUMNS)}.")
        if self.folds and self.labels:
            raise UsageError("--folds measures on dev, and --labels on test. Give one of them.")

    def columns_of(self, row: Row) -> list[str]:
        """Return the subtask columns in which a row of a paper's table has figures, limited to `--subtasks`."""
        return [column for column in list(COLUMNS)[: len(row.figures)] if column in (self.subtasks or COLUMNS)]
