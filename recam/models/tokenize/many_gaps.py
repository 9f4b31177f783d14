"""Lay out a text with many gaps, so that its gaps share their passes through a masked LM.

In the first pass each gap has as many masks as its shortest option has tokens, in the second as many as its next
longer one, and so on. The layout follows from the row alone, so no answer depends on which gaps are asked with it.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from recam.core.text import as_seen
from recam.models.tokenize.filled import FilledQuestion, around_gap
from recam.models.tokenize.tokens import PlainTokenizer

Tokens = tuple[int, ...]

_STAND_IN = "0"  # for a gap, while the text after it is tokenized. A digit joins no letter in one token.
_LOOKED_BACK = 30  # the characters before a gap that its options are tokenized with
# A blank is typed with spaces round it, even before a comma, and a model has seldom seen those.
_SPACE_BEFORE_PUNCTUATION = re.compile(r"^ (?=[,.;:!?)](?!\w))")
_SMALLEST_WINDOW = 8  # in tokens
_MARGIN_SHARE = 4  # a gap keeps this part of a window on each side, unless the text ends there


class _Window(NamedTuple):
    """A `_Window` is a stretch of the text, with the gaps that are read in it.

    Its bounds count tokens, with every gap as long as its longest option.
    """

    start: int
    stop: int
    gaps: range


def fill_gaps(
    tokenizer: PlainTokenizer, texts: Sequence[str], options: Sequence[Sequence[str]], room: int
) -> list[list[FilledQuestion]]:
    """Tokenize a text once for each option of each gap, in a window of `room` tokens with the other gaps masked.

    `texts` are those before, between and after the gaps.
    """
    between, by_gap = _tokenized(tokenizer, texts, options)
    widths = [sorted({len(option) or 1 for option in gap_options}) or [1] for gap_options in by_gap]
    longest = [gap_widths[-1] for gap_widths in widths]
    bounds = list(accumulate(size for pair in zip(map(len, between), [*longest, 0], strict=True) for size in pair))
    starts = bounds[0:-2:2]  # of the gaps
    tokens = [
        token
        for part, width in zip(between, [*longest, 0], strict=True)
        for token in (*part, *[tokenizer.mask_id] * width)
    ]

    filled: list[list[FilledQuestion]] = []
    for window in _windows(starts, longest, len(tokens), max(room, _SMALLEST_WINDOW)):
        near = [gap for gap, start in enumerate(starts) if window.start < start + longest[gap] and start < window.stop]
        passes = []
        for number in range(max(len(widths[gap]) for gap in window.gaps)):
            spare: set[int] = set()  # the masks that this pass leaves out
            for gap in near:
                width = widths[gap][number if gap in window.gaps and number < len(widths[gap]) else 0]
                spare.update(range(starts[gap] + width, starts[gap] + longest[gap]))
            passes.append([place for place in range(window.start, window.stop) if place not in spare])
        for gap in window.gaps:
            around = {}
            for width, places in zip(widths[gap], passes, strict=False):
                ids, first = tuple(tokens[place] for place in places), places.index(starts[gap])
                around[width] = ids[:first], ids[first + width :]
            filled_options = []
            for option in by_gap[gap]:
                before, after = around[len(option) or 1]
                filled_options.append(FilledQuestion(before, option, after, window.stop - window.start))
            filled.append(filled_options)
    return filled


def _tokenized(
    tokenizer: PlainTokenizer, texts: Sequence[str], options: Sequence[Sequence[str]]
) -> tuple[list[Tokens], list[list[Tokens]]]:
    """Return the tokens before, between and after the gaps, and those of each gap's options in their place."""
    first, *later = texts
    parts = [first, *(_STAND_IN + _SPACE_BEFORE_PUNCTUATION.sub("", part) for part in later)]
    first_tokens, *later_tokens = tokenizer.located([part.rstrip(" ") for part in parts])
    between = [first_tokens.ids]
    for part, tokens in zip(parts[1:], later_tokens, strict=True):
        if any(start < len(_STAND_IN) < stop for start, stop in tokens.spans[:2]):  # a token has joined the two
            between.append(tokenizer.located([part.removeprefix(_STAND_IN).rstrip(" ")])[0].ids)
        else:
            between.append(around_gap(tokens, "", _STAND_IN).after)
    in_place = [
        [(part[-_LOOKED_BACK:], as_seen(option).strip()) for option in gap_options]
        for part, gap_options in zip(parts, options, strict=False)
    ]
    located = iter(tokenizer.located([before + option for gap_options in in_place for before, option in gap_options]))
    return between, [[around_gap(next(located), *pair).gap for pair in gap_options] for gap_options in in_place]


def _windows(starts: Sequence[int], widths: Sequence[int], total: int, room: int) -> Iterator[_Window]:
    """Divide a text with many gaps into as few token windows as give every gap some text on either side.

    It yields each window's bounds with the gaps that are read in it. A window is longer than `room` only for an
    overlong option.
    """
    margin, first = room // _MARGIN_SHARE, 0
    while first < len(starts):
        start = max(0, min(starts[first] - margin, total - room))
        stop = min(total, max(start + room, starts[first] + widths[first]))
        last = first + 1
        while last < len(starts) and (stop == total or starts[last] + widths[last] + margin <= stop):
            last += 1
        yield _Window(start, stop, range(first, last))
        first = last
