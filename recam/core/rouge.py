"""Score a summary against its reference by ROUGE (Lin, 2004), with Google's `rouge-score`."""

from functools import cache
from typing import Any

from recam.core.imports import importing

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")


def rouge_of(summary: str, reference: str) -> list[float]:
    """Return the summary's ROUGE-1, ROUGE-2 and ROUGE-L F-measures against the reference."""
    scores = _scorer().score(reference, summary)
    return [scores[name].fmeasure for name in ROUGE_TYPES]


@cache
def _scorer() -> Any:
    with importing():  # it takes a second, and most runs have no references
        from rouge_score.rouge_scorer import RougeScorer
        from rouge_score.tokenizers import DefaultTokenizer

    # Without a tokenizer it logs a line, and thereby sets up the root logger.
    return RougeScorer(ROUGE_TYPES, tokenizer=DefaultTokenizer(use_stemmer=True))
