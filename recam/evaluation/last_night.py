"""This module tells a scheduler, or whoever is on call, how the last scoring run of a folder ended."""

import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from recam.core.errors import RecamError
from recam.outputs.history import latest_records
from recam.storage import files, s3
from recam.storage.lease import living_holder

Record = dict[str, Any]

_SEARCHED_RECORDS = 100
_CLOCK_SKEW = 3600  # a record from further ahead must not hide the later runs
_EXIT_CODES = {"done": 0, "gate_failed": 3, "no_input": 4}  # of the records that have none; any other status has 1


def ended_runs(location: str) -> list[Record]:
    """Return the records of the last runs that have ended, the newest first, with `exit_code` and `ended`.

    A killed run has the code 1, and the time when it last wrote its record. A rollback is no run.
    """
    folder = files.normalize(location)
    with s3.short_retries():
        holder, records = living_holder(folder) or {}, latest_records(folder, _SEARCHED_RECORDS)
    running_id = holder.get("progress", {}).get("run")

    def has_ended(record: Record) -> bool:
        is_running = running_id and record["status"] == "unfinished" and record.get("run") == running_id
        return not is_running and record["status"] != "rolled_back"

    runs = [
        {"exit_code": _EXIT_CODES.get(record["status"], 1)} | record | {"ended": _started(record) + record["seconds"]}
        for record in filter(has_ended, reversed(records.values()))
    ]
    # A run that was refused since another had the folder began after that one, and ended before it.
    latest_plausible = time.time() + _CLOCK_SKEW
    return sorted(runs, key=lambda run: run["ended"] if run["ended"] <= latest_plausible else 0, reverse=True)


def _started(record: Record) -> float:
    """Return when a run began, as a timestamp. The time in the run's name goes first, since it is finer."""
    return datetime.fromisoformat(record.get("run", "").partition("-")[0] or record["started"]).timestamp()


def failure_of(runs: Sequence[Record], max_age: float, location: str) -> RecamError | None:
    """Return an error if the newest run failed or none has ended within `max_age` seconds, and else None.

    The error for a failed run has that run's exit code.
    """
    if not runs or time.time() - runs[0]["ended"] > max_age:
        age = timedelta(seconds=round(max_age))
        return RecamError(f"No run on {location} has ended in the last {age}. Check what starts it.")
    if not runs[0]["exit_code"]:
        return None
    error = RecamError(f"The last run, from {runs[0]['started']}, failed: {runs[0].get('error') or 'it was killed'}.")
    error.exit_code = runs[0]["exit_code"]
    return error
