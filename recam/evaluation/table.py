"""This module compares any number of runs, and other programs' predictions, in a table such as a paper has."""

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

_NONE = -1  # no label, or no answer
_LEFT_OUT = -2  # a row that the run lacks, or was trained on

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    """An `_Entry` holds the answers of one run, or of one file of predictions."""

    source: Predictions
    answers: np.ndarray  # for each row of the first run

    @property
    def location(self) -> str:
        return self.source if isinstance(self.source, str) else self.source.folder


@dataclass(frozen=True)
class _Results:
    """A `_Results` says which rows one system got right, with each of its seeds."""

    right: np.ndarray  # [seeds, rows]
    has_seed: bool  # it may have been trained, and so owes something to luck

    @classmethod
    def of(cls, group: Sequence[_Entry], rows: np.ndarray, labels: np.ndarray) -> "_Results | None":
        """Return which of the rows in the mask `rows` each run of one system answered rightly, one run per seed.

        Return None for a file of predictions that answers none of those rows.
        """
        source = group[0].source
        if isinstance(source, str) and (group[0].answers[rows] == _NONE).all():
            return None
        has_seed = isinstance(source, str) or any(system.trained_on for system in source.settings.systems.values())
        return cls(np.array([entry.answers[rows] == labels[rows] for entry in group]), has_seed)


def table(sources: Sequence[Predictions], form: RowFormat, titles: Sequence[str] = ()) -> dict[str, Any]:
    """Return each system's accuracy on each subtask, with a test of its difference from the first system.

    Only the labelled rows count that all runs have and that none was trained on. Runs that differ only in their seeds
    are one system. `titles`, if given, name the systems. A row takes a byte of memory for each run.
    """
    reference = next((source for source in sources if isinstance(source, FinishedRun)), None)
    if not reference:
        raise UsageError("Give at least one output of `recam score`, which has the rows and their labels.")
    subtasks = sorted(reference.counts.scored)
    subtask_indexes, labels, input_rows = _reference_columns(reference, subtasks)
    entries = [_Entry(source, np.fromiter(_answers(reference, source, form, labels), np.int8)) for source in sources]
    usable = np.all([labels != _NONE, *(entry.answers != _LEFT_OUT for entry in entries)], axis=0)
    if not usable.any():
        raise UsageError("The runs have no labelled row in common that none of them was trained on.")
    groups = _by_family(entries)
    if titles and len(titles) != len(groups):
        raise UsageError(f"The table has {counted(len(groups), 'system')}. Give that many --names.")

    systems: list[dict[str, Any]] = [
        {"name": name, "runs": [entry.location for entry in group], "subtasks": {}}
        for name, group in zip(titles or _names(groups), groups, strict=True)
    ]
    tested = []
    for index, subtask in enumerate(subtasks):
        rows = usable & (subtask_indexes == index)
        if not rows.any():
            log.warning(
                "Subtask %s is left out, since the runs have no labelled and unseen row of it in common.", subtask
            )
            continue
        baseline = _Results.of(groups[0], rows, labels)
        for system, group in zip(systems, groups, strict=True):
            results = _Results.of(group, rows, labels)
            if results is None:
                continue
            figures = _figures(results, None if group is groups[0] else baseline, input_rows[rows])
            source = group[0].source
            crossing = None if isinstance(source, str) else crossing_of(source.settings, subtask)
            system["subtasks"][crossing or subtask] = figures
            if figures["p_value"] is not None:
                tested.append(figures)
    for figures, p_value in zip(tested, holm([figures["p_value"] for figures in tested]), strict=True):
        figures |= {"p_value": p_value, "significant": p_value < ALPHA}
    if len(subtasks) > 1:
        for system, group in zip(systems, groups, strict=True):
            if results := _Results.of(group, usable, labels):
                system["overall"] = _figures(results, None, input_rows[usable])

    for entry in entries:
        missing = (entry.answers[usable] == _NONE).sum()
        if missing and isinstance(entry.source, str):
            log.warning("%s has no prediction for %d of %d rows.", entry.location, missing, usable.sum())
    left_out = int((~usable).sum())
    return {"format_version": FORMAT_VERSION, "systems": systems, "tests": len(tested), "left_out": left_out}


