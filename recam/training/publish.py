"""End a training job: write its record and its report, apply its gate, and only then publish the system."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from recam.core.digests import digest
from recam.core.environment import library_versions
from recam.core.errors import GateError
from recam.core.formats import FORMAT_VERSION, Replicate
from recam.core.records import Rejection
from recam.outputs import trained
from recam.report.training import judged_accuracy
from recam.report.training_page import training_page
from recam.storage import files, swap
from recam.training.config import FineTuneOptions
from recam.training.rows import TrainingRows, content_digest


def provenance(
    options: FineTuneOptions, read: TrainingRows, settings: dict[str, Any], seconds: float
) -> dict[str, Any]:
    """Return the fields of system.json that say where a system came from: inputs, seed, date, time and versions.

    `settings` are all that shapes the system. Systems that differ only in their seed get the same `family`.
    """
    # `data` and `tuning` depend on the seed, so they are left out with it.
    unseeded = {name: value for name, value in settings.items() if name not in ("data", "tuning")}
    unseeded["recipe"] = {**settings.get("recipe", {}), "seed": None}
    family = digest([unseeded, content_digest(read.labelled)])
    return {
        "inputs": {"train": list(options.train), "dev": list(options.dev)},
        "replicate": dict(Replicate(family=family, seed=options.recipe.seed)),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(seconds, 1),
        "versions": library_versions(),
    }


def publish(
    options: FineTuneOptions,
    draft: str,
    output: str,
    record: dict[str, Any],
    rejected: Sequence[Rejection],
    guard: swap.LeaseCheck,
) -> dict[str, Any]:
    """Publish a trained system by moving its draft folder to the output, and return the content of its system.json.

    The training report is written first. If the accuracy is below `--min-accuracy`, it raises a `GateError` and
    publishes nothing.
    """
    report = files.join(draft, trained.REPORT)
    files.write(report, training_page(output, record, trained.logged_steps(draft)))
    judged({"format_version": FORMAT_VERSION, **record}, options.min_accuracy, report)
    return trained.publish(draft, output, record, rejected, guard)


def judged(description: dict[str, Any], min_accuracy: float | None, place: str) -> dict[str, Any]:
    """Return a trained system's description, or raise a `GateError` if its accuracy is below `min_accuracy`.

    The error tells the user to look at `place`.
    """
    rows, accuracy = judged_accuracy(description)
    if min_accuracy is not None and (accuracy or 0) < min_accuracy:
        raise GateError(
            f"The {rows} accuracy is {accuracy or 0:.2%}, below --min-accuracy {min_accuracy:.2%}. See {place}.\n"
            "Nothing was replaced. To take this system all the same, run the command again without the flag."
        ).with_result(description)
    return description
