"""A job joins the cluster that it was submitted to, or starts a private Ray on this machine."""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from recam.cluster.failures import worker_errors
from recam.cluster.offline import WORKER_ENVIRONMENT, offline_variables
from recam.cluster.ray_internals import starting_locally
from recam.core.environment import is_local
from recam.core.errors import UsageError, first_line

_STRAGGLER_SECONDS = 1  # `ray job stop` kills a job after three


def on_driver_node() -> dict[str, Any]:
    """Return the Ray options for an actor that must live as long as the driver, and needs no CPU of its own."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": here}


def set_verbosity(dataset: Any, verbose: bool) -> None:
    logging.getLogger("ray.data").setLevel(logging.INFO if verbose else logging.CRITICAL)
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = verbose


@contextmanager
def connected(verbose: bool) -> Iterator[None]:
    """Stay connected to Ray during the block. A Ray that the caller had connected to is used, and left running."""
    with nullcontext() if ray.is_initialized() else _own_connection(verbose), worker_errors():
        yield


@contextmanager
def _own_connection(verbose: bool) -> Iterator[None]:
    options = {"logging_level": logging.INFO if verbose else logging.ERROR, "log_to_driver": verbose}
    with tempfile.TemporaryDirectory(prefix="recam-") as home:
        try:
            with nullcontext() if verbose else _core_silenced(), _sigterm_handler_kept():
                if is_local():
                    _start(Path(home), options)
                else:
                    _join(options)
            with _stragglers_awaited():
                yield
        finally:
            ray.shutdown()


@contextmanager
def _stragglers_awaited() -> Iterator[None]:
    """If the block raises, wait briefly for the threads that it started.

    A dataset that is cut short leaves a thread running, and one that calls Ray as it shuts down ends the process.
    """
    before = set(threading.enumerate())
    try:
        yield
    except BaseException:
        deadline = time.monotonic() + _STRAGGLER_SECONDS
        while set(threading.enumerate()) - before and time.monotonic() < deadline:
            time.sleep(0.01)
        raise


@contextmanager
def _sigterm_handler_kept() -> Iterator[None]:
    """Restore the program's SIGTERM handler after the block, in which Ray replaces it by a stack dump."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _core_silenced() -> Iterator[None]:
    """Turn the log of Ray's core off, and discard stderr during the block."""
    # The core logs a false alarm for Ray Data's own actors, and it announces the setting that stops that.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    stderr = os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _join(options: dict) -> None:
    # A submitted job brings its own code and variables, and Ray refuses a second set that overlaps them.
    submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    runtime_env = None if submitted else {"py_modules": [sys.modules["recam"]], "env_vars": WORKER_ENVIRONMENT}
    try:
        ray.init(runtime_env=runtime_env, **options)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UsageError(
            f"No Ray cluster answers at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {first_line(error)}.\n"
            "Send the job with `ray job submit`, or unset RAY_ADDRESS to run on this machine."
        ) from error


def _start(home: Path, options: dict) -> None:
    os.environ.update(offline_variables(home))
    real_home = str(Path.home())
    os.environ["HOME"] = str(home)
    try:
        with starting_locally():
            # Workers get the real home back, for the user's AWS profile and model cache.
            ray.init("local", include_dashboard=False, runtime_env={"env_vars": {"HOME": real_home}}, **options)
    finally:
        os.environ["HOME"] = real_home
