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
    """Answer every question in the input files as `recam score` does, and write the results to `output`.

    Return the metrics that the command prints with --json. While a failed quality gate holds rows back it raises
    GateError, whose `result` holds the same figures.
    """
    from recam.scoring import job

    return job.run(options)


@takes(SummarizeOptions)
def summarize(options: SummarizeOptions) -> dict[str, Any]:
    """Summarize every passage in the input files as `recam summarize` does, and write the summaries to `output`.

    Return the metrics that the command prints with --json.
    """
    from recam.scoring import job

    return job.run(options)


@takes(TrainOptions)
def train(options: TrainOptions) -> dict[str, Any]:
    """Fine-tune a system or train an ensemble as `recam train` does, and write it to the folder `output`.

    Return the content of its system.json. With `preset="best"`, give no `system`.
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
    """Restore an output folder to what it held before its last publication, as `recam rollback` does.

    With `to`, go back to what that run published, and with `dry_run` change nothing. Return the report that the command
    prints with --json.
    """
    from recam.scoring import maintenance

    return maintenance.rollback(options.output, options.to, options.dry_run)


@takes(_VacuumOptions)
def vacuum(options: _VacuumOptions) -> dict[str, Any]:
    """Delete the files that an output folder keeps only for rollbacks, as `recam vacuum` does.

    It can also drop the caches and the stored excerpts of the input. Return the report that the command prints with
    --json.
    """
    from recam.scoring import maintenance

    return maintenance.vacuum(options.output, options.drop_excerpts, options.drop_caches)


@takes(_ReadOptions)
def read_predictions(options: _ReadOptions) -> "pa.Table":
    """Return all the published predictions in an output folder as an Arrow table, optionally only some columns.

    They all come from one publication, even while a run is publishing the next.
    """
    from recam.outputs.runs import FinishedRun

    return FinishedRun.open(options.output).table(list(options.columns) or None)


@takes(_OutputOption)
def status(options: _OutputOption) -> dict[str, Any]:
    """Return an output folder's metrics, running job, recent runs and rows held back by a quality gate.

    The result is what `recam status --json` prints.
    """
    from recam.evaluation.status import status

    return status(options.output)
