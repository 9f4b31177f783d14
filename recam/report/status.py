"""Print the output of `recam status`."""

from collections.abc import Iterator
from typing import Any

from recam.core.formats import ANY_SUBTASK
from recam.core.wording import counted
from recam.report.terminal import duration, new_table, one_line, percent, print_table


def print_status(status: dict[str, Any]) -> None:
    print(*map(one_line, _lines(status)), sep="\n")
    if not status["runs"]:
        return
    table = new_table("Started (UTC)", "Status", "Exit code", "New rows", "Lost rows", "Took")
    for run in status["runs"]:
        counts = ("-" if run[name] is None else f"{run[name]:,}" for name in ("exit_code", "new_rows", "lost_rows"))
        took = "-" if run["status"] in ("running", "killed") else duration(run["seconds"])
        table.add_row(_time(run), one_line(run["status"]).replace("_", " "), *counts, took)
    print()
    print_table(table, *(one_line(f"{_time(run)}: {run['error']}.") for run in status["runs"] if run["error"]))


def _lines(status: dict[str, Any]) -> Iterator[str]:
    yield _going(status["running"]) if status["running"] else "No run is going."
    if status["half_published"]:
        yield "The last run died while it published. The next run finishes that."
    for subtask, system in status["system"].items():
        yield f"System: {system}" if subtask == ANY_SUBTASK else f"System for subtask {subtask}: {system}"
    if metrics := status["metrics"]:
        kind = "A sample" if "sample" in metrics else "Published"
        yield f"{kind}: {counted(metrics['rows']['scored'], 'row')}, and {metrics['rows']['rejected']:,} rejected."
        for name, subtask in metrics["subtasks"].items():
            if subtask["labelled"]:
                yield f"Accuracy on subtask {name}: {percent(subtask['accuracy'])}"
        yield from ("{source} cannot be read: {reason}.".format(**file) for file in metrics.get("unreadable", [])[:5])
    for hold in status["held"]:
        failures, shards = "; ".join(hold["failed_gates"]), list(hold["shards"])
        named = ", ".join(shards[:3]) + (f" and {counted(len(shards) - 3, 'more shard')}" if len(shards) > 3 else "")
        lost = f" Publishing that would take {counted(hold['lost'], 'row')} away." if hold["lost"] else ""
        yield f"Held since {hold['since']}: {counted(hold['rows'], 'row')} of {named}: {failures}.{lost}"
    if runs := [publication["run"] for publication in status["publications"] if publication["run"]]:
        yield f"Published by the run {runs[0]}."
        yield from (f"`recam rollback --to` can go back to {run}." for run in runs[1:])


def _going(run: dict[str, Any]) -> str:
    """Return a sentence that says where a run in progress is running, and how far it has come."""
    phase = f": {run['phase']}" if "phase" in run else ""
    rows = f", {run['done']:,} of {run['total']:,} rows" if "total" in run else ""
    left = f", {duration(run['seconds_left'])} left" if run.get("seconds_left") else ""
    return f"A run is going, as process {run['process']} on {run['host']}{phase}{rows}{left}."


def _time(run: dict[str, Any]) -> str:
    return one_line(run["started"].replace("T", " ")[:19])
