"""Compute a frozen encoder's vectors on Ray actors, so that training finds them all in the cache."""

from collections.abc import Sequence
from functools import partial

from recam.cluster.actors import run_tasks
from recam.core.formats import StageSpec
from recam.core.imports import importing
from recam.core.records import Question, chunks
from recam.training.config import TrainingConfig

_ROWS_AT_ONCE = 256


def embed(config: TrainingConfig, spec: StageSpec, rows: Sequence[Question]) -> None:
    """Fill the embedding cache for the rows, with blocks of passages of similar length spread over the workers."""
    blocks = chunks(sorted(rows, key=lambda row: len(row.passage)), _ROWS_AT_ONCE)
    run_tasks(
        [(block, len(block)) for block in blocks], partial(_Embedder, config, spec), config.placement, config.execution
    )


class _Embedder:
    """An `_Embedder` is an actor that loads one stage, and caches the vectors of the rows that it is called with."""

    def __init__(self, config: TrainingConfig, spec: StageSpec) -> None:
        with importing():
            from recam.cluster.worker import start_worker  # the driver imports this module, and needs no Transformers

        self._scorer = start_worker(config.execution, config.placement, config.caches, config.paths)
        self._stage = self._scorer.load_stage(spec, config.system.summarizer, config.recipe)

    def __call__(self, rows: Sequence[Question]) -> None:
        stage, processor = self._stage, self._stage.processor
        usable = [row for row, filled in zip(rows, processor.fill(rows), strict=True) if not processor.refusal(filled)]
        stage.prepare(stage.read(usable))
        self._scorer.save_summaries()
