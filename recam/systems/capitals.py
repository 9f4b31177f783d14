"""Try options that all have a capital in mid-sentence in lower case too, since the capital may be a list's style."""

import re
from dataclasses import replace

from recam.core.records import GAP, Answer, Question
from recam.systems.probabilities import likeliest

_SENTENCE_START = re.compile(r"""(?:^|[.!?\n])[\s"'\u201c\u201d\u2018\u2019(\[-]*$""")
_LOOKED_BACK = 40  # characters


def with_lower_case_options(question: Question) -> Question:
    """Add a lower-case spelling of each option to a question whose options all have a capital in mid-sentence.

    Any other question keeps its options as they are.
    """
    if question.gap_number is None:
        options = _spellings(question.text.partition(GAP)[0], question.options)
        return question if options is question.options else replace(question, options=options, spellings=2)
    # All of the row's gaps are spelt alike for each of them, or they would not share their passes.
    first, *later = question.text.split(GAP)
    before_gaps = [first, *(GAP + text for text in later)]
    gaps = [
        gap._replace(options=_spellings(text, gap.options))
        for text, gap in zip(before_gaps, question.gaps, strict=False)
    ]
    options = gaps[question.gap_number].options
    return replace(question, options=options, spellings=len(options) // len(question.options), gaps=tuple(gaps))


def among_written(answer: Answer, question: Question, takes_likeliest: bool) -> Answer:
    """Fold an answer over several spellings back onto the options as written, by adding up their probabilities."""
    if question.spellings == 1:
        return answer
    count = len(question.options) // question.spellings
    probabilities = tuple(sum(answer.probabilities[index::count]) for index in range(count))
    prediction = answer.prediction
    if prediction is not None:
        prediction = likeliest(probabilities) if takes_likeliest else prediction % count
    return replace(answer, prediction=prediction, probabilities=probabilities)


def _spellings(before_gap: str, options: tuple[str, ...]) -> tuple[str, ...]:
    """Return the options, followed by their lower-case spellings if all have a capital in mid-sentence."""
    if not all(option[:1].isupper() for option in options) or _SENTENCE_START.search(before_gap[-_LOOKED_BACK:]):
        return options
    return (*options, *(option.lower() if option.isupper() else option[0].lower() + option[1:] for option in options))
