"""Lay out a question, one option and a context as a model's input."""

import math
import re
from collections.abc import Sequence
from itertools import compress
from random import Random

import numpy as np

from recam.core.records import GAP, Question, by_row
from recam.core.text import as_seen
from recam.models.examples import Example
from recam.models.inputs import Input
from recam.models.tokenize.filled import FilledQuestion, around_gap
from recam.models.tokenize.many_gaps import fill_gaps
from recam.models.tokenize.tokens import PlainTokenizer

NO_CONTEXT = np.empty(0, np.int32)
_SPACES = re.compile(r"\s+")  # a second space before the gap would count as a token of the option
_CHARACTERS_PER_TOKEN = 16  # at most, in any real text
_MASKED_SHARE = 0.15  # as in BERT's and RoBERTa's own pretraining
_SENTENCE_END = re.compile(r"""[.!?]["')]*$""")


class Cloze:
    """A `Cloze` tokenizes a question and its context, and joins them into one running text for a model.

    Masked LMs read that better than a sentence pair. The context is cut to keep within `max_tokens`. A question is
    never cut, but one with many gaps is read in windows.
    """

    def __init__(
        self, tokenizer: PlainTokenizer, position_limit: int, max_tokens: int | None, question_first: bool
    ) -> None:
        self._tokenizer, self._position_limit = tokenizer, position_limit
        self._max_tokens = min(max_tokens or position_limit, position_limit)
        self._question_first = question_first
        self.spaces_context = question_first  # a space stands before the context
        [self._line_break] = tokenizer.ids(["\n"])

    def fill(self, questions: Sequence[Question], with_context: bool) -> list[list[FilledQuestion]]:
        """Tokenize each question once with each of its options in the gap.

        A question that is far too long for the model gets an empty list.
        """
        is_plain = [not (question.gaps or self._is_far_too_long(question)) for question in questions]
        plain = iter(self._fill(list(compress(questions, is_plain)), with_context))
        filled: list[list[FilledQuestion]] = []
        for gaps in by_row(questions):
            if gaps[0].gaps:
                texts, room = self._texts(gaps[0], with_context), self._max_tokens - self._tokenizer.overhead
                by_gap = fill_gaps(self._tokenizer, texts, [gap.options for gap in gaps[0].gaps], room)
                filled += [by_gap[question.gap_number or 0] for question in gaps]
            else:
                filled.append(next(plain) if is_plain[len(filled)] else [])
        return filled

    def _texts(self, question: Question, with_context: bool) -> list[str]:
        """Return a question's texts before, between and after its gaps, with their spaces and characters tidied.

        Each text is tidied alone, so that no gap comes or goes.
        """
        follows_context = with_context and question.passage and not self._question_first
        text = f" {question.text}" if follows_context else question.text
        return [_SPACES.sub(" ", as_seen(part)) for part in text.split(GAP, len(question.gaps) or 1)]

    def _is_far_too_long(self, question: Question) -> bool:
        """True if the question has at least twice as many tokens as the model takes.

        This is cheap to find out, and spares tokenizing such a question once for each option.
        """
        longest, limit = max(question.options, key=len), 2 * self._position_limit
        if len(question.text) + len(longest) <= limit:
            return False
        text = _SPACES.sub(" ", question.text).replace(GAP, longest)
        return len(text) > _CHARACTERS_PER_TOKEN * limit or len(self._tokenizer.ids([text], limit)[0]) == limit

    def _fill(self, questions: Sequence[Question], with_context: bool) -> list[list[FilledQuestion]]:
        """Tokenize questions that have one gap, once with each option in it.

        A word's tokens depend on what precedes it, so an option is tokenized in place.
        """
        parts = [self._parts(*self._texts(question, with_context)) for question in questions]
        around = iter(self._tokenizer.ids([text for head, _, _, tail in parts for text in (head, tail)]))
        choices = [
            [(before, as_seen(option).strip(), after) for option in question.options]
            for question, (_, before, after, _) in zip(questions, parts, strict=True)
        ]
        distinct = list(dict.fromkeys(choice for question_choices in choices for choice in question_choices))
        located = self._tokenizer.located(["".join(choice) for choice in distinct])
        near = {choice: around_gap(tokens, *choice[:2]) for choice, tokens in zip(distinct, located, strict=True)}
        filled = []
        for question_choices in choices:
            head, tail = tuple(next(around).tolist()), tuple(next(around).tolist())
            middles = map(near.__getitem__, question_choices)
            filled.append([FilledQuestion(head + middle.before, middle.gap, middle.after + tail) for middle in middles])
        return filled

    def context_ids(self, contexts: Sequence[str], windows: int = 1) -> list[np.ndarray]:
        """Tokenize the start of each context: enough to fill `windows` windows, and to tell whether there is more."""
        spaced = [f" {text}" if text and self.spaces_context else text for text in contexts]
        return self._tokenizer.ids(spaced, windows * self._max_tokens + 1)

    def length(self, options: Sequence[FilledQuestion]) -> int:
        """Return how many tokens the question takes with its longest option, the special tokens and no context."""
        return max(options[0].longest_pass, *map(len, options)) + self._tokenizer.overhead

    def room(self, options: Sequence[FilledQuestion]) -> int:
        """Return how many tokens of the limit are left for the passage or summary beside the question's longest option.

        Every option gets the same, so that their scores compare.
        """
        return max(0, self._max_tokens - self.length(options))

    def windows(self, context: np.ndarray, room: int, most: int) -> tuple[list[np.ndarray], bool]:
        """Split a context into 1 to `most` windows of at most `room` tokens, and say whether they hold all of it.

        The last window overlaps the one before, so that a few words alone never count as much as a whole window.
        """
        windows: list[np.ndarray] = []
        stop = 0
        while not windows or (room and stop < len(context) and len(windows) < most):
            start = min(stop, max(0, len(context) - room))
            length, is_closed = self._cut(context[start : start + room + 1], room)
            stop = start + length
            window = context[start:stop]
            windows.append(np.concatenate([window, self._line_break]) if is_closed else window)
        return windows, stop == len(context)

    def encode(
        self, filled: FilledQuestion, context: np.ndarray = NO_CONTEXT, picks: Sequence[tuple[int, int]] = ()
    ) -> Input:
        """Join a question with an option in its gap, the context's tokens and the special tokens into one model input.

        The returned `Input` asks for the model's output at the gap's positions.
        """
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        question = filled.before + filled.gap + filled.after
        before, after = (opening + question, closing) if self._question_first else (opening, question + closing)
        ids = np.concatenate([np.array(before, np.int32), context, np.array(after, np.int32)])
        start = len(opening) + len(filled.before) + (0 if self._question_first else len(context))
        return Input(ids, range(start, start + len(filled.gap)), tuple(picks))

    def masked_at_random(self, ids: np.ndarray, random: Random) -> Example:
        """Mask 15% of an encoded input's tokens at random, and return the example that asks to restore them.

        It never masks the special tokens round the text.
        """
        inside = range(len(self._tokenizer.opening), len(ids) - len(self._tokenizer.closing))
        text = [place for place in inside if ids[place] != self._tokenizer.mask_id]  # other gaps are masked already
        places = sorted(random.sample(text, math.ceil(_MASKED_SHARE * len(text))))
        masked = ids.copy()
        masked[places] = self._tokenizer.mask_id
        return Example(Input(masked, places), tuple(ids[places].tolist()))

    def _parts(self, before: str, after: str = "") -> tuple[str, str, str, str]:
        """Split the text round a gap into four: a head, the words that touch the gap on either side, and a tail.

        No option can change the tokens of the head and the tail, so those are tokenized once for all options.
        """
        if not self._tokenizer.splits_at_spaces:
            return "", before, after, ""
        start, stop = max(before.rfind(" "), 0), (after + " ").find(" ")
        return before[:start], before[start:], after[:stop], after[stop:]

    def _cut(self, context: np.ndarray, room: int) -> tuple[int, bool]:
        """Return how many of a context's tokens to keep within `room`, and whether a line break should follow them.

        A question that follows half a sentence reads as its rest. So the cut is then at a sentence's end, if near.
        """
        if len(context) > room and not self._question_first:
            word, ids = self._tokenizer.word, context.tolist()
            for stop in range(room - len(self._line_break), room // 2, -1):
                if _SENTENCE_END.search(word(ids[stop - 1])) and not word(ids[stop])[:1].isdigit():
                    return stop, True
        return min(len(context), room), False
