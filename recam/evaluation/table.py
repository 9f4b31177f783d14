"""Any number of runs, and other programs' predictions, as a paper's table. Each is tested against the first."""

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from recam.core.digests import digest
from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION, RowFormat, SystemSpec
from recam.core.metrics import accuracy_of, crossing_of
from recam.core.significance import ALPHA, holm, mcnemar
from recam.evaluation.compare import is_same_row, side_by_side
from recam.evaluation.evaluate import relabelled
from recam.outputs.runs import FinishedRun
from recam.storage import files

Predictions = FinishedRun | str  # the second is a file from another program

_NONE, _LEFT_OUT = -1, -2  # no label or no answer; a row that the run lacks, or was trained on


@dataclass(frozen=True)
class _Entry:
    source: Predictions
    answers: np.ndarray  # for each row of the first run

    @property
    def location(self) -> str:
        return self.source if isinstance(self.source, str) else self.source.folder


def table(sources: Sequence[Predictions], form: RowFormat) -> dict[str, Any]:
    """On the labelled rows that all runs have, and none was trained on. A row takes a byte for each run."""
    reference = next((source for source in sources if isinstance(source, FinishedRun)), None)
    if not reference:
        raise UsageError("Give at least one output of `recam score`, which has the rows and their labels.")
    names = sorted(reference.counts.scored)
    places, own_labels = array("i"), array("b")
    for row in reference.predictions():
        places.append(names.index(row["subtask"]))
        own_labels.append(_NONE if row["label"] is None else row["label"])
    labels = np.array(own_labels)
    entries = [_Entry(one, np.fromiter(_answers(reference, one, form, labels), np.int8)) for one in sources]
    usable = np.all([labels != _NONE, *(entry.answers != _LEFT_OUT for entry in entries)], axis=0)
    if not usable.any():
        raise UsageError("The runs have no labelled row in common that none of them was trained on.")

    groups, cells = _by_family(entries), []
    for place, subtask in enumerate(names):
        if (rows := usable & (np.array(places) == place)).any():
            rights = [np.array([entry.answers[rows] == labels[rows] for entry in group]) for group in groups]
            for number, (group, right) in enumerate(zip(groups, rights, strict=True)):
                source = group[0].source
                crossing = None if isinstance(source, str) else crossing_of(source.settings, subtask)
                cells.append((number, crossing or subtask, _figures(right, rights[0] if number else None)))
    tested = [figures for number, _, figures in cells if number]
    for figures, p_value in zip(tested, holm([figures["p_value"] for figures in tested]), strict=True):
        figures |= {"p_value": p_value, "significant": p_value < ALPHA}
    systems = [
        {
            "name": name,
            "runs": [entry.location for entry in group],
            "subtasks": {subtask: figures for own, subtask, figures in cells if own == number},
        }
        for number, (name, group) in enumerate(zip(_names(groups), groups, strict=True))
    ]
    left_out = int((~usable).sum())
    return {"format_version": FORMAT_VERSION, "systems": systems, "tests": len(tested), "left_out": left_out}


def _answers(reference: FinishedRun, source: Predictions, form: RowFormat, labels: np.ndarray) -> Iterator[int]:
    """`labels` gains those that only this run has."""
    if isinstance(source, str):
        form = form.model_copy(update={"column": {"label": ("prediction",), **form.column}})
        yield from (_NONE if row["label"] is None else row["label"] for row in relabelled(reference, source, form))
        return
    for place, (a, b) in enumerate((a, b) for a, b in side_by_side(reference, source) if a):
        a["label"] = None if labels[place] == _NONE else int(labels[place])
        if not b or b["seen"] or not is_same_row(a, b):
            yield _LEFT_OUT
        else:
            labels[place] = labels[place] if b["label"] is None else b["label"]
            yield _NONE if b["prediction"] is None else b["prediction"]


def _by_family(entries: Sequence[_Entry]) -> list[list[_Entry]]:
    """Runs that differ only in their systems' seeds are one group, in which no seed counts twice."""
    groups: dict[object, dict[str, _Entry]] = defaultdict(dict)
    for number, entry in enumerate(entries):
        if isinstance(entry.source, str):
            groups[number][""] = entry
            continue
        settings = entry.source.settings
        unseeded = {name: _without_seed(system) for name, system in settings.systems.items()}
        family = digest([unseeded, settings.model_dump(mode="json", exclude={"systems"})])
        seeds = digest({name: system.replicate and system.replicate.seed for name, system in settings.systems.items()})
        groups[number if seeds in groups.get(family, ()) else family][seeds] = entry
    return [list(group.values()) for group in groups.values()]


def _without_seed(system: SystemSpec) -> object:
    """With its stages' settings, since flags may change how a trained system scores."""
    if not system.replicate:
        return system.fingerprint
    stages = [stage.model_dump(exclude={"model"}) for chain in system.chains for stage in chain.stages]
    return [
        system.replicate.family,
        stages,
        [chain.summarizer and chain.summarizer.revision for chain in system.chains],
    ]


def _names(groups: Sequence[Sequence[_Entry]]) -> list[str]:
    """The last part of each path, or all of it where that is not enough. A * stands where the seeds differ."""
    whole = []
    for locations in ([entry.location for entry in group] for group in groups):
        shared = os.path.commonprefix(locations).rstrip("0123456789")  # noqa: RUF071 (URIs are no paths)
        whole.append(f"{shared}*" if locations[1:] else locations[0])
    short = [files.basename(name) for name in whole]
    return [name if short.count(name) == 1 and name != "*" else own for name, own in zip(short, whole, strict=True)]


def _figures(right: np.ndarray, baseline: np.ndarray | None) -> dict[str, Any]:
    """`right` is [seeds, rows]. The interval is that of the rows, and the deviation that of the seeds."""
    seeds, rows = right.shape
    figures = {
        "rows": rows,
        "seeds": seeds,
        "accuracy": round(float(right.mean()), 4),
        "deviation": round(float(right.mean(1).std(ddof=1)), 4) if seeds > 1 else None,
        "ci95": accuracy_of(round(right.sum() / seeds), rows)["ci95"],
    }
    if baseline is None:
        return figures | dict.fromkeys(("difference", "p_value", "significant"))
    gains = right.mean(0) - baseline.mean(0)
    p_value = mcnemar(int((gains > 0).sum()), int((gains < 0).sum()))
    if seeds > 1 or len(baseline) > 1:  # the luck of the seeds adds to that of the rows
        of_seeds = sum(own.mean(1).var(ddof=1) / len(own) for own in (right, baseline) if len(own) > 1)
        error = math.sqrt((gains**2).mean() / rows + of_seeds)
        p_value = 2 * NormalDist().cdf(-abs(gains.mean()) / error) if error else 1.0
    return figures | {"difference": round(float(gains.mean()), 4), "p_value": p_value}
