"""Time the cascade and its peer through Ray, each on one worker."""

import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray.data
import torch
import transformers

from recam.cluster import connection
from recam.cluster.placement import Placement, place
from recam.core.flags import build
from recam.core.formats import ANY_SUBTASK, SystemSpec
from recam.core.options import ExecutionOptions, ScoreOptions
from recam.core.records import GAP, Question
from recam.experiments.bench.peers import PlainCascade
from recam.experiments.bench.timing import Rows, Timing, release_memory
from recam.experiments.timed_run import TimedRun, timed_run, timed_scoring
from recam.inputs.question_files import write_questions
from recam.models.runtime import Runtime
from recam.storage import files, weights


@contextmanager
def one_worker(execution: ExecutionOptions, runtime: Runtime, scratch: str) -> Iterator["OneWorker"]:
    """Connect to Ray, and yield an object that times jobs on one worker with the device and threads of `runtime`."""
    execution = replace(execution, workers=1, device="cpu" if runtime.on_cpu else "gpu")
    with connection.connected(execution.verbose):
        placement = place(execution)
        if runtime.on_cpu:  # as many as the contender without Ray has
            placement = replace(placement, threads=min(placement.threads, torch.get_num_threads()))
        yield OneWorker(execution, placement, scratch)


@dataclass(frozen=True)
class OneWorker:
    """A `OneWorker` times contenders through Ray on a single worker."""

    execution: ExecutionOptions
    placement: Placement
    scratch: str

    def ours(self, system: SystemSpec, rows: Rows) -> Timing:
        """Time recam's whole scoring job on the rows, from a Parquet file to its stored results."""
        folder = files.join(self.scratch, uuid.uuid4().hex)
        corpus, output = files.join(folder, "rows.parquet"), files.join(folder, "results")
        write_questions(corpus, iter(rows), len(rows))
        release_memory()  # the worker shares this process's GPU
        options = build(ScoreOptions, self.execution, inputs=[corpus], output=output)
        timed, run = timed_scoring(options, {ANY_SUBTASK: _pinned(system)}, self.placement)
        answers, kinds = {row["row"]: row["prediction"] for row in run.predictions()}, run.description["hardware"]
        fallback = next((kind["fallback"] for kind in kinds if kind.get("fallback")), None)
        return Timing(timed.seconds, [answers.get(row) for row in range(len(rows))], timed.startup_seconds, fallback)

    def peer(self, cascade: PlainCascade, rows: Rows) -> Timing:
        """Time the plain Transformers baseline of the `cascade` system in Ray Data, and return its seconds and answers.

        It runs in `map_batches`, set up as in Ray's guide to batch inference. It neither reads nor writes a file.
        """
        items = [{"place": place, "row": pickle.dumps(row)} for place, row in enumerate(rows)]
        release_memory()
        with timed_run(self.placement) as timed:
            dataset = ray.data.from_items(items)
            connection.set_verbosity(dataset, verbose=False)
            results = dataset.map_batches(
                _PeerActor,
                fn_constructor_args=(cascade, timed),
                batch_size=len(rows),  # which it sorts by length
                compute=ray.data.ActorPoolStrategy(size=1),
                num_cpus=self.placement.threads,
                num_gpus=int(self.placement.use_gpu),
            ).take_all()
        answers = {result["place"]: result["answer"] for result in results}
        return Timing(timed.seconds, [int(answers[place]) for place in range(len(rows))], timed.startup_seconds)


def _pinned(system: SystemSpec) -> SystemSpec:
    """Return the system with each model pinned to its folder's content, since a worker loads only what it can check."""
    stages = tuple(stage.model_copy(update={"model": weights.pin_folder(stage.model.name)}) for stage in system.stages)
    summarizer = weights.pin_folder(system.summarizer.name) if system.summarizer else None
    return system.model_copy(update={"stages": stages, "summarizer": summarizer})


class _PeerActor:
    """A `_PeerActor` is the Ray Data actor of the plain cascade. It warms up before the clock starts."""

    def __init__(self, peer: PlainCascade, timed: TimedRun) -> None:
        torch.set_num_threads(timed.placement.threads)
        transformers.logging.set_verbosity_error()
        self._peer = peer
        warm_up = [Question("Rain fell.", f"A {GAP}.", ("yes", "no"))]
        peer(warm_up)
        peer.classifier(warm_up)
        timed.wait_for_all()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"place": batch["place"], "answer": self._peer([pickle.loads(row) for row in batch["row"]])}
