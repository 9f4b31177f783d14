"""The two jobs, and undoing one."""

from dataclasses import dataclass
from typing import Any

from recam.api.keywords import takes
from recam.core.flags import Location
from recam.core.options import ScoreOptions, TrainOptions


@takes(ScoreOptions)
def score(options: ScoreOptions) -> dict[str, Any]:
    """Run `recam score`, and return what it prints with --json.

    While a gate holds rows back it raises GateError, whose `result` holds the same.
    """
    from recam.scoring import job

    return job.run(options)


@takes(TrainOptions)
def train(options: TrainOptions) -> dict[str, Any]:
    """Run `recam train`, and return the content of system.json. With `preset="best"` there is no `system`."""
    from recam.training import recipes

    return recipes.train(options)


@dataclass(frozen=True)
class _RollbackOptions:
    output: Location


@takes(_RollbackOptions)
def rollback(options: _RollbackOptions) -> dict[str, Any]:
    """Run `recam rollback`, and return what it prints with --json."""
    from recam.scoring import job

    return job.rollback(options.output)
