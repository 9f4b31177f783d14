"""Decide which text each context policy reads."""

from itertools import pairwise

from recam.core.formats import SUMMARIZING, Context


def reads_passage(policy: Context) -> bool:
    """True if this value of --context may give the model the passage itself, and not only a summary or nothing."""
    return policy in ("passage", "windows", "fit")


def texts_to_summarize(policy: Context, passage: str, fits: bool) -> list[str]:
    """Return the texts that must be summarized under this value of --context: none, the passage, or each third of it.

    `fits` says whether the model can read the passage whole. An empty passage is never summarized.
    """
    if not passage or policy not in SUMMARIZING or (policy == "fit" and fits):
        return []
    if policy != "summary3":
        return [passage]
    words = passage.split()
    bounds = [len(words) * third // 3 for third in range(4)]
    return [" ".join(words[start:stop]) for start, stop in pairwise(bounds) if start < stop]
