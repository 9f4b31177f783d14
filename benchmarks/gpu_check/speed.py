"""Time the works of `recam bench` as parts of the GPU check, each beside its peers."""

from collections.abc import Iterator
from typing import Any

from benchmarks.gpu_check.results import Finding, Job, fallback_problem
from benchmarks.gpu_check.workspace import Workspace
from recam.core.presets import AGREEMENT
from recam.experiments.bench.works import Benchmarks
from recam.report.speed import print_work
from recam.systems import STAGES


def scoring(job: Job) -> Iterator[Finding]:
    yield _time(job, "scoring")


def fast(job: Job) -> Iterator[Finding]:
    """Time --fast in one process. The random model is sure of the 83% of rows that have its favourite word."""
    space = Workspace(job)
    result = Benchmarks(space.runtime(), space.folder, compile_peers=False).fast(space.data("fast"), AGREEMENT)
    yield finding("fast", result)
    first = result["contenders"][0]
    problem = (
        None if first["learning"]["thresholds"] else "No thresholds were learnt, so --fast read every row exactly."
    )
    yield Finding("thresholds", first["learning"]["thresholds"], problem=problem)


def summaries(job: Job) -> Iterator[Finding]:
    yield _time(job, "summaries")


def training(job: Job) -> Iterator[Finding]:
    """Time steps that fill a GPU, and those of the default recipe, where launching the kernels takes longest."""
    yield _time(job, "training")
    space, batch_size = Workspace(job), STAGES["mlm"].batch_size
    work = f"training in batches of {batch_size}"
    yield finding(work, Benchmarks(space.runtime(), space.folder).training(space.data("small steps"), batch_size))


def finding(work: str, result: dict[str, Any]) -> Finding:
    """Print a work's timings, and return them as a finding that fails only if a contender left the tuned path."""
    print_work(work, result)
    first, *others = contenders = result["contenders"]
    ratios = ", ".join(f"{contender['ratio']:.2f}x {contender['name']}" for contender in others)
    problems = (fallback_problem(contender["name"], contender["fallback"]) for contender in contenders)
    note = f"{first['name']}: {first['rows_per_second']:,.0f} rows a second, {ratios}"
    return Finding(work, result, note, next(filter(None, problems), None))


def _time(job: Job, work: str) -> Finding:
    space = Workspace(job)
    works = Benchmarks(space.runtime(), space.folder, compile_peers=job.size == "real")
    return finding(work, getattr(works, work)(space.data(work)))
