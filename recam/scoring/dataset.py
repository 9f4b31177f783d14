"""`recam.score_dataset` scores rows as one step of a user's own Ray Dataset."""

import logging
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray.data
from ray.data.block import Block, BlockAccessor

from recam.cluster.placement import Placement, place
from recam.core.agreement import Trial, fewest_corpus_rows, learning_rows
from recam.core.errors import UsageError
from recam.core.formats import RowFormat, ScoreSettings, Thresholds
from recam.core.imports import importing
from recam.core.options import ExecutionOptions
from recam.core.records import Question, by_row, chunks
from recam.inference.fast import thresholds_from, try_all_steps
from recam.inference.tables import require_free_columns, table_with_answers, usable_questions

if TYPE_CHECKING:
    from recam.systems.chain import Scorer

_CPU_ROWS, _GPU_ROWS = 64, 1024  # in a batch
_GPU_BATCHES_AT_ONCE = 2  # one is parsed or converted while the other has the models

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Config:
    settings: ScoreSettings
    form: RowFormat
    execution: ExecutionOptions
    placement: Placement
    prefix: str
    thresholds: Thresholds = field(default_factory=dict)


def with_answers(
    dataset: ray.data.Dataset,
    settings: ScoreSettings,
    form: RowFormat,
    execution: ExecutionOptions,
    prefix: str,
    sample: Sequence[Question] | None = None,
) -> ray.data.Dataset:
    """Return a Ray Dataset that scores the questions of `dataset` and adds the answers as further columns.

    It stays lazy, but the confidence thresholds of --fast are learnt now.
    """
    if not isinstance(dataset, ray.data.Dataset):
        raise UsageError(
            f"This takes a Ray Dataset, and no {type(dataset).__name__}. For rows in memory, use recam.load().predict."
        )
    require_free_columns(dataset.columns(fetch_if_missing=False) or [], prefix)
    config = _Config(settings, form, execution, place(execution), prefix)
    if agreement := settings.agreement:
        sample = _random_rows(dataset, config, agreement) if sample is None else sample
        if sample is not None and (thresholds := thresholds_from(sample, agreement, partial(_trials, config))):
            config = replace(config, thresholds=thresholds, placement=config.placement.for_fast(settings))
    return _on_workers(dataset, _AddAnswers, config, _GPU_ROWS if config.placement.use_gpu else _CPU_ROWS)


def _on_workers(dataset: ray.data.Dataset, actor: type, config: _Config, batch_size: int) -> ray.data.Dataset:
    placement = config.placement
    # Fewer than it uses: actors that held every CPU would starve the user's other steps.
    resources: dict[str, Any] = placement.resources | {"num_cpus": placement.process_threads // 2}
    arguments: tuple[Any, ...] = (config,)
    if placement.use_gpu:
        actor, arguments, resources = _GpuDelegate, (actor, config, resources), {"num_cpus": 0}
    return dataset.map_batches(
        actor,
        fn_constructor_args=arguments,
        batch_format=None,
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(
            size=placement.all_processes,
            max_concurrent_calls_per_actor=_GPU_BATCHES_AT_ONCE if placement.use_gpu else 1,
            enable_true_multi_threading=True,
        ),
        **resources,
    )


def _random_rows(dataset: ray.data.Dataset, config: _Config, agreement: float) -> list[Question] | None:
    """Return a random sample of a Ray Dataset's questions, on which --fast learns its confidence thresholds.

    If the dataset is too small for that, it warns and returns None.
    """
    total = dataset.count()
    if not (wanted := learning_rows(total, agreement)):
        log.warning("Every row is read exactly, since learning takes %d rows or more.", fewest_corpus_rows(agreement))
        return None
    blocks = dataset.random_sample(wanted / total, seed=0).iter_batches(batch_size=None, batch_format=None)
    rows = [row for block in blocks for row in _as_table(block).to_pylist()]
    return usable_questions(rows, config.settings.subtask, config.form)


def _trials(config: _Config, questions: Sequence[Question]) -> list[Trial]:
    groups = [
        {"pickled": pickle.dumps([gap for gaps in rows for gap in gaps])}
        for rows in chunks(by_row(questions), _CPU_ROWS)
    ]
    tried = _on_workers(ray.data.from_items(groups, override_num_blocks=len(groups)), _TryAllSteps, config, 1)
    return [trial for row in tried.take_all() for trial in pickle.loads(row["pickled"])]


class _GpuDelegate:
    """This Ray Data actor holds no resources, and hands each batch to a GPU actor of its own, which ends with it.

    Were the GPU Ray Data's, its autoscaler would ask for one more than the fixed pool can use, and no setting stops it.
    """

    def __init__(self, worker: type, config: _Config, resources: dict[str, Any]) -> None:
        retries = {"max_restarts": -1, "max_task_retries": -1}  # as Ray Data gives its own actors
        remote: Any = ray.remote(worker)
        self._worker = remote.options(max_concurrency=_GPU_BATCHES_AT_ONCE, **retries, **resources).remote(config)
        ray.get(self._worker.ready.remote())  # so that no batch waits for a node that is still booting

    def __call__(self, block: Block) -> Any:
        return ray.get(self._worker.__call__.remote(block))


class _Worker:
    def __init__(self, config: _Config) -> None:
        self._config, self._starting = config, Lock()
        self._started: Scorer | None = None

    def ready(self) -> None:
        """Do nothing. A remote call to this returns once the actor has a node."""

    def _scorer(self, fast: bool) -> "Scorer":
        """Return the object that holds this worker's models, creating it at the first call.

        It is not created in `__init__`, since Ray takes an error there for the actor's death.
        """
        with importing():
            from recam.cluster.worker import start_worker  # the driver imports this module, and needs no torch

        with self._starting:
            if not self._started:
                self._started = start_worker(self._config.execution, self._config.placement, None, fast=fast)
            return self._started


class _AddAnswers(_Worker):
    def __call__(self, block: Block) -> pa.Table:
        with importing():
            from recam.inference.predict import RowPredictor

        config = self._config
        scorer = self._scorer(fast=bool(config.thresholds))
        predictor = RowPredictor(config.settings, scorer, config.form, config.thresholds)
        return table_with_answers(predictor, _as_table(block), config.prefix)


class _TryAllSteps(_Worker):
    def __call__(self, block: Block) -> dict[str, Any]:
        groups = map(pickle.loads, _as_table(block)["pickled"].to_pylist())
        try_steps = partial(try_all_steps, self._config.settings, scorer=self._scorer(fast=True))
        return {"pickled": [pickle.dumps(try_steps(group)) for group in groups]}


def _as_table(block: Block) -> pa.Table:
    """Convert a Ray Data block to an Arrow table."""
    if not isinstance(block, pa.Table):
        # Ray takes pandas' arrays of texts for a tensor, which it then cannot convert.
        texts = [name for name, kind in block.dtypes.items() if getattr(kind, "element_dtype", None) == "O"]
        block = block.assign(**{name: [cell.tolist() for cell in block[name].to_numpy()] for name in texts})
    return BlockAccessor.for_block(block).to_arrow()
