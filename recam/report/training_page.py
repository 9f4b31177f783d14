"""Build a trained folder's report.html, which has the curves and says why each stage's checkpoint was kept."""

import math
from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean
from typing import Any

from recam.core.formats import Recipe, SystemDocument
from recam.core.records import chunks
from recam.report.html import render
from recam.report.intervals import with_wilson_interval
from recam.report.origins import starting_models
from recam.report.training import judged_accuracy, kept_evaluation, verdict

_MOST_POINTS = 100  # of a curve; each is the mean of its steps

Line = dict[str, Any]  # of steps.jsonl

# A title, how to write a value, and the figures of steps.jsonl that are drawn.
_CHARTS = (
    ("Loss", "{:.3g}", {"loss": "training", "held_out_loss": "held out, among the options"}),
    ("Accuracy", "{:.0%}", {"held_out_accuracy": "held out", "dev_accuracy": "dev"}),
    ("Learning rate", "{:.2g}", {"learning_rate": ""}),
    ("Examples a second", "{:,g}", {"examples_per_second": ""}),
)


def training_page(folder: str, record: dict[str, Any], steps: Sequence[Line]) -> bytes:
    """Return the HTML report of a training job, from the content of its system.json and its logged steps."""
    document, recipe = SystemDocument(**record), Recipe(**record.get("recipe", {}))
    tuning = record.get("tuning", record)  # `best` keeps the account of its fine-tuning apart from its ensemble's
    stages = [
        {
            **stage,
            "verdict": verdict(stage),
            "why_kept": _why_kept(stage),
            "recipe": recipe.of_stage(stage["name"]).model_dump() | {"batch_size": stage["batch_size"]},
            "measured": [part for part in ("held_out", "dev") if stage["evaluations"][0][part] is not None],
            "charts": _charts([line for line in steps if line["stage"] == stage["name"]], stage["kept_step"]),
        }
        for stage in tuning.get("stages", [])
    ]
    judged_on, accuracy = judged_accuracy(record)
    return render(
        "training.html",
        folder=folder,
        record=record,
        system=document.system,
        starting_models=starting_models(document),
        stages=stages,
        stage_rows=tuning["rows"],
        judged_on=judged_on,
        accuracy=accuracy,
        judged_rows=_judged_rows(record["rows"]),
        duration=timedelta(seconds=round(record["seconds"])),
        with_wilson_interval=with_wilson_interval,
    )


def _judged_rows(rows: dict[str, int]) -> int:
    """Return how many rows a trained system's reported accuracy was measured on.

    Those are the dev rows, or else the held-out rows, or else an ensemble's training rows.
    """
    return rows["dev"] or rows.get("held_out", rows["train"])


def _why_kept(stage: dict[str, Any]) -> str:
    kept, step = kept_evaluation(stage), f"Step {stage['kept_step']:,} is kept"
    if kept["held_out"] is None:
        return f"{step}, since it is the last and no held-out rows could choose."
    if any(other["held_out"] >= kept["held_out"] for other in stage["evaluations"][1:] if other is not kept):
        return f"{step}: among the checkpoints with the best held-out accuracy, it has the lowest held-out loss."
    if stage["evaluations"][0]["held_out"] > kept["held_out"]:
        return f"{step}: it has the best held-out accuracy except for the untrained head, which is never kept."
    return f"{step}, since it has the best held-out accuracy."


def _charts(lines: Sequence[Line], kept_step: int) -> list[dict[str, Any]]:
    """Return the curves and axis ticks of the charts, such as loss and accuracy, for one stage's training steps.

    Coordinates are percentages, from a chart's top left.
    """
    charts, last = [], max((line["step"] for line in lines), default=0) or 1
    for title, form, labels in _CHARTS:
        curves = {label: points for name, label in labels.items() if (points := _points(lines, name))}
        if not curves:
            continue
        highest = max(value for points in curves.values() for _, value in points)
        high = 1 if title == "Accuracy" else _round_up(highest)
        drawn = {
            label: [(round(100 * step / last, 2), round(100 - 100 * value / high, 2)) for step, value in points]
            for label, points in curves.items()
        }
        kept = round(100 * kept_step / last, 2)
        ticks = [form.format(value) for value in (0, high / 2, high)]
        charts.append({"title": title, "y_ticks": ticks, "last": last, "kept": kept, "curves": drawn})
    return charts


def _round_up(value: float) -> float:
    """Return a round number that is at least `value`, for the top of an axis."""
    if not 0 < value < math.inf:
        return 1
    power = 10 ** math.floor(math.log10(value))
    return power * next((factor for factor in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8) if power * factor >= value), 10)


def _points(lines: Sequence[Line], name: str) -> list[tuple[float, float]]:
    """Return the (step, value) points of the training curve `name`, averaging neighbouring steps to keep them few."""
    logged = [line for line in lines if name in line]
    groups = chunks(logged, math.ceil(len(logged) / _MOST_POINTS))
    return [(fmean(line["step"] for line in group), fmean(line[name] for line in group)) for group in groups]
