"""Compute with the probabilities of one question's options."""

import math
from collections.abc import Sequence

_LEAST_PROBABILITY = 1e-12


def among_options(log_scores: Sequence[float]) -> tuple[float, ...]:
    """Turn the options' log-scores into probabilities by a softmax. All are NaN if a score is NaN or none is finite."""
    highest = max(log_scores)
    weights = [math.exp(score - highest) for score in log_scores]
    total = sum(weights)
    return tuple(weight / total for weight in weights)


def likeliest(probabilities: Sequence[float]) -> int:
    """Return the index of the highest probability. In a tie, the first wins."""
    return probabilities.index(max(probabilities))


def floored_log(probability: float) -> float:
    """Return the logarithm of a probability, with a floor that keeps it finite for 0. NaN stays NaN."""
    return math.log(max(probability, _LEAST_PROBABILITY))
