"""Tests of whether a count, or a difference between two systems on the same rows, may be chance."""

import math
from collections.abc import Sequence

from recam.core.metrics import Z95

ALPHA = 0.05
_MOST_DEGREES, _STEPS = 1000, 4000


def binomial_at_most(count: int, trials: int, chance: float) -> float:
    """Return the probability of at most `count` events in so many trials. `chance` is above 0 and below 1."""
    tail = 0.0
    for events in range(count, -1, -1):
        ways = math.lgamma(trials + 1) - math.lgamma(events + 1) - math.lgamma(trials - events + 1)
        term = math.exp(ways + events * math.log(chance) + (trials - events) * math.log1p(-chance))
        if events < trials * chance and tail + term == tail:  # below the mean, the terms only shrink
            break
        tail += term
    return tail


def paired_design_effect(squared_gains: float, differing: float) -> float:
    """Return how many times a difference's variance is that of independent rows, where gaps share rows.

    `squared_gains` sums the square of each row's net gain, and `differing` counts the gaps that are fixed or broken.
    """
    return max(1, squared_gains / differing) if differing else 1


def mcnemar(fixed: int, broken: int, design_effect: float = 1) -> float:
    """The exact two-sided p-value: how often a coin would divide the rows that differ at least as unevenly."""
    fixed, broken = round(fixed / design_effect), round(broken / design_effect)
    return min(1.0, 2 * binomial_at_most(min(fixed, broken), fixed + broken, 0.5))


def paired_interval(fixed: float, broken: float, rows: float) -> tuple[float, float]:
    """Agresti and Min's 95% interval, whose half a row more in each cell keeps it honest for few rows."""
    gain, rows = fixed - broken, rows + 2
    margin = Z95 * math.sqrt(fixed + broken + 1 - gain**2 / rows)
    return max(-1.0, (gain - margin) / rows), min(1.0, (gain + margin) / rows)


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected for their number, so that ALPHA bounds the chance of even one false finding."""
    corrected, highest = list(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        corrected[place] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[place]))
    return corrected


def welch(difference: float, variances: Sequence[tuple[float, float]]) -> float:
    """The two-sided p-value of Student's t, from the parts of the variance and their degrees of freedom."""
    if not (total := sum(variance for variance, _ in variances)):
        return float(not difference)
    degrees = min(total**2 / sum(variance**2 / own for variance, own in variances), _MOST_DEGREES)

    def area(start: float) -> float:  # with t = sqrt(degrees) * tan(angle), the density is a power of the cosine
        step = (math.pi / 2 - start) / _STEPS
        return step * math.fsum(math.cos(start + (nth + 0.5) * step) ** (degrees - 1) for nth in range(_STEPS))

    return area(math.atan(abs(difference) / math.sqrt(total * degrees))) / area(0)
