"""Scoring as one step of a user's own Ray Dataset."""

from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa
import ray.data
from ray.data.block import Block, BlockAccessor

from recam.cluster.placement import Placement, place
from recam.core.errors import UsageError
from recam.core.formats import RowFormat, ScoreSettings
from recam.core.options import ExecutionOptions
from recam.inference.tables import require_free_columns, table_with_answers

if TYPE_CHECKING:
    from recam.inference.predict import RowPredictor

_CPU_ROWS, _GPU_ROWS = 64, 1024  # in a batch


def with_answers(
    dataset: ray.data.Dataset, settings: ScoreSettings, form: RowFormat, execution: ExecutionOptions, prefix: str
) -> ray.data.Dataset:
    if not isinstance(dataset, ray.data.Dataset):
        raise UsageError(
            f"This takes a Ray Dataset, and no {type(dataset).__name__}. For rows in memory, use recam.load().predict."
        )
    require_free_columns(dataset.columns(fetch_if_missing=False) or [], prefix)
    placement = place(execution)
    return dataset.map_batches(
        _AddAnswers,
        fn_constructor_args=(settings, form, execution, placement, prefix),
        batch_format=None,
        batch_size=_GPU_ROWS if placement.use_gpu else _CPU_ROWS,
        compute=ray.data.ActorPoolStrategy(size=placement.workers),
        # Fewer than it uses: actors that held every CPU would starve the user's other steps.
        num_cpus=placement.threads // 2,
        num_gpus=int(placement.use_gpu),
    )


class _AddAnswers:
    def __init__(
        self, settings: ScoreSettings, form: RowFormat, execution: ExecutionOptions, placement: Placement, prefix: str
    ) -> None:
        self._settings, self._execution, self._placement, self._prefix = settings, execution, placement, prefix
        self._form = form

    def __call__(self, block: Block) -> pa.Table:
        return table_with_answers(self._predictor, _as_table(block), self._prefix)

    @cached_property
    def _predictor(self) -> "RowPredictor":
        """Not in the constructor, where Ray would report an error as a dead actor."""
        from recam.cluster.worker import start_worker
        from recam.inference.predict import RowPredictor  # the driver imports this module, and needs no torch

        return RowPredictor(self._settings, start_worker(self._execution, self._placement, None), self._form)


def _as_table(block: Block) -> pa.Table:
    """Ray takes pandas' arrays of texts for a tensor, which it then cannot convert."""
    if not isinstance(block, pa.Table):
        texts = [name for name, kind in block.dtypes.items() if getattr(kind, "element_dtype", None) == "O"]
        block = block.assign(**{name: [cell.tolist() for cell in block[name].to_numpy()] for name in texts})
    return BlockAccessor.for_block(block).to_arrow()
