"""Represent a question's tokens with one option in its gap."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from recam.models.tokenize.tokens import TokenSpans


@dataclass(frozen=True, slots=True)
class FilledQuestion:
    """A `FilledQuestion` holds a question's tokens before its gap, those of one option in it, and those after it."""

    before: tuple[int, ...]
    gap: tuple[int, ...]
    after: tuple[int, ...]
    longest_pass: int = 0  # the most tokens that the row's gaps take together, so that all get the same context

    def __len__(self) -> int:
        return len(self.before) + len(self.gap) + len(self.after)

    def with_gap(self, gap: Sequence[int]) -> "FilledQuestion":
        return FilledQuestion(self.before, tuple(gap), self.after)


def around_gap(tokens: TokenSpans, before: str, option: str) -> FilledQuestion:
    """Split a text's tokens into those before an option, those of the option, and those after it.

    The text must begin with `before`, followed by `option`.
    """
    words_end = len(before.rstrip(" "))
    start = bisect_left(tokens.spans, True, key=lambda span: span[1] > len(before) or span[0] >= words_end)
    stop = bisect_left(tokens.spans, len(before) + len(option), key=itemgetter(0))
    return FilledQuestion(tokens.ids[:start], tokens.ids[start:stop], tokens.ids[stop:])
