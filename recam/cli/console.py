"""Run a command's job with its progress on stderr and its result on stdout."""

import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any

from recam.core.errors import RecamError, describe_failure
from recam.core.formats import FORMAT_VERSION
from recam.report.terminal import printable


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since the progress bar swaps it for one that prints above the bar.
        with suppress(OSError):  # a closed pipe must not end the job
            print(printable(self.format(record)), file=sys.stderr, flush=True)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


def print_failure(error: BaseException) -> None:
    """Print a failure as JSON, together with the job's result if it got far enough to have one."""
    print_json({"format_version": FORMAT_VERSION, **(getattr(error, "result", None) or {}), **describe_failure(error)})


def run(
    job: Callable[[], dict[str, Any]], show: Callable[[dict[str, Any]], None], verbose: bool, resumes: bool
) -> None:
    """Run `job` with its log on stderr, and print its result with `show`.

    `resumes` says that the job keeps its finished work when it is stopped, which the user is then told.
    """
    log = logging.getLogger("recam")
    log.handlers, log.propagate = [_ToStderr()], False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)

    # `ray job stop`, a container's end and `timeout` all send SIGTERM.
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):  # Ray prints to stdout
            if not verbose:
                warnings.simplefilter("ignore")
                os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
                os.environ.setdefault("HF_HUB_VERBOSITY", "error")
            result = job()
    except RecamError as error:
        if error.result is not None and show is not print_json:
            show(error.result)
        raise
    except KeyboardInterrupt:
        log.warning("Stopped. Finished work is kept: run the same command to go on." if resumes else "Stopped.")
        raise
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
    show(result)
