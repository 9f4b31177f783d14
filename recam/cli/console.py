"""Progress to stderr, results to stdout."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from recam.errors import RecamError
from recam.report.terminal import printable

Document = dict[str, Any]


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def run(job: Callable[[], Document], show: Callable[[Document], None], as_json: bool, verbose: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Printable())
    log = logging.getLogger("recam")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)

    def print_result(result: Document) -> None:
        if as_json:
            print(json.dumps(result, indent=2))
        else:
            show(result)

    try:
        result = _quietly(job, verbose)
    except RecamError as error:
        if error.result is not None:
            print_result(error.result)
        raise
    print_result(result)


def _quietly(job: Callable[[], Document], verbose: bool) -> Document:
    with warnings.catch_warnings(), redirect_stdout(sys.stderr):  # Ray prints to stdout
        if not verbose:
            warnings.simplefilter("ignore")
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
            os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        return job()
