"""How an output folder stands, from its small documents alone. Nothing is changed."""

from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION, SystemSpec
from recam.outputs import holds, trained
from recam.outputs.history import latest_records
from recam.outputs.results import REFUSAL, SAMPLE, stored_metrics, stored_settings
from recam.storage import files, s3, swap
from recam.storage.lease import living_holder

_OF_A_RUN = ("run", "started", "seconds", "status", "exit_code", "error", "submission_id", "inputs", "system")


def status(location: str, shown: int = 5) -> dict[str, Any]:
    folder = files.normalize(location)
    with s3.short_retries():
        holder, settings, metrics = living_holder(folder), stored_settings(folder), stored_metrics(folder)
        records, description = latest_records(folder, shown), None if settings else trained.read_description(folder)
        held = [hold for name in (holds.NAME, REFUSAL) for hold in holds.read_holds(files.join(folder, name))]
        is_half_published = not holder and bool(files.stat(files.join(folder, swap.PLAN)))
    if not (holder or settings or records or description):
        if stored_settings(sample := files.join(folder, SAMPLE)):
            raise UsageError(f"{folder} holds only a sample. For that, give {sample}.")
        raise UsageError(f"{folder} holds no run. Give the --output of `recam score`, `summarize` or `train`.")
    systems = settings.systems if settings else {"*": SystemSpec(**description["system"])} if description else {}
    progress = holder.get("progress", {}) if holder else {}
    return {
        "format_version": FORMAT_VERSION,
        "output": folder,
        "running": holder and {"host": holder.get("host"), "process": holder.get("process"), **progress},
        "half_published": is_half_published,
        "system": {subtask: system.describe() for subtask, system in systems.items()},
        "revisions": {model.name: model.revision for system in systems.values() for model in system.models},
        "metrics": metrics or None,
        "held": [hold.describe() for hold in held],
        "runs": [_run(record, progress.get("run")) for record in reversed(records)],
    }


def _run(record: dict[str, Any], going: str | None) -> dict[str, Any]:
    run = {name: record.get(name) for name in _OF_A_RUN}
    if run["status"] == "unfinished":
        run["status"] = "running" if going and run["run"] == going else "killed"
    return run | {"new_rows": record.get("new", {}).get("scored"), "added_shards": len(record.get("added", ()))}
