"""Profile where the tuned path's time goes, once it is warm."""

import time
from collections.abc import Callable, Iterator

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_check.results import Finding, Job, fallback_problem
from benchmarks.gpu_check.workspace import Workspace
from recam.experiments.bench import ours
from recam.experiments.bench.timing import RowFunction, release_memory
from recam.models.runtime import Runtime

_TABLE = {"row_limit": 20, "max_name_column_width": 80}


def write(job: Job) -> Iterator[Finding]:
    """Profile scoring, summaries and training, and write each one's table of operators to the output folder."""
    space = Workspace(job)
    mlm = ours.system("mlm", space.folder)
    works: dict[str, Callable[[Runtime], RowFunction]] = {
        "scoring": lambda runtime: ours.scoring(mlm, runtime),
        "summaries": lambda runtime: ours.summaries(space.folder("summarizer"), runtime),
        "training": lambda runtime: ours.TrainingSteps(mlm, runtime, ours.training_batch(runtime)),
    }
    for work, start in works.items():
        yield _profile(job, space, work, start)
        release_memory()


def _profile(job: Job, space: Workspace, work: str, start: Callable[[Runtime], RowFunction]) -> Finding:
    """Run one work under torch's profiler, write its tables, and return how busy it kept the GPU."""
    data, runtime = space.data(f"profile of {work}"), space.runtime()
    run = start(runtime)
    run(data.practice)
    activities, orders = [ProfilerActivity.CPU], ["self_cpu_time_total"]
    if space.use_gpu:
        activities.append(ProfilerActivity.CUDA)
        orders.insert(0, "self_device_time_total")
    with profile(activities=activities) as profiler:
        started = time.perf_counter()
        run(data.rows)
        seconds = time.perf_counter() - started
    events, file = profiler.key_averages(), job.output / f"profile.{work}.txt"
    file.write_text("\n".join(f"By {order}:\n{events.table(sort_by=order, **_TABLE)}" for order in orders))
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    busy = sum(event.self_device_time_total for event in kernels) / 1e6 / seconds if kernels else None
    note = file.name if busy is None else f"{file.name}: the GPU is busy {busy:.0%} of the time"
    value = {"rows": len(data.rows), "seconds": seconds, "gpu_busy": busy, "table": file.name}
    return Finding(work, value, note, fallback_problem(work, runtime.describe().get("fallback")))
