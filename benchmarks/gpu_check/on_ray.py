"""Train and score the cascade on Ray, and score with --fast, all with Ray's full logs."""

import json
from collections.abc import Iterator
from typing import Any

import recam
from benchmarks.gpu_check import speed
from benchmarks.gpu_check.results import Finding, Job, fallback_problem
from benchmarks.gpu_check.workspace import Workspace
from recam.core.formats import SystemSpec
from recam.core.options import ExecutionOptions, ModelChoices
from recam.experiments.bench import ours, random_models
from recam.experiments.bench.on_ray import one_worker
from recam.experiments.bench.peers import precision_name
from recam.experiments.bench.timing import Contender, LoadedContender, Rows, Timing, benchmark, with_clock
from recam.inference.choose import choose_systems
from recam.inputs.question_files import write_questions

_AGREEMENT = 0.9  # which few rows can show
_TOP_LAYERS = 1  # checkpoints of all layers would take most of the time
# The rows that the top five words decide. The others are near ties of a random classifier, which bf16 may flip.
_LEAST_SAME = random_models.TOP5_COVERAGE - 0.03


def train(job: Job) -> Iterator[Finding]:
    """Train the cascade on one Ray Train worker, and yield a finding that fails if it left the tuned path."""
    space = Workspace(job)
    rows, corpus = space.data("ray-train").rows, str(space.folder("train.parquet"))
    write_questions(corpus, iter(rows), len(rows))
    runtime = space.runtime()
    trained = recam.train(
        "cascade",
        train=corpus,
        output=space.folder("cascade"),
        model=str(space.folder("mlm")),
        summarizer=str(space.folder("summarizer")),
        top_layers=_TOP_LAYERS,
        batch_size=ours.training_batch(runtime),
        evaluations_per_epoch=1,
        workers=1,
        device="gpu" if space.use_gpu else "cpu",
        tuned_gpu=True,
        verbose=True,
    )
    hardware = trained["hardware"]
    steps = " and ".join(f"{stage['name']} for {stage['evaluations'][-1]['step']}" for stage in trained["stages"])
    problem = fallback_problem("The worker", hardware.get("fallback"))
    yield Finding("system", trained, f"Trained {steps} steps, on {hardware['device']}.", problem)


def score(job: Job) -> Iterator[Finding]:
    """Time the cascade through Ray and without it, and check that both give nearly the same answers.

    Neither contender has more of a warm-up than a worker gives itself.
    """
    space = Workspace(job)
    system, rows, runtime = _cascade(space), space.data("ray-data").rows, space.runtime()
    settings = precision_name(runtime.dtype)

    def through_ray(rows: Rows) -> Timing:
        with one_worker(ExecutionOptions(verbose=True, tuned_gpu=True), runtime, str(job.scratch)) as worker:
            timing = worker.ours(system, rows)
        if None in timing.answers:
            raise RuntimeError(f"{timing.answers.count(None)} of {len(rows)} rows have no answer.")
        return timing

    first = Contender("recam through Ray", lambda: LoadedContender(settings, through_ray))
    alone = Contender(
        "recam without Ray", lambda: LoadedContender(settings, with_clock(ours.scoring(system, runtime), runtime))
    )
    result = benchmark([first, alone], [rows], runtime, alone)
    yield speed.finding("cascade", result)
    same = result["contenders"][0]["same_answers"]
    problem = None if same >= _LEAST_SAME else f"Only {same:.0%} of the answers are the same without Ray."
    yield Finding("same answers", same, problem=problem)
    yield Finding("trained", bool(system.trained_on))


def score_fast(job: Job) -> Iterator[Finding]:
    """Run a scoring job with --fast as users do, where several processes share the GPU, and check that it learns."""
    space = Workspace(job)
    rows, corpus = space.data("ray-fast").rows, str(space.folder("fast.parquet"))
    write_questions(corpus, iter(rows), len(rows))
    output, device = space.folder("fast results"), "gpu" if space.use_gpu else "cpu"
    options: dict[str, Any] = {"model": space.folder("mlm"), "workers": 1, "device": device, "verbose": True}
    metrics = recam.score(corpus, output, fast=True, agreement=_AGREEMENT, **options)
    fast, scored = metrics["fast"], metrics["rows"]["scored"]
    is_sound = fast["status"] == "learnt" and scored == len(rows)
    problem = None if is_sound else f"It scored {scored} of {len(rows)} rows, with the status {fast['status']}."
    yield Finding("metrics", metrics, f"Scored {scored:,} rows with {fast['work']:.0%} of the exact work.", problem)
    for hardware in json.loads((output / "run.json").read_text())["hardware"]:
        yield Finding("hardware", hardware, problem=fallback_problem("A worker", hardware.get("fallback")))


def _cascade(space: Workspace) -> SystemSpec:
    """Return the cascade that the training part made, or a random one, so that its failure does not hide scoring's."""
    if (space.folder("cascade") / "system.json").exists():
        [system] = choose_systems([str(space.folder("cascade"))], ModelChoices(), []).values()
        return system
    random_models.write_classifier(space.folder("mlm"), space.folder("classifier"))
    return ours.system("cascade", space.folder)
