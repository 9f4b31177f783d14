"""`recam data generate`: a Ray Data job from passages to Parquet shards of questions, one for each slice."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

from recam.engine import cluster
from recam.engine.actors import fulfil
from recam.engine.capacity import Placement, place
from recam.engine.choices import named_system
from recam.engine.failures import worker_errors
from recam.engine.locations import cache_folders, forbid_cloud_lookups, output_folder
from recam.engine.paths import require_visible, shared_paths
from recam.errors import UsageError
from recam.records import Passage, Rejection
from recam.settings import Context, GenerateJob, ModelChoices, StageSpec, digest
from recam.store import s3
from recam.store.generated import Generated, write_generated
from recam.store.shards import list_shards
from recam.store.slices import Slice, SliceReader, cut, read_passages
from recam.systems.splits import text_key

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Briefing:
    job: GenerateJob
    stage: StageSpec
    excluded: set[str]  # the keys of the passages of --dev
    output: str
    paths: list[str]
    placement: Placement


def generate(job: GenerateJob) -> dict[str, Any]:
    forbid_cloud_lookups()
    with s3.impatiently():
        output = output_folder(job.output)
        shards = list_shards(job.inputs, output)
        [stage] = named_system("mlm", ModelChoices(job.preset, job.model, Context.NONE)).stages
        excluded = _dev_passages(job, output)
        fingerprint = digest([stage.fingerprint, job.per_passage, job.seed, sorted(excluded)])
        folder = Generated(output, fingerprint, shards, job.overwrite)
    parts = [part for shard in shards for part in cut(shard, of_passages=True)]
    if missing := folder.begin(parts):
        inputs = [shard.uri for shard in shards] + [stage.model.name] * (not stage.model.on_hub)
        with cluster.connected(job.hardware.verbose), worker_errors():
            placement = place(job.hardware)
            with shared_paths([output], inputs) as paths:
                log.info("Making questions from %d passages on %s.", sum(part.rows for _, part in missing), placement)
                briefing = _Briefing(job, stage, excluded, output, paths, placement)
                fulfil(missing, partial(_Generator, briefing), placement, job.hardware.verbose)
    questions, unused, first = folder.complete(parts)
    read = sum(part.rows for part in parts)
    cause = f"One is row {first.row} of {first.source}: {first.reason}." if first else "The input holds no rows."
    if not questions:
        raise UsageError(f"No passage gave a question. {cause}")
    if first:
        log.warning("%d passages gave no question, and are listed in %s. %s", unused, folder.rejected, cause)
    passages = {"read": read, "used": read - unused, "unused": unused}
    return {"output": output, "questions": questions, "passages": passages}


def _dev_passages(job: GenerateJob, output: str) -> set[str]:
    rows = (row for shard in list_shards(job.dev, output) for row in read_passages(shard))
    keys = {text_key(row.text) for row in rows if isinstance(row, Passage)}
    if job.dev and not keys:
        raise UsageError("The dev data has no passage. Check the files, or leave out --dev.")
    return keys


class _Generator:
    def __init__(self, briefing: _Briefing) -> None:
        from recam.engine.worker import start_worker  # the driver imports this module, and needs no torch
        from recam.systems.generation import QuestionMaker

        job = briefing.job
        require_visible(briefing.paths)
        scorer = start_worker(job.hardware, briefing.placement, cache_folders(briefing.output, None, None))
        self._maker = QuestionMaker(scorer.stage(briefing.stage, None), job.per_passage, job.seed)
        self._excluded, self._reader = briefing.excluded, SliceReader()

    def __call__(self, order: tuple[str, Slice]) -> None:
        destination, part = order
        rows = [
            row.rejected("the passage also occurs in --dev")
            if isinstance(row, Passage) and text_key(row.text) in self._excluded
            else row
            for row in self._reader.read_passages(part)
        ]
        made = self._maker.make([row for row in rows if isinstance(row, Passage)])
        write_generated(destination, made + [row for row in rows if isinstance(row, Rejection)])
