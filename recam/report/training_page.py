"""A trained folder's report.html: its curves, and why each stage's checkpoint was kept."""

import math
from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean
from typing import Any

from recam.core.formats import Recipe, SystemSpec
from recam.core.records import chunks
from recam.report.html import render
from recam.report.training import judged_accuracy, kept_evaluation, verdict

_MOST_POINTS = 100  # of a curve; each is the mean of its steps

Line = dict[str, Any]

# A title, how to write a value, and the figures of steps.jsonl that are drawn.
_CHARTS = (
    ("Loss", "{:.3g}", {"loss": "training", "held_out_loss": "held out, among the options"}),
    ("Accuracy", "{:.0%}", {"held_out_accuracy": "held out", "dev_accuracy": "dev"}),
    ("Learning rate", "{:.2g}", {"learning_rate": ""}),
    ("Examples a second", "{:,.1f}", {"examples_per_second": ""}),
)


def training_page(folder: str, record: dict[str, Any], steps: Sequence[Line]) -> bytes:
    system, recipe = SystemSpec(**record["system"]), Recipe(**record.get("recipe", {}))
    stages = [
        {
            **stage,
            "verdict": verdict(stage),
            "why_kept": _why_kept(stage),
            "recipe": dict(recipe.of_stage(stage["name"])) | {"batch_size": stage["batch_size"]},
            "charts": _charts([line for line in steps if line["stage"] == stage["name"]], stage["kept_step"]),
        }
        for stage in record.get("tuning", record).get("stages", [])
    ]
    rows, accuracy = judged_accuracy(record)
    duration = timedelta(seconds=round(record["seconds"]))
    content = {"system": system, "stages": stages, "rows": rows, "accuracy": accuracy, "duration": duration}
    return render("training.html", folder=folder, record=record, **content)


def _why_kept(stage: dict[str, Any]) -> str:
    kept, step = kept_evaluation(stage), f"Step {stage['kept_step']:,} is kept"
    if kept["held_out"] is None:
        return f"{step}, since it is the last and no held-out rows could choose."
    if any(one["held_out"] >= kept["held_out"] for one in stage["evaluations"][1:] if one is not kept):
        return f"{step}: among the checkpoints with the best held-out accuracy, it has the lowest held-out loss."
    if stage["evaluations"][0]["held_out"] > kept["held_out"]:
        return f"{step}: it has the best held-out accuracy but for the untrained head, which is never kept."
    return f"{step}, since it has the best held-out accuracy."


def _charts(lines: Sequence[Line], kept_step: int) -> list[dict[str, Any]]:
    charts, last = [], max((line["step"] for line in lines), default=0) or 1
    for title, form, labels in _CHARTS:
        curves = {label: points for name, label in labels.items() if (points := _points(lines, name))}
        if not curves:
            continue
        high = 1 if title == "Accuracy" else max(value for points in curves.values() for _, value in points) or 1
        drawn = {
            label: [(round(100 * step / last, 2), round(100 - 100 * value / high, 2)) for step, value in points]
            for label, points in curves.items()
        }
        kept = round(100 * kept_step / last, 2)
        charts.append({"title": title, "high": form.format(high), "last": last, "kept": kept, "curves": drawn})
    return charts


def _points(lines: Sequence[Line], name: str) -> list[tuple[float, float]]:
    own = [line for line in lines if name in line]
    groups = chunks(own, math.ceil(len(own) / _MOST_POINTS))
    return [(fmean(line["step"] for line in group), fmean(line[name] for line in group)) for group in groups]
