"""Laying out a question, one option and a context as a model's input."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from recam.nn.tokens import Input, Located, PlainTokenizer
from recam.records import GAP, Question

_SPACES = re.compile(r"\s+")  # a second space before the gap would count as a token of the option
_SENTENCE_END = re.compile(r"""[.!?]["')]*$""")


@dataclass(frozen=True)
class Filled:
    """A question's tokens around its gap, and in it."""

    before: tuple[int, ...]
    gap: tuple[int, ...]
    after: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.before) + len(self.gap) + len(self.after)

    def with_gap(self, gap: Sequence[int]) -> "Filled":
        return Filled(self.before, tuple(gap), self.after)


class Cloze:
    """The question and the context as one running text, which masked LMs read better than a sentence pair.

    The question is never cut. The context is, to keep within `max_tokens`.
    """

    def __init__(self, tokenizer: PlainTokenizer, max_tokens: int, question_first: bool) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._question_first = question_first
        [self._line_break] = tokenizer.ids(["\n"])

    def fill(self, questions: Sequence[Question], with_context: bool) -> list[list[Filled]]:
        """Each question with each option. A word's tokens depend on what precedes it, so it is tokenized in place."""
        space = " " if with_context and not self._question_first else ""
        parts = [_SPACES.sub(" ", (space if one.passage else "") + one.text).partition(GAP) for one in questions]
        choices = [
            [(before, option, after) for option in one.options]
            for one, (before, _, after) in zip(questions, parts, strict=True)
        ]
        tokens = iter(self._tokenizer.located(["".join(choice) for own in choices for choice in own]))
        return [[_around_gap(next(tokens), before, option) for before, option, _ in own] for own in choices]

    def context_ids(self, contexts: Sequence[str]) -> list[list[int]]:
        return self._tokenizer.ids([f" {text}" if text and self._question_first else text for text in contexts])

    def length(self, options: Sequence[Filled]) -> int:
        """The tokens that the question takes, with its longest option and no context."""
        return max(map(len, options)) + self._tokenizer.overhead

    def room(self, options: Sequence[Filled]) -> int:
        """The tokens left for the context. Every option gets the same, so that their scores compare."""
        return max(0, self._max_tokens - self.length(options))

    def windows(self, context: list[int], room: int, most: int) -> tuple[list[list[int]], bool]:
        """From one to `most` parts that fit `room`, and whether they hold all of the context.

        The last part overlaps the one before, so that a few words alone never count as much as a whole part.
        """
        windows: list[list[int]] = []
        stop = 0
        while not windows or (room and stop < len(context) and len(windows) < most):
            start = min(stop, max(0, len(context) - room))
            length, ending = self._cut(context[start : start + room + 1], room)
            stop = start + length
            windows.append(context[start:stop] + ending)
        return windows, stop == len(context)

    def encode(self, filled: Filled, context: Sequence[int]) -> Input:
        """The output is wanted at the gap."""
        leading, trailing = ((), context) if self._question_first else (context, ())
        before = (*self._tokenizer.opening, *leading, *filled.before)
        ids = (*before, *filled.gap, *filled.after, *trailing, *self._tokenizer.closing)
        return Input(ids, range(len(before), len(before) + len(filled.gap)))

    def _cut(self, context: list[int], room: int) -> tuple[int, list[int]]:
        """How many tokens to keep, and what closes them.

        A question that follows half a sentence reads as its rest. So that cut is at a sentence's end, if near.
        """
        if len(context) > room and not self._question_first:
            word = self._tokenizer.word
            for stop in range(room - len(self._line_break), room // 2, -1):
                if _SENTENCE_END.search(word(context[stop - 1])) and not word(context[stop])[:1].isdigit():
                    return stop, self._line_break
        return min(len(context), room), []


def _around_gap(tokens: Located, before: str, option: str) -> Filled:
    words_end = len(before.rstrip(" "))
    start = bisect_left(tokens.spans, True, key=lambda span: span[1] > len(before) or span[0] >= words_end)
    stop = bisect_left(tokens.spans, len(before) + len(option), key=itemgetter(0))
    return Filled(tokens.ids[:start], tokens.ids[start:stop], tokens.ids[stop:])
