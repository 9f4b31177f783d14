"""Keep counts that add up across slices, and derive accuracies from them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, NamedTuple

from recam.core.formats import RESULTS_FORMAT_VERSION, ScoreSettings

CROSSINGS = {("1", "2"): "3-1", ("2", "1"): "3-2"}  # (trained on, scored on)
_COUNTERS = ("scored", "labelled", "correct", "answered", "answered_labelled", "seen")
CONFIDENCE_BINS = 10
Z95 = NormalDist().inv_cdf(0.975)


class GapPairs(NamedTuple):
    """`GapPairs` counts the ordered pairs of labelled gaps that share a row.

    The counts tell how often such gaps are right or wrong together.
    """

    pairs: int = 0
    first_right: float = 0
    both_right: float = 0
    rows: int = 0  # that have any pair

    @classmethod
    def of_row(cls, labelled: int, correct: float) -> "GapPairs":
        """Count the ordered pairs of gaps in one row, and those whose first gap or both gaps were answered rightly.

        The row has `labelled` gaps, of which `correct` are right.
        """
        return cls(labelled * (labelled - 1), correct * (labelled - 1), correct * (correct - 1), int(labelled > 1))

    @classmethod
    def total(cls, parts: Iterable["GapPairs"]) -> "GapPairs":
        return cls(*map(sum, zip(*parts, strict=True)))

    def design_effect(self, correct: float, labelled: int) -> float:
        """Return the factor by which correlated gaps in the same rows widen an accuracy's variance.

        It compares with as many independent rows, and is at least 1.
        """
        if not self.pairs:
            return 1
        accuracy, degrees = correct / labelled, self.rows - 1
        most = 1 + self.pairs / labelled  # if the gaps of a row never differ
        if not degrees:
            return most
        covariance = self.both_right - 2 * accuracy * self.first_right + accuracy**2 * self.pairs
        variance = labelled * accuracy * (1 - accuracy)
        measured = 1 + max(0, covariance / variance) if variance else 1
        # Few rows measure that badly, so Student's t stands in for the normal quantile. This is its series.
        t_over_z = 1 + (Z95**2 + 1) / (4 * degrees) + (5 * Z95**4 + 16 * Z95**2 + 3) / (96 * degrees**2)
        return min(most, measured * self.rows / degrees * t_over_z**2)


@dataclass
class Counts:
    """`Counts` holds the numbers of scored, correct and rejected rows, mostly by subtask. Each gap counts as a row."""

    scored: Counter[str] = field(default_factory=Counter)
    labelled: Counter[str] = field(default_factory=Counter)
    correct: Counter[str] = field(default_factory=Counter)
    rejected: int = 0
    confidence: dict[str, float] = field(default_factory=dict)  # the sum of the chosen options' probabilities
    answered: Counter[str] = field(default_factory=Counter)  # all but the abstentions
    answered_labelled: Counter[str] = field(default_factory=Counter)
    seen: Counter[str] = field(default_factory=Counter)  # in training, so they add to no accuracy and no confidence
    truncated: int = 0
    without_passage: int = 0
    garbled: int = 0  # their summaries have a mark for a lost letter
    further_gaps: int = 0  # after the first of their rows
    gap_pairs: dict[str, GapPairs] = field(default_factory=dict)
    references: int = 0  # the summaries that have one
    rouge: dict[str, float] = field(default_factory=dict)  # their sum, by type

    @property
    def rows(self) -> int:
        return self.scored.total() + self.rejected

    @property
    def input_rows(self) -> int:
        """Return the number of rows in the input, where a row with many gaps counts once."""
        return self.rows - self.further_gaps

    def design_effect(self, subtask: str | None = None) -> float:
        """Return the factor by which gaps that share rows widen the variance of a subtask's accuracy.

        Without a subtask, it is the factor for the overall accuracy.
        """
        if subtask is None:
            return GapPairs.total(self.gap_pairs.values()).design_effect(self.correct.total(), self.labelled.total())
        return self.gap_pairs.get(subtask, GapPairs()).design_effect(self.correct[subtask], self.labelled[subtask])

    def accuracy(self, subtask: str) -> float | None:
        return self.correct[subtask] / self.labelled[subtask] if self.labelled[subtask] else None

    def mean_confidence(self, subtask: str) -> float | None:
        unseen = self.scored[subtask] - self.seen[subtask]
        return self.confidence.get(subtask, 0) / unseen if unseen else None

    def record(
        self, subtask: str, label: int | None, prediction: int | None, confidence: float = 0, seen: bool = False
    ) -> None:
        self.scored[subtask] += 1
        answered = int(prediction is not None)  # adding 0 still makes the subtask's entry, which is stored
        self.answered[subtask] += answered
        if seen:
            self.seen[subtask] += 1
            return
        self.confidence[subtask] = self.confidence.get(subtask, 0) + confidence
        if label is not None:
            self.answered_labelled[subtask] += answered
            self.labelled[subtask] += 1
            self.correct[subtask] += int(prediction == label)

    def record_gaps(self, subtask: str, labelled: int, correct: int) -> None:
        """Record that one row has `labelled` gaps, of which `correct` were answered rightly.

        Such gaps are not independent, which the accuracy's confidence interval must allow for.
        """
        self._add_pairs(subtask, GapPairs.of_row(labelled, correct))

    def _add_pairs(self, subtask: str, pairs: GapPairs) -> None:
        self.gap_pairs[subtask] = GapPairs.total([self.gap_pairs.get(subtask, GapPairs()), pairs])

    def pooled(self, subtask: str) -> "Counts":
        """Return counts in which the rows of all subtasks are added up under the name `subtask`."""
        totals: dict[str, Any] = {name: Counter({subtask: getattr(self, name).total()}) for name in _COUNTERS}
        return Counts(rejected=self.rejected, confidence={subtask: sum(self.confidence.values())}, **totals)

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        total = cls()
        for part in parts:
            for name in _COUNTERS:
                getattr(total, name).update(getattr(part, name))  # Counter.update adds
            total.rejected += part.rejected
            total.truncated += part.truncated
            total.without_passage += part.without_passage
            total.references += part.references
            for name, score in part.rouge.items():
                total.rouge[name] = total.rouge.get(name, 0) + score
            total.garbled += part.garbled
            total.further_gaps += part.further_gaps
            for subtask, pairs in part.gap_pairs.items():
                total._add_pairs(subtask, pairs)
            for subtask, confidence in part.confidence.items():
                total.confidence[subtask] = total.confidence.get(subtask, 0) + confidence
        return total


class Calibration:
    """A `Calibration` measures how far confidence is from accuracy, within bins of confidence."""

    def __init__(self) -> None:
        self._answers, self._excess = 0, [0.0] * CONFIDENCE_BINS

    def add(self, confidence: float, accuracy: float, answers: int = 1) -> None:
        """Add an answer's confidence and correctness to the running sums for the expected calibration error.

        With `answers`, it adds the mean confidence and accuracy of several answers from one bin of confidence.
        """
        self._answers += answers
        self._excess[confidence_bin(confidence)] += (confidence - accuracy) * answers

    @property
    def error(self) -> float | None:
        """Return the expected calibration error over bins of equal width, or None if there are no answers."""
        return round(sum(map(abs, self._excess)) / self._answers, 4) if self._answers else None


def confidence_bin(confidence: float) -> int:
    return min(int(confidence * CONFIDENCE_BINS), CONFIDENCE_BINS - 1)


def wilson_interval(correct: float, total: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of an accuracy, which stays valid for few rows and near 0 or 1."""
    z = Z95
    centre = (correct + z * z / 2) / (total + z * z)
    margin = z * math.sqrt(correct * (total - correct) / total + z * z / 4) / (total + z * z)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def accuracy_of(correct: int, labelled: int, design_effect: float = 1) -> dict[str, Any]:
    """Return a dict of the labelled and correct counts, their accuracy, and its 95% Wilson interval."""
    bounds = wilson_interval(correct / design_effect, labelled / design_effect) if labelled else ()
    return {
        "labelled": labelled,
        "correct": correct,
        "accuracy": round(correct / labelled, 4) if labelled else None,
        "ci95": [round(bound, 4) for bound in bounds] or None,
    }


