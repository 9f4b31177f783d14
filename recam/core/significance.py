"""Test whether a count, or a difference between two systems on the same rows, may be chance."""

import math
from collections.abc import Sequence

from recam.core.metrics import Z95

ALPHA = 0.05
_MOST_DEGREES, _INTEGRATION_STEPS = 1000, 4000


def binomial_at_most(count: int, trials: int, chance: float) -> float:
    """Return the binomial probability of at most `count` events in `trials`. `chance` is above 0 and below 1."""
    tail = 0.0
    for events in range(count, -1, -1):
        ways = math.lgamma(trials + 1) - math.lgamma(events + 1) - math.lgamma(trials - events + 1)
        term = math.exp(ways + events * math.log(chance) + (trials - events) * math.log1p(-chance))
        if events < trials * chance and tail + term == tail:  # below the mean, the terms only shrink
            break
        tail += term
    return tail


def paired_design_effect(squared_gains: float, differing: float) -> float:
    """Return the factor by which gaps that share rows widen the variance of a difference between two systems.

    `squared_gains` sums the square of each row's net gain, and `differing` counts the gaps that are fixed or broken.
    """
    return max(1, squared_gains / differing) if differing else 1


def mcnemar(fixed: int, broken: int, design_effect: float = 1) -> float:
    """Return the exact two-sided p-value of McNemar's test, from the rows that a second system fixed and broke."""
    fixed, broken = round(fixed / design_effect), round(broken / design_effect)
    return min(1.0, 2 * binomial_at_most(min(fixed, broken), fixed + broken, 0.5))


def paired_interval(fixed: float, broken: float, rows: float) -> tuple[float, float]:
    """Return the 95% interval of the difference in accuracy between two systems on the same rows.

    This is Agresti and Min's interval, which adds half a row to each cell to stay valid for few rows.
    """
    gain, rows = fixed - broken, rows + 2
    margin = Z95 * math.sqrt(fixed + broken + 1 - gain**2 / rows)
    return max(-1.0, (gain - margin) / rows), min(1.0, (gain + margin) / rows)


def holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values with Holm's correction, so that ALPHA bounds the chance of even one false finding."""
    corrected, highest = list(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[place]))
        corrected[place] = highest
    return corrected


def welch(difference: float, variances: Sequence[tuple[float, float]]) -> float:
    """Return the two-sided p-value of Welch's t-test for `difference`.

    `variances` lists the parts of the difference's variance, each with its degrees of freedom.
    """
    if not (total := sum(variance for variance, _ in variances)):
        return 0.0 if difference else 1.0
    degrees = min(total**2 / sum(variance**2 / freedom for variance, freedom in variances), _MOST_DEGREES)

    def area(start: float) -> float:  # with t = sqrt(degrees) * tan(angle), the density is a power of the cosine
        step = (math.pi / 2 - start) / _INTEGRATION_STEPS
        return step * math.fsum(
            math.cos(start + (nth + 0.5) * step) ** (degrees - 1) for nth in range(_INTEGRATION_STEPS)
        )

    return area(math.atan(abs(difference) / math.sqrt(total * degrees))) / area(0)
