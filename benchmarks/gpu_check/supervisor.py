"""Run each part in a process of its own, so that one that hangs or crashes costs only itself."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.results import Result, Status

_ROOT = Path(__file__).parents[2]
_DUMP_SECONDS = 1


@dataclass(frozen=True)
class Part:
    """A `Part` is one step of the GPU check: a function to run, and the seconds that it may take."""

    name: str
    function: str  # as module:name; it takes a Job and yields Findings
    seconds: float
    packages: Sequence[str] = ()  # without which it is skipped
    is_needed_by_all: bool = False


def run_parts(parts: Sequence[Part], size: str, scratch: Path, output: Path) -> list[Result]:
    """Run the parts in order, each under its time limit, and return their results.

    Time that a part leaves over goes to the next.
    """
    results, spare = [], 0.0
    for part in parts:
        limit = part.seconds + spare
        if missing := [name for name in part.packages if not find_spec(name)]:
            result = Result(part.name, Status.SKIPPED, notes=[f"Not installed: {', '.join(missing)}."])
        else:
            print(f"{part.name}: running for at most {limit:.0f} s", file=sys.stderr, flush=True)
            result = _run(part, limit, [size, str(scratch), str(output)], output)
        result.write(output)
        print(f"{part.name}: {result.status}", file=sys.stderr, flush=True)
        results.append(result)
        spare = max(0, limit - result.seconds)
        if part.is_needed_by_all and result.status is not Status.PASSED:
            break
    return results


def _run(part: Part, limit: float, arguments: Sequence[str], output: Path) -> Result:
    """Run one part in a new process for at most `limit` seconds, keep its logs, and return its result."""
    Result(part.name).write(output)
    command = [sys.executable, "-m", f"{__package__}.part", part.name, part.function, *arguments]
    started, log_file = time.monotonic(), output / f"{part.name}.log"
    # A short name, since Ray makes its sockets below it.
    with tempfile.TemporaryDirectory(prefix="r", ignore_cleanup_errors=True) as temporary, log_file.open("w") as log:
        process = subprocess.Popen(
            command,
            env=_environment(temporary),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            code = process.wait(limit)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            _end(process)
            if (ray_logs := Path(temporary, "ray/session_latest/logs")).is_dir():
                shutil.make_archive(str(output / f"{part.name}.ray-logs"), "gztar", ray_logs)
    result = Result.read(part.name, output)
    result.seconds = time.monotonic() - started
    if code is None:
        result.status = Status.TIMED_OUT
        result.problems.append(f"It was ended after {limit:.0f} s. {log_file.name} shows where it stood.")
    elif code or result.status is Status.RUNNING:
        result.status = Status.FAILED
        result.problems.append(f"Its process ended with code {code}. See {log_file.name}.")
    return result


def _environment(ray_folder: str) -> dict[str, str]:
    """Return the environment of a part's process, which keeps it off the hub and off any running Ray cluster."""
    # Without cached bytecode, each of Ray's processes would compile all that it imports again.
    dropped = ("RAY_ADDRESS", "PYTHONDONTWRITEBYTECODE")
    return {
        **{name: value for name, value in os.environ.items() if name not in dropped},
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "RAY_TMPDIR": ray_folder,
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",
    }


def _end(process: subprocess.Popen) -> None:
    """End a part's process and all that it started.

    Those still running are aborted first, so that each writes its stack to its log.
    """
    if process.poll() is None:
        family = _family(process.pid)
        for pid in reversed(family):  # the youngest first, before they see their parents go
            with suppress(OSError):
                if sys.platform == "linux":
                    resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
                os.kill(pid, signal.SIGABRT)
        time.sleep(_DUMP_SECONDS)
        for pid in family:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # one that is stuck in the GPU's driver may never end
        process.wait(_DUMP_SECONDS)


def _family(pid: int) -> list[int]:
    """Return the ids of a process and all its descendants, including Ray's, which have left its process group."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family
