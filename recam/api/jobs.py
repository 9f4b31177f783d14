"""Run the jobs from Python, and read or maintain the folders that they write."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from recam.api.keywords import takes
from recam.core.flags import Location, Name, Names
from recam.core.options import ScoreOptions, SummarizeOptions, TrainOptions

if TYPE_CHECKING:
    import pyarrow as pa


@takes(ScoreOptions)
def score(options: ScoreOptions) -> dict[str, Any]:
    """Answer every question in the inputs as `recam score` does, and return what that prints with --json.

    While a gate holds rows back it raises GateError, whose `result` holds the same figures.
    """
    from recam.scoring import job

    return job.run(options)


@takes(SummarizeOptions)
def summarize(options: SummarizeOptions) -> dict[str, Any]:
    """Summarize every passage in the inputs as `recam summarize` does, and return what that prints with --json."""
    from recam.scoring import job

    return job.run(options)


@takes(TrainOptions)
def train(options: TrainOptions) -> dict[str, Any]:
    """Fine-tune a system as `recam train` does, and return the content of its system.json.

    With `preset="best"`, give no `system`.
    """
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
    """Undo an output's last publication as `recam rollback` does, and return what that prints with --json."""
    from recam.scoring import maintenance

    return maintenance.rollback(options.output, options.to, options.dry_run)


@takes(_VacuumOptions)
def vacuum(options: _VacuumOptions) -> dict[str, Any]:
    """Delete what an output keeps for rollbacks as `recam vacuum` does, and return what that prints with --json."""
    from recam.scoring import maintenance

    return maintenance.vacuum(options.output, options.drop_excerpts, options.drop_caches)


@takes(_ReadOptions)
def read_predictions(options: _ReadOptions) -> "pa.Table":
    """Return the predictions of one whole publication as an Arrow table, even while a run is publishing the next."""
    from recam.outputs.runs import FinishedRun

    return FinishedRun.open(options.output).table(list(options.columns) or None)


@takes(_OutputOption)
def status(options: _OutputOption) -> dict[str, Any]:
    """Return the progress, recent runs and held rows of an output, as `recam status --json` prints them."""
    from recam.evaluation.status import status

    return status(options.output)
