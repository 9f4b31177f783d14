"""`recam rollback` and `recam vacuum` change a folder of results without scoring."""

import logging
from typing import Any

from recam.cluster.job_context import open_job
from recam.core.errors import UsageError, first_line
from recam.core.formats import RESULTS_FORMAT_VERSION
from recam.outputs import replaced_files
from recam.outputs.folder import overview, read_log, take_over
from recam.outputs.history import RunRecord
from recam.outputs.rollback import Rollback
from recam.outputs.runs import FinishedRun
from recam.outputs.vacuum import vacuum as vacuum_results
from recam.report.page import write_report
from recam.storage import files

log = logging.getLogger(__name__)


def rollback(location: str, to: str | None = None, dry_run: bool = False) -> dict[str, Any]:
    with open_job(location) as context:
        output = context.output
        if not overview(output).run:
            if to:
                raise UsageError(f"{output} holds no results of a scoring run. Leave out --to.")
            context.end_checks()
            return replaced_files.restore(output, dry_run) | {"dry_run": dry_run}
        if dry_run:
            return Rollback(output, read_log(output), to).describe() | {"dry_run": True}
        results, copies = take_over(output, context.lock().renew)
        step_back = Rollback(output, results, to)
        outcome: dict[str, Any] = step_back.describe() | {"dry_run": False}
        context.supervisor.let_finish()
        step_back.commit()
        copies.update()
        RunRecord(output).write("rolled_back", error=None, exit_code=0, undone=outcome["runs"])
        report_quietly(FinishedRun(output, results, outcome["metrics"]))
    return outcome


def vacuum(location: str, drop_excerpts: bool = False, drop_caches: bool = False) -> dict[str, Any]:
    with open_job(location) as context:
        output = context.output
        if overview(output).run:
            results, copies = take_over(output, context.lock().renew)
            deleted = vacuum_results(results, copies, drop_excerpts, drop_caches)
            if results.head.metrics:
                report_quietly(FinishedRun(output, results, results.head.metrics))
        elif files.complete_name(f"{output}/") is None:
            raise UsageError(f"There is no folder {output}. Give the --output of a command that has ended.")
        elif drop_excerpts or drop_caches:
            raise UsageError(
                f"{output} holds no results of a scoring run. Leave out --drop-excerpts and --drop-caches."
            )
        else:
            context.end_checks()
            deleted = replaced_files.delete(output)
    size = sum(file.size for file in deleted)
    return {"format_version": RESULTS_FORMAT_VERSION, "output": output, "files": len(deleted), "bytes": size}


def report_quietly(run: FinishedRun) -> None:
    """Write a run's HTML report, and only warn if that fails, since it must not cost a night's results."""
    try:
        write_report(run, remembers=True)
    except Exception as error:
        log.debug("", exc_info=True)
        log.warning("The report was not written: %s. `recam report` tries again.", first_line(error))
