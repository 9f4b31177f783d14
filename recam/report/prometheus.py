"""Format the status of a results folder as Prometheus gauges."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Gauge, generate_latest


class _Figure(NamedTuple):
    name: str
    meaning: str
    value: float | Mapping[str, float | None] | None  # a mapping has a value for each subtask; None is left out


def as_prometheus(status: dict[str, Any], runs: Sequence[dict[str, Any]], hourly_price: float | None) -> str:
    """Return a folder's status in Prometheus's text format. `runs` are the ended runs' records, the newest first."""
    registry, output = CollectorRegistry(), status["output"]
    last_run_gauges = _of_last_run(runs[0], hourly_price) if runs else ()
    for name, meaning, value in (*_of_folder(status, runs), *last_run_gauges):
        if isinstance(value, Mapping):
            gauge = Gauge(f"recam_{name}", meaning, ["output", "subtask"], registry=registry)
            for subtask, share in value.items():
                if share is not None:
                    gauge.labels(output, subtask).set(share)
        elif value is not None:
            Gauge(f"recam_{name}", meaning, ["output"], registry=registry).labels(output).set(value)
    return generate_latest(registry).decode()


def _of_folder(status: dict[str, Any], runs: Sequence[dict[str, Any]]) -> Iterator[_Figure]:
    metrics = status["metrics"] or {}
    rows, fast = metrics.get("rows", {}), metrics.get("fast", {})
    last_success = next((run["ended"] for run in runs if run["exit_code"] == 0), 0)
    yield _Figure("running", "1 while a run is going.", bool(status["running"]))
    yield _Figure("last_success_timestamp_seconds", "When a run last ended with 0, or 0 if none has.", last_success)
    yield _Figure("published_rows", "The published predictions.", rows.get("scored", 0))
    yield _Figure("rejected_rows", "The published rejections.", rows.get("rejected", 0))
    yield _Figure("held_rows", "The rows that are held back.", sum(hold["rows"] for hold in status["held"]))
    yield _Figure("accuracy_ratio", "The accuracy of the published rows.", _accuracies(metrics))
    yield _Figure("agreement_ratio", "The last audit of --fast.", (fast.get("audit") or {}).get("agreement"))
    yield _Figure("promised_agreement_ratio", "What --fast promises.", fast.get("promised"))


def _of_last_run(run: dict[str, Any], hourly_price: float | None) -> Iterator[_Figure]:
    new, work, seconds = run.get("new", {}), run.get("work", {}), run["seconds"]
    worker_seconds = work.get("workers", 0) * seconds
    pace = work["rows"] / seconds if work and seconds else None
    cost = None if hourly_price is None else hourly_price * worker_seconds / 3600
    yield _Figure("last_run_timestamp_seconds", "When the last run ended.", run["ended"])
    yield _Figure("last_run_exit_code", "The last run's exit code, or 1 if it was killed.", run["exit_code"])
    yield _Figure("last_run_duration_seconds", "How long the last run took.", seconds)
    yield _Figure("last_run_new_rows", "The last run's new predictions, published or held.", new.get("scored", 0))
    yield _Figure("last_run_rejected_rows", "The last run's new rejections.", new.get("rejected", 0))
    yield _Figure("last_run_accuracy_ratio", "The accuracy of the last run's new rows.", _accuracies(new))
    yield _Figure("last_run_rows_per_second", "The last run's rows for a model, over its duration.", pace)
    yield _Figure("last_run_worker_seconds", "The last run's duration times its workers.", worker_seconds)
    yield _Figure("last_run_cost", "The last run's worker hours times --hourly-price.", cost)


def _accuracies(counts: dict[str, Any]) -> dict[str, float | None]:
    return {name: subtask.get("accuracy") for name, subtask in counts.get("subtasks", {}).items()}
