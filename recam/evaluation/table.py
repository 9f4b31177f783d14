"""Any number of runs, and other programs' predictions, as a paper's table. Each is tested against the first."""

import logging
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from recam.core.digests import digest
from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION, RowFormat, SystemSpec
from recam.core.metrics import GapPairs, accuracy_of, crossing_of
from recam.core.significance import ALPHA, holm, mcnemar, paired_design_effect, welch
from recam.core.wording import counted
from recam.evaluation.compare import is_same_row, side_by_side
from recam.evaluation.evaluate import relabelled
from recam.outputs.runs import FinishedRun
from recam.storage import files

Predictions = FinishedRun | str  # the second is a file from another program

_NONE, _LEFT_OUT = -1, -2  # no label or no answer; a row that the run lacks, or was trained on

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    source: Predictions
    answers: np.ndarray  # for each row of the first run

    @property
    def location(self) -> str:
        return self.source if isinstance(self.source, str) else self.source.folder


@dataclass(frozen=True)
class _Results:
    """Of one system, on one subtask."""

    right: np.ndarray  # [seeds, rows]
    has_seed: bool  # it may have been trained, and so owes something to luck

    @classmethod
    def of(cls, group: Sequence[_Entry], rows: np.ndarray, labels: np.ndarray) -> "_Results | None":
        """None for a file that leaves out all of these rows."""
        source = group[0].source
        if isinstance(source, str) and (group[0].answers[rows] == _NONE).all():
            return None
        has_seed = isinstance(source, str) or any(system.trained_on for system in source.settings.systems.values())
        return cls(np.array([entry.answers[rows] == labels[rows] for entry in group]), has_seed)


def table(sources: Sequence[Predictions], form: RowFormat, titles: Sequence[str] = ()) -> dict[str, Any]:
    """On the labelled rows that all runs have, and none was trained on. A row takes a byte for each run.

    `titles`, if given, name the systems.
    """
    reference = next((source for source in sources if isinstance(source, FinishedRun)), None)
    if not reference:
        raise UsageError("Give at least one output of `recam score`, which has the rows and their labels.")
    names = sorted(reference.counts.scored)
    own_places, own_labels, own_rows = array("i"), array("b"), array("i")
    for number, (_, gaps) in enumerate(groupby(reference.predictions(), itemgetter("source", "row"))):
        for gap in gaps:
            own_places.append(names.index(gap["subtask"]))
            own_labels.append(_NONE if gap["label"] is None else gap["label"])
            own_rows.append(number)
    places, labels, input_rows = np.array(own_places), np.array(own_labels), np.array(own_rows)
    entries = [_Entry(one, np.fromiter(_answers(reference, one, form, labels), np.int8)) for one in sources]
    usable = np.all([labels != _NONE, *(entry.answers != _LEFT_OUT for entry in entries)], axis=0)
    if not usable.any():
        raise UsageError("The runs have no labelled row in common that none of them was trained on.")

    groups, cells = _by_family(entries), []
    if titles and len(titles) != len(groups):
        raise UsageError(f"The table has {counted(len(groups), 'system')}. Give that many --names.")
    for place, subtask in enumerate(names):
        if not (rows := usable & (places == place)).any():
            log.warning(
                "Subtask %s is left out, since the runs have no labelled and unseen row of it in common.", subtask
            )
        else:
            baseline = _Results.of(groups[0], rows, labels)
            for number, group in enumerate(groups):
                source = group[0].source
                crossing = None if isinstance(source, str) else crossing_of(source.settings, subtask)
                if own := _Results.of(group, rows, labels):
                    cells.append(
                        (number, crossing or subtask, _figures(own, baseline if number else None, input_rows[rows]))
                    )
    for entry in (entry for entry in entries if isinstance(entry.source, str)):
        if missing := (entry.answers[usable] == _NONE).sum():
            log.warning("%s has no prediction for %d of %d rows.", entry.location, missing, usable.sum())
    tested = [figures for _, _, figures in cells if figures["p_value"] is not None]
    for figures, p_value in zip(tested, holm([figures["p_value"] for figures in tested]), strict=True):
        figures |= {"p_value": p_value, "significant": p_value < ALPHA}
    systems = [
        {
            "name": name,
            "runs": [entry.location for entry in group],
            "subtasks": {subtask: figures for own, subtask, figures in cells if own == number},
            **(
                {"overall": _figures(results, None, input_rows[usable])}
                if len(names) > 1 and (results := _Results.of(group, usable, labels))
                else {}
            ),
        }
        for number, (name, group) in enumerate(zip(titles or _names(groups), groups, strict=True))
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
        [model.prompt for model in system.models],
    ]


def _names(groups: Sequence[Sequence[_Entry]]) -> list[str]:
    """The last part of each path, or all of it where that is not enough. A * stands where the seeds differ."""
    whole = []
    for locations in ([entry.location for entry in group] for group in groups):
        start, end = (_shared_start(own) for own in (locations, [name[::-1] for name in locations]))
        whole.append(f"{start}*{end[::-1]}" if locations[1:] else locations[0])
    short = [files.basename(name) for name in whole]
    names = [name if short.count(name) == 1 and name != "*" else own for name, own in zip(short, whole, strict=True)]
    return [name if names.count(name) == 1 else group[0].location for name, group in zip(names, groups, strict=True)]


def _shared_start(names: list[str]) -> str:
    return os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071 (URIs are no paths)


def _figures(own: _Results, baseline: _Results | None, input_rows: np.ndarray) -> dict[str, Any]:
    """Return a system's accuracy, and its test against any baseline. `input_rows` has each prediction's input row."""
    right = own.right
    seeds, rows = right.shape
    gaps, correct = np.bincount(input_rows), np.bincount(input_rows, right.mean(0))
    pairs = GapPairs.total(map(GapPairs.of_row, gaps[gaps > 1].tolist(), correct[gaps > 1].tolist()))
    figures = {
        "rows": rows,
        "seeds": seeds,
        "accuracy": round(float(right.mean()), 4),
        "deviation": round(float(right.mean(1).std(ddof=1)), 4) if seeds > 1 else None,
        "ci95": accuracy_of(round(right.sum() / seeds), rows, pairs.design_effect(right.sum() / seeds, rows))["ci95"],
    }
    if baseline is None:
        return figures | dict.fromkeys(("difference", "p_value", "significant"))
    gains = right.mean(0) - baseline.right.mean(0)
    effect = paired_design_effect((np.bincount(input_rows, gains) ** 2).sum(), (gains**2).sum())
    p_value = mcnemar(int((gains > 0).sum()), int((gains < 0).sum()), effect)
    if several := [one.right.mean(1) for one in (own, baseline) if len(one.right) > 1]:
        # The luck of the seeds adds to that of the rows. A lone seed is taken to vary as the other system's do.
        lone = any(len(one.right) == 1 and one.has_seed for one in (own, baseline))
        variances = [(shares.var(ddof=1) * (1 / len(shares) + lone), len(shares) - 1) for shares in several]
        p_value = max(p_value, welch(gains.mean(), [(effect * (gains**2).mean() / rows, rows), *variances]))
    return figures | {"difference": round(float(gains.mean()), 4), "p_value": p_value}
