"""This module reports how an output folder stands, from its small documents alone, and changes nothing."""

from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import RESULTS_FORMAT_VERSION, SystemSpec
from recam.outputs import trained
from recam.outputs.copies import METRICS
from recam.outputs.folder import SAMPLE, overview
from recam.outputs.history import latest_records
from recam.storage import files, s3, swap
from recam.storage.documents import document_bytes
from recam.storage.lease import living_holder

_RUN_FIELDS = ("run", "started", "seconds", "status", "exit_code", "error", "submission_id", "inputs", "system")


def status(location: str, shown: int = 5) -> dict[str, Any]:
    """Return the status of an output folder: its metrics, held-back rows, running job and last `shown` runs.

    It also names the system and the publications. Raise UsageError if the folder holds no run.
    """
    folder = files.normalize(location)
    with s3.short_retries():
        holder, stored, records = living_holder(folder), overview(folder), latest_records(folder, shown)
        description = None if stored.run else trained.read_description(folder)
        metrics_file = files.read_versioned(files.join(folder, METRICS))
        copied_metrics = metrics_file[0] if metrics_file else None
        lags_log = stored.publications and copied_metrics != document_bytes(stored.metrics)
        is_half_published = not holder and bool(lags_log or swap.pending_plan(folder))
    if not (holder or stored.run or records or description):
        sample = files.join(folder, SAMPLE)
        if overview(sample).run:
            raise UsageError(f"{folder} holds only a sample. For that, give {sample}.")
        raise UsageError(f"{folder} holds no run. Give the --output of `recam score`, `summarize` or `train`.")
    trained_system = {"*": SystemSpec(**description["system"])} if description else {}
    systems = stored.run.settings.systems if stored.run else trained_system
    progress = holder.get("progress", {}) if holder else {}
    return {
        "format_version": RESULTS_FORMAT_VERSION,
        "output": folder,
        "running": holder and {"host": holder.get("host"), "process": holder.get("process"), **progress},
        "half_published": is_half_published,
        "system": {subtask: system.describe() for subtask, system in systems.items()},
        "revisions": {model.name: model.revision for system in systems.values() for model in system.models},
        "metrics": stored.metrics or None,
        "held": stored.held,
        "publications": stored.publications,
        "runs": [_describe_run(record, progress.get("run")) for record in reversed(records.values())],
    }


def _describe_run(record: dict[str, Any], running_id: str | None) -> dict[str, Any]:
    run = {name: record.get(name) for name in _RUN_FIELDS}
    if run["status"] == "unfinished":
        run["status"] = "running" if running_id and run["run"] == running_id else "killed"
    return run | {
        "new_rows": record.get("new", {}).get("scored"),
        "lost_rows": sum(record.get("lost", {}).values()),
        "added_shards": len(record.get("added", ())),
    }
