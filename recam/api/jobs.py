"""The jobs, asking how one stands, and undoing one."""

from dataclasses import dataclass
from typing import Any

from recam.api.keywords import takes
from recam.core.flags import Location
from recam.core.options import ScoreOptions, SummarizeOptions, TrainOptions


@takes(ScoreOptions)
def score(options: ScoreOptions) -> dict[str, Any]:
    """Run `recam score`, and return what it prints with --json.

    While a gate holds rows back it raises GateError, whose `result` holds the same.
    """
    from recam.scoring import job

    return job.run(options)


@takes(SummarizeOptions)
def summarize(options: SummarizeOptions) -> dict[str, Any]:
    """Run `recam summarize`, and return what it prints with --json."""
    from recam.scoring import job

    return job.run(options)


@takes(TrainOptions)
def train(options: TrainOptions) -> dict[str, Any]:
    """Run `recam train`, and return the content of system.json. With `preset="best"` there is no `system`."""
    from recam.training import dispatch

    return dispatch.train(options)


@dataclass(frozen=True)
class _OutputOption:
    output: Location


@takes(_OutputOption)
def rollback(options: _OutputOption) -> dict[str, Any]:
    """Run `recam rollback`, and return what it prints with --json."""
    from recam.scoring import job

    return job.rollback(options.output)


@takes(_OutputOption)
def status(options: _OutputOption) -> dict[str, Any]:
    """Run `recam status`, and return what it prints with --json."""
    from recam.evaluation.status import status

    return status(options.output)
