"""Make up rows as long as those of the dev files, and draw a benchmark's samples from any rows."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from random import Random

from recam.core.records import GAP, Question

# The middles of 32 equal shares of both dev files' passages, in RoBERTa's tokens.
PASSAGE_TOKENS = (
    *(64, 85, 111, 137, 161, 180, 200, 217, 234, 249, 264, 280, 294, 307, 322, 337),
    *(354, 368, 388, 408, 429, 449, 468, 490, 524, 580, 655, 737, 858, 979, 1136, 1484),
)
QUESTION_TOKENS = 28
# Common enough to be one token in any English vocabulary.
_WORDS = "the of and to in is was for on with as by at from it he she they said year city water house day work".split()  # noqa: SIM905
_OPTIONS = ("change", "value", "reason", "system", "power", "form", "idea", "part")
_TEXT_WORDS = 1 << 18


def made_up_rows() -> Iterator[Question]:
    """Yield made-up questions without end.

    Every 32 of them have the lengths of the dev files' passages, and no passage comes twice in millions.
    """
    random = Random(0)
    words = random.choices(_WORDS, k=_TEXT_WORDS + max(PASSAGE_TOKENS))
    text, starts = " ".join(words), list(accumulate((len(word) + 1 for word in words), initial=0))

    def stretch(length: int, first: int) -> str:
        return text[starts[first] : starts[first + length] - 1]

    for block in count():
        for index, length in enumerate(random.sample(PASSAGE_TOKENS, len(PASSAGE_TOKENS))):
            question = f"{stretch(QUESTION_TOKENS - 2, random.randrange(_TEXT_WORDS))} {GAP} ."
            options, row = tuple(random.sample(_OPTIONS, 5)), block * len(PASSAGE_TOKENS) + index
            yield Question(stretch(length, block % _TEXT_WORDS), question, options, random.randrange(5), row=row)


def samples(rows: Sequence[Question], how_many: int, size: int) -> list[list[Question]]:
    """Draw `how_many` shuffled samples that have no row in common, each spread evenly over the rows' lengths."""
    by_length, total = sorted(rows, key=lambda row: len(row.passage)), how_many * size
    spread = [by_length[(2 * index + 1) * len(rows) // (2 * total)] for index in range(total)]
    # The rows are dealt back and forth, so that no sample always gets the longest of a deal.
    deals = [spread[start : start + how_many] for start in range(0, total, how_many)]
    for deal in deals[1::2]:
        deal.reverse()
    return [Random(number).sample(hand, size) for number, hand in enumerate(zip(*deals, strict=True))]
