"""Run one part of the GPU check as a process of its own, which writes its result anew after each finding."""

import gc
import logging
import os
import sys
import traceback
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.gpu_check.results import Job, Result, Status
from recam.core.imports import importing


def main(name: str, function: str, size: str, scratch: str, output: str) -> None:
    logging.basicConfig(format="%(relativeCreated)7.0f ms  %(message)s")
    log = logging.getLogger("recam")
    log.setLevel(logging.INFO)
    job, result = Job(size, Path(scratch), Path(output)), Result(name)
    try:
        with importing():
            findings = resolve_name(function)
            gc.freeze()
        for finding in findings(job):
            log.info("Found %s: %s", finding.name, finding.problem or finding.note or finding.value)
            result.add(finding)
            result.write(job.output)
    except Exception as error:
        traceback.print_exc()
        result.problems.append(f"{type(error).__name__}: {error}".splitlines()[0])
    result.status = Status.FAILED if result.problems else Status.PASSED
    result.write(job.output)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # tearing torch down takes a second, and the output is not buffered
