"""Computing a frozen encoder's vectors with Ray Data, so that training finds them all in the cache."""

import pickle
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import ray.data

from recam.engine import cluster
from recam.engine.paths import require_visible
from recam.engine.train_worker import Assignment
from recam.engine.worker import start_worker
from recam.records import Question
from recam.settings import StageSpec
from recam.systems.chain import Scorer
from recam.systems.stage import Stage

_ROWS_AT_ONCE = 256


def embed(job: Assignment, spec: StageSpec, rows: Sequence[Question]) -> None:
    rows = sorted(rows, key=lambda row: len(row.passage))
    blocks = [
        {"rows": pickle.dumps(rows[start : start + _ROWS_AT_ONCE])} for start in range(0, len(rows), _ROWS_AT_ONCE)
    ]
    dataset = ray.data.from_items(blocks, override_num_blocks=len(blocks))
    cluster.quieten(dataset, job.hardware.verbose)
    dataset.context.execution_no_progress_timeout_s = -1
    dataset.map_batches(
        _EmbedActor,
        fn_constructor_args=(job, spec),
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=min(job.placement.workers, len(blocks))),
        num_cpus=job.placement.threads,
        num_gpus=int(job.placement.use_gpu),
    ).materialize()


class _EmbedActor:
    def __init__(self, job: Assignment, spec: StageSpec) -> None:
        self._job, self._spec = job, spec

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[int]]:
        scorer, stage = self._loaded
        rows = pickle.loads(batch["rows"][0])
        usable = [row for row, filled in zip(rows, stage.fill(rows), strict=True) if not stage.refusal(filled)]
        stage.prepare(stage.read(usable))
        scorer.save_summaries()
        return {"rows": [len(usable)]}

    @cached_property
    def _loaded(self) -> tuple[Scorer, Stage]:
        job = self._job
        require_visible(job.paths)
        scorer = start_worker(job.hardware, job.placement, job.caches)
        return scorer, scorer.load_stage(self._spec, job.system.summarizer, job.recipe)
