"""The cascade and its peer as contenders that run through Ray, each on one worker."""

import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray.data
import torch
import transformers

from recam.bench.peers import PlainCascade, precision_name
from recam.bench.race import Contender, Lap, Rows, release_memory
from recam.engine import cluster
from recam.engine.capacity import Placement, place
from recam.engine.failures import worker_errors
from recam.engine.score import score_as_step
from recam.engine.trial import Trial, timed_trial
from recam.nn.runtime import Runtime
from recam.records import GAP, Question
from recam.settings import ANY_SUBTASK, BenchJob, Device, ScoreJob, ScoreSettings, SystemSpec
from recam.store import files
from recam.store.predictions import read_predictions
from recam.store.question_files import write_questions


@contextmanager
def contenders_on_ray(
    job: BenchJob, runtime: Runtime, scratch: str
) -> Iterator[Callable[[SystemSpec, PlainCascade], list[Contender]]]:
    device = Device.CPU if runtime.on_cpu else Device.GPU
    hardware = replace(job.hardware, workers=1, device=device, compile_at_once=True)

    def ours(system: SystemSpec, rows: Rows) -> Lap:
        folder = files.join(scratch, uuid.uuid4().hex)
        corpus, output = files.join(folder, "rows.parquet"), files.join(folder, "results")
        write_questions(corpus, iter(rows), len(rows))
        settings = ScoreSettings(systems={ANY_SUBTASK: system}, subtask=None, precision=hardware.precision)
        release_memory()  # the worker shares this process's GPU
        with timed_trial(placement, settings=settings) as trial:
            score_as_step(ScoreJob([corpus], output, hardware=hardware), trial)
        slices = files.walk(files.join(output, "predictions"))
        answers = {row["row"]: row["prediction"] for file in slices for row in read_predictions(file.uri)}
        return Lap(trial.seconds, [answers.get(row) for row in range(len(rows))], trial.startup_seconds)

    def contenders(system: SystemSpec, peer: PlainCascade) -> list[Contender]:
        name = "recam --tuned-gpu" if runtime.tuned_gpu else "recam"
        return [
            Contender(f"{name} through Ray", precision_name(runtime.dtype), lambda rows: ours(system, rows)),
            Contender("(b) through Ray", f"summaries in {peer.summarizer}", lambda rows: _guide(peer, placement, rows)),
        ]

    with cluster.connected(job.hardware.verbose), worker_errors():
        placement = place(hardware)
        if runtime.on_cpu:  # as many as the contender without Ray has
            placement = replace(placement, threads=min(placement.threads, torch.get_num_threads()))
        yield contenders


def _guide(peer: PlainCascade, placement: Placement, rows: Rows) -> Lap:
    """`map_batches`, as Ray's guide to batch inference has it. It neither reads nor writes a file."""
    items = [{"place": place, "row": pickle.dumps(row)} for place, row in enumerate(rows)]
    batch_size = max(peer.mlm.batch_size, peer.summarizer.batch_size)
    release_memory()
    with timed_trial(placement) as trial:
        dataset = ray.data.from_items(items)
        cluster.quieten(dataset, verbose=False)
        results = dataset.map_batches(
            _GuideActor,
            fn_constructor_args=(peer, trial),
            batch_size=batch_size,
            compute=ray.data.ActorPoolStrategy(size=1),
            num_cpus=placement.threads,
            num_gpus=int(placement.use_gpu),
        ).take_all()
    answers = {result["place"]: result["answer"] for result in results}
    return Lap(trial.seconds, [int(answers[place]) for place in range(len(rows))], trial.startup_seconds)


class _GuideActor:
    def __init__(self, peer: PlainCascade, trial: Trial) -> None:
        torch.set_num_threads(trial.placement.threads)
        transformers.logging.set_verbosity_error()
        self._peer = peer
        warm_up = [Question("Rain fell.", f"A {GAP}.", ("yes", "no"))]
        peer(warm_up)
        peer.classifier(warm_up)
        trial.wait_for_all()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"place": batch["place"], "answer": self._peer([pickle.loads(row) for row in batch["row"]])}
