"""Wrap recam's own scoring, summaries and training as functions of rows, so that they can be timed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from recam.core.formats import SUMMARIZING, ModelRef, Recipe, SystemSpec
from recam.core.records import Answer, chunks
from recam.experiments.bench.timing import RowFunction, Rows
from recam.models.runtime import Runtime
from recam.models.summarize.summary_model import SummaryModel
from recam.storage import weights
from recam.systems import SYSTEMS
from recam.systems.chain import Scorer
from recam.training.optimizer import DistributedContext, SharedOptimizer

_GPU_TRAINING_BATCH = 32
_ROLES = ("mlm", "summarizer", "classifier")


def system(name: str, folder_of: Callable[[str], Path], reread_below: float | None = None) -> SystemSpec:
    """Return the spec of a named system whose models are local folders.

    `folder_of` gives the folder for each role: "mlm", "summarizer" and "classifier".
    """

    def model(role: str) -> ModelRef:
        return ModelRef(name=str(folder_of(role)), revision=role, on_hub=False)

    roles = {stage.name: "classifier" if stage.needs_training else "mlm" for stage in SYSTEMS[name]}
    stages = tuple(stage.spec(model(roles[stage.name]), reread_below=reread_below) for stage in SYSTEMS[name])
    summarizes = any(stage.context in SUMMARIZING for stage in stages)
    return SystemSpec(name=name, stages=stages, summarizer=model("summarizer") if summarizes else None)


def local_scorer(runtime: Runtime) -> Scorer:
    """Return a scorer that loads a benchmark's models straight from their local folders, and others as usual."""

    def opened(model: ModelRef) -> AbstractContextManager[Path]:
        return nullcontext(Path(model.name)) if model.revision in _ROLES else weights.opened(model)

    return Scorer(opened, runtime)


def scoring(spec: SystemSpec, runtime: Runtime) -> RowFunction:
    """Load and warm up a system, and return a function that gives each row's prediction, or None for a rejected row."""
    scorer = local_scorer(runtime)
    scorer.warm_up(spec)
    return lambda rows: [
        outcome.prediction if isinstance(outcome, Answer) else None for outcome in scorer.answer(spec, rows)
    ]


def summaries(folder: Path, runtime: Runtime) -> RowFunction:
    """Load a summarizer, and return a function that gives the summary of each row's passage."""
    generator = SummaryModel(folder, runtime)
    return lambda rows: [summary.text for summary in generator.summarize([row.passage for row in rows])]


class TrainingSteps:
    """`TrainingSteps` trains recam's model on the rows that it is called with, and gives each row its batch's loss."""

    def __init__(self, spec: SystemSpec, runtime: Runtime, batch_size: int, dropout: bool = True) -> None:
        recipe = Recipe()
        self._stage, self._batch_size = local_scorer(runtime).load_stage(spec.stages[0], None, recipe), batch_size
        self.trainable = self._stage.trainable
        self.trainable.set_dropout(dropout)
        self._adam = SharedOptimizer(self.trainable, recipe, DistributedContext())

    def __call__(self, rows: Rows) -> Sequence[float]:
        encodings = self._stage.read([replace(row, label=row.label or 0) for row in rows])
        examples: list[Any] = [
            example for encoding in encodings for example in self._stage.examples(encoding, Random(0))
        ]
        losses: list[float] = []
        for batch in chunks(examples, self._batch_size):
            losses += [self._adam.step(batch)] * len(batch)
        return losses


def training_batch(runtime: Runtime) -> int:
    """Return the batch size at which training is timed on the runtime's device."""
    return SYSTEMS["mlm"][0].batch_size if runtime.on_cpu else _GPU_TRAINING_BATCH
