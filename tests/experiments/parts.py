"""Parts for `make gpu-check` that end in every way."""

import os
import subprocess
import sys
import threading

from benchmarks.gpu_check.results import Finding


def hangs(job):
    # In a session of its own, as Ray's daemons are.
    daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    yield Finding("daemon", daemon.pid)
    threading.Event().wait()


def crashes(job):
    os._exit(7)


def raises(job):
    raise ValueError("no such kernel")


def disagrees(job):
    yield Finding("scores", 1, problem="too far")


def passes(job):
    yield Finding("size", job.size)
