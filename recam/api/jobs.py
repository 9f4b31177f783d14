"""The jobs, and what can be done with the folders that they write."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from recam.api.keywords import takes
from recam.core.flags import Location, Name, Names
from recam.core.options import ScoreOptions, SummarizeOptions, TrainOptions

if TYPE_CHECKING:
    import pyarrow as pa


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


@dataclass(frozen=True)
class _RollbackOptions(_OutputOption):
    to: Name | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class _VacuumOptions(_OutputOption):
    drop_caches: bool = False
    drop_excerpts: bool = False


@dataclass(frozen=True)
class _ReadOptions(_OutputOption):
    columns: Names = ()


@takes(_RollbackOptions)
def rollback(options: _RollbackOptions) -> dict[str, Any]:
    """Run `recam rollback`, and return what it prints with --json."""
    from recam.scoring import maintenance

    return maintenance.rollback(options.output, options.to, options.dry_run)


@takes(_VacuumOptions)
def vacuum(options: _VacuumOptions) -> dict[str, Any]:
    """Run `recam vacuum`, and return what it prints with --json."""
    from recam.scoring import maintenance

    return maintenance.vacuum(options.output, options.drop_excerpts, options.drop_caches)


@takes(_ReadOptions)
def read_predictions(options: _ReadOptions) -> "pa.Table":
    """Return the predictions of one whole publication as an Arrow table, even while a run is publishing the next."""
    from recam.outputs.runs import FinishedRun

    return FinishedRun.open(options.output).table(list(options.columns) or None)


@takes(_OutputOption)
def status(options: _OutputOption) -> dict[str, Any]:
    """Run `recam status`, and return what it prints with --json."""
    from recam.evaluation.status import status

    return status(options.output)
