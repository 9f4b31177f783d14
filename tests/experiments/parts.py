"""These stand-in parts of `make gpu-check` end in every way that a part can."""

import os
import subprocess
import sys
import threading

from benchmarks.gpu_check.results import Finding


def hangs(job):
    # The daemon has a session of its own, as Ray's daemons do.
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