def crossing_of(settings: ScoreSettings, subtask: str) -> str | None:
    """Return the name of the cross-subtask test, "3-1" or "3-2", that scoring `subtask` amounts to, or None.

    It is such a test if the system that scores `subtask` was trained only on the other subtask.
    """
    system = settings.system_for(subtask)
    return CROSSINGS.get((system.trained_on[0], subtask)) if system and len(system.trained_on) == 1 else None


def with_crossings(subtasks: dict[str, Any], *settings: ScoreSettings) -> dict[str, Any]:
    """Return the figures by subtask, sorted, and repeat those of a cross-subtask test under "3-1" or "3-2".

    In such a test, a system trained on one subtask is scored on the other. A subtask is repeated only if it is the same
    test under all of `settings`.
    """
    crossings = {}
    for name, figures in subtasks.items():
        candidates = {crossing_of(run_settings, name) for run_settings in settings}
        if len(candidates) == 1 and (crossing := candidates.pop()):
            crossings[crossing] = figures
    return dict(sorted((crossings | subtasks).items()))


def summarize_counts(counts: Counts, reused: int, settings: ScoreSettings) -> dict[str, Any]:
    """Build the content of metrics.json from a run's counts: row totals, accuracy by subtask, and any ROUGE."""
    subtasks = {
        subtask: {
            "scored": scored,
            **accuracy_of(counts.correct[subtask], counts.labelled[subtask], counts.design_effect(subtask)),
        }
        for subtask, scored in counts.scored.items()
    }
    for name, rows in counts.seen.items():
        subtasks[name]["seen"] = rows
    if settings.min_confidence or (counts.answered.total() < counts.scored.total() and not settings.summaries):
        for name, subtask in subtasks.items():
            coverage = round(counts.answered[name] / counts.scored[name], 4)
            accuracy = accuracy_of(counts.correct[name], counts.answered_labelled[name], counts.design_effect(name))
            subtask["answered"] = {"rows": counts.answered[name], "coverage": coverage, **accuracy}
    subtasks = with_crossings(subtasks, settings)
    scored = counts.scored.total()
    rouge = {name: round(score / counts.references, 4) for name, score in counts.rouge.items()}

    metrics: dict[str, Any] = {"format_version": RESULTS_FORMAT_VERSION}
    if settings.limit:
        metrics["sample"] = settings.limit
    metrics["rows"] = {"read": counts.rows, "scored": scored, "rejected": counts.rejected, "reused": reused}
    if counts.seen:
        metrics["rows"]["seen"] = counts.seen.total()
    metrics["subtasks"] = subtasks
    if len(counts.scored) > 1:
        overall = accuracy_of(counts.correct.total(), counts.labelled.total(), counts.design_effect())
        metrics["overall"] = {"scored": scored, **overall}
    if rouge:
        metrics["rouge"] = {"rows": counts.references, **rouge}
    return metrics