def _reference_columns(reference: FinishedRun, subtasks: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three arrays with an item for each prediction of a run: its subtask, its label and its input row.

    The subtask is an index in `subtasks`, and the gaps of one input row share a number.
    """
    subtask_indexes, labels, input_rows = array("i"), array("b"), array("i")
    for number, (_, gaps) in enumerate(groupby(reference.predictions(), itemgetter("source", "row"))):
        for gap in gaps:
            subtask_indexes.append(subtasks.index(gap["subtask"]))
            labels.append(_NONE if gap["label"] is None else gap["label"])
            input_rows.append(number)
    return np.array(subtask_indexes), np.array(labels), np.array(input_rows)


def _answers(reference: FinishedRun, source: Predictions, form: RowFormat, labels: np.ndarray) -> Iterator[int]:
    """Yield the option that a run or a file of predictions, `source`, chose for each row of the reference run.

    _NONE stands for no answer, and _LEFT_OUT for a row that `source` lacks or was trained on. Labels that only `source`
    has are written into `labels`.
    """
    if isinstance(source, str):
        form = form.model_copy(update={"column": {"label": ("prediction",), **form.column}})
        as_labels = relabelled(reference, source, form)  # a file of predictions has the form of a file of labels
        yield from (_NONE if labelled["label"] is None else labelled["label"] for labelled in as_labels)
        return
    pairs = ((reference_row, row) for reference_row, row in side_by_side(reference, source) if reference_row)
    for place, (reference_row, row) in enumerate(pairs):
        reference_row["label"] = None if labels[place] == _NONE else int(labels[place])
        if not row or row["seen"] or not is_same_row(reference_row, row):
            yield _LEFT_OUT
        else:
            if row["label"] is not None:
                labels[place] = row["label"]
            yield _NONE if row["prediction"] is None else row["prediction"]


def _by_family(entries: Sequence[_Entry]) -> list[list[_Entry]]:
    """Group the runs that differ only in their systems' seeds. A run that repeats a seed gets a group of its own."""
    groups: dict[object, dict[str, _Entry]] = defaultdict(dict)
    for number, entry in enumerate(entries):
        if isinstance(entry.source, str):
            groups[number][""] = entry
            continue
        settings = entry.source.settings
        unseeded = {name: _without_seed(system) for name, system in settings.systems.items()}
        family = digest([unseeded, settings.model_dump(mode="json", exclude={"systems"})])
        seeds = digest({name: system.replicate and system.replicate.seed for name, system in settings.systems.items()})
        if seeds in groups.get(family, ()):
            groups[number][seeds] = entry
        else:
            groups[family][seeds] = entry
    return [list(group.values()) for group in groups.values()]


def _without_seed(system: SystemSpec) -> object:
    """Return what identifies a system apart from its training seed.

    That includes its stages' settings, since flags may change how a trained system scores.
    """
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
    """Return a display name for each group of runs, which is the last part of the path that they share.

    More of the path is used where two groups would share a name.
    """
    patterns = [_path_pattern([entry.location for entry in group]) for group in groups]
    basenames = [files.basename(pattern) for pattern in patterns]
    names = [
        basename if basenames.count(basename) == 1 and basename != "*" else pattern
        for basename, pattern in zip(basenames, patterns, strict=True)
    ]
    return [name if names.count(name) == 1 else group[0].location for name, group in zip(names, groups, strict=True)]


def _path_pattern(locations: list[str]) -> str:
    """Return one path that stands for several, with a * where they differ, such as runs/seed-*/mlm."""
    if len(locations) == 1:
        return locations[0]
    shared_end = _shared_start([location[::-1] for location in locations])[::-1]
    return f"{_shared_start(locations)}*{shared_end}"


def _shared_start(names: list[str]) -> str:
    """Return the prefix that all the names share, without any digits at its end."""
    return os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071 (URIs are no paths)


def _figures(results: _Results, baseline: _Results | None, input_rows: np.ndarray) -> dict[str, Any]:
    """Return a system's accuracy over its seeds with a 95% interval, and its difference from any baseline.

    The difference comes with a p-value. `input_rows` has each prediction's input row.
    """
    right = results.right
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
    accuracies_by_seed = [system.right.mean(1) for system in (results, baseline) if len(system.right) > 1]
    if accuracies_by_seed:
        # The luck of the seeds adds to that of the rows. A lone seed is taken to vary as the other system's do.
        has_lone_seed = any(len(system.right) == 1 and system.has_seed for system in (results, baseline))
        variances = []
        for accuracies in accuracies_by_seed:
            weight = 1 / len(accuracies)
            if has_lone_seed:
                weight += 1
            variances.append((accuracies.var(ddof=1) * weight, len(accuracies) - 1))
        p_value = max(p_value, welch(gains.mean(), [(effect * (gains**2).mean() / rows, rows), *variances]))
    return figures | {"difference": round(float(gains.mean()), 4), "p_value": p_value}
