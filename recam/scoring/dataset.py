"""Scoring as one step of a user's own Ray Dataset."""

from functools import cached_property
from typing import TYPE_CHECKING, cast

import pyarrow as pa
import ray.data

from recam.cluster.placement import Placement, place
from recam.core.errors import UsageError
from recam.core.formats import ScoreSettings
from recam.core.options import Hardware
from recam.core.records import ANSWER_COLUMNS, Question, Rejection
from recam.inputs.rows import field_name
from recam.outputs.predictions import SCHEMA

if TYPE_CHECKING:
    from recam.inference.predict import RowPredictor

_ADDED = pa.schema([*map(SCHEMA.field, ANSWER_COLUMNS), ("rejected", pa.string())])
_CPU_ROWS, _GPU_ROWS = 64, 1024  # in a batch


def with_answers(
    dataset: ray.data.Dataset, settings: ScoreSettings, hardware: Hardware, prefix: str
) -> ray.data.Dataset:
    if not isinstance(dataset, ray.data.Dataset):
        raise UsageError(
            f"This takes a Ray Dataset, and no {type(dataset).__name__}. For a list, use recam.load().predict."
        )
    _require_free(dataset.columns(fetch_if_missing=False) or [], prefix)
    placement = place(hardware)
    return dataset.map_batches(
        _AddAnswers,
        fn_constructor_args=(settings, hardware, placement, prefix),
        batch_format="pyarrow",
        batch_size=_GPU_ROWS if placement.use_gpu else _CPU_ROWS,
        compute=ray.data.ActorPoolStrategy(size=placement.workers),
        # Fewer than it uses: actors that held every CPU would starve the user's other steps.
        num_cpus=placement.threads // 2,
        num_gpus=int(placement.use_gpu),
    )


def _require_free(columns: list[str], prefix: str) -> None:
    for name in _ADDED.names:
        if prefix + name in columns:
            raise UsageError(
                f"The dataset already has a column '{prefix}{name}'. Pass another prefix, such as 'recam_'."
            )


class _AddAnswers:
    def __init__(self, settings: ScoreSettings, hardware: Hardware, placement: Placement, prefix: str) -> None:
        self._settings, self._hardware, self._placement, self._prefix = settings, hardware, placement, prefix

    def __call__(self, batch: pa.Table) -> pa.Table:
        _require_free(batch.column_names, self._prefix)
        rows = self._predictor.read(batch.select(list(filter(field_name, batch.column_names))).to_pylist())
        added = [
            {"rejected": outcome.reason} if isinstance(outcome, Rejection) else outcome.columns(cast(Question, row))
            for row, outcome in zip(rows, self._predictor.answer(rows), strict=True)
        ]
        for name, column in zip(_ADDED.names, pa.Table.from_pylist(added, _ADDED).columns, strict=True):
            batch = batch.append_column(self._prefix + name, column)
        return batch

    @cached_property
    def _predictor(self) -> "RowPredictor":
        """Not in the constructor, where Ray would report an error as a dead actor."""
        from recam.cluster.worker import start_worker
        from recam.inference.predict import RowPredictor  # the driver imports this module, and needs no torch

        return RowPredictor(self._settings, start_worker(self._hardware, self._placement, None))
