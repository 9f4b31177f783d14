"""Which text each context policy reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from recam.records import Summary
from recam.settings import Context

Summarize = Callable[[Sequence[str]], list[Summary]]


@dataclass(frozen=True)
class ContextText:
    text: str
    is_summary: bool = False
    truncated: bool = False


def choose_contexts(
    policy: Context, passages: Sequence[str], fits: Callable[[int], bool], summarize: Summarize
) -> list[ContextText]:
    """`fits(index)` says whether the model can read that passage whole. An empty passage is never summarized."""
    to_summarize = [_texts_to_summarize(policy, passage, index, fits) for index, passage in enumerate(passages)]
    wanted = [text for texts in to_summarize for text in texts]
    summaries = iter(summarize(wanted) if wanted else [])
    contexts = []
    for passage, texts in zip(passages, to_summarize, strict=True):
        if own := list(islice(summaries, len(texts))):
            text = " ".join(summary.text for summary in own).strip()
            contexts.append(ContextText(text, True, any(summary.truncated for summary in own)))
        else:
            contexts.append(ContextText("" if policy is Context.NONE else passage))
    return contexts


def _texts_to_summarize(policy: Context, passage: str, index: int, fits: Callable[[int], bool]) -> list[str]:
    if not passage or not policy.summarizes or (policy is Context.FIT and fits(index)):
        return []
    if policy is not Context.SUMMARY3:
        return [passage]
    words = passage.split()
    bounds = [len(words) * third // 3 for third in range(4)]
    return [" ".join(words[start:stop]) for start, stop in pairwise(bounds) if start < stop]
