"""This module finds the sentence of a passage that a question is made from, and the words in it that may be the gap."""

import re
from collections import Counter

from recam.core.records import GAP, Passage

_WORD = re.compile(r"(?<![\w'\u2019@-])[a-z]{4,}(?![\w'\u2019-])")
_NO_ABBREVIATION = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|No))(?<!\bMrs)(?<!\bProf)"
# From 8 to 60 words, so that a dateline alone is no question.
_LEAD = re.compile(rf"""((?:\S++\s++){{7,59}}?\S*{_NO_ABBREVIATION}[.!?]["'\u201d\u2019)]*+)\s++(?=[^\sa-z])""")
_BOILERPLATE = re.compile(
    r"https?://|www\.|\u00a9|\b(?:all rights reserved|click here|we use cookies|enable javascript|media playback"
    r"|follow us|last updated at|share this (?:article|page|story)|(?:sign up|subscribe) (?:for|to) our"
    r"|(?:image|photo) (?:caption|copyright))\b",
    re.IGNORECASE,
)
_ENDING = re.compile(r"(?<=\w{3})(?:ations?|ments?|ions?|ings?|ers?|ies|ied|ally|ly|al|ed|es|[esy])$")
_INFLECTION = re.compile(r"(?:ed|ing|ly|(?<![su])s)?$")
_FUNCTION_WORDS = frozenset(
    """about above according across after again against along also although among another around because been before
    behind being below between both could does doing down during each either even ever every from have having here into
    itself just last many might more most much must near neither next once only onto other over said same says several
    should since some still such than that their them themselves then there these they this those though three through
    towards under until upon very were what when where whether which while whom whose will with within without would
    your four five seven eight nine first second third amid despite following ahead away almost""".split()  # noqa: SIM905
)


def sentence_and_rest(passage: Passage) -> tuple[str, str]:
    """Split a passage into the sentence that a question is made from, and the text that is read to answer it.

    That is its summary and its text, or else its first sentence and the rest, or else two empty strings. Without a
    summary the two add up to the passage, which is how training tells a row that came from --dev.
    """
    if passage.summary:
        return passage.summary, passage.text
    lead = _LEAD.match(passage.text)
    return (lead[1], passage.text[lead.end() :]) if lead else ("", "")


def possible_gaps(sentence: str, rest: str) -> list[re.Match[str]]:
    """Return the sentence's content words of which no form occurs elsewhere in it or in the rest of the passage."""
    if GAP in sentence or _BOILERPLATE.search(sentence):
        return []
    counts = Counter(stems(f"{sentence} {rest}"))
    return [match for match in _WORD.finditer(sentence) if is_content_word(match[0]) and counts[stem(match[0])] == 1]


def why_no_gap(passage: Passage) -> str:
    sentence, name = sentence_and_rest(passage)[0], "summary" if passage.summary else "first sentence"
    if not sentence:
        return "it has no summary, and no first sentence of up to 60 words with more text after it"
    if _BOILERPLATE.search(sentence):
        return f"its {name} is a web page's boilerplate"
    return f"its {name} is too long or has no word that suits a gap"


def is_content_word(word: str) -> bool:
    return bool(_WORD.fullmatch(word)) and word not in _FUNCTION_WORDS


def stem(word: str) -> str:
    """Strip a common ending from a word. This is rough, but enough to tell that `decided` is a form of `decides`."""
    return _ENDING.sub("", word)


def inflection(word: str) -> str:
    """Return a word's grammatical ending, which is -ed, -ing, -ly or -s, or an empty string if it has none."""
    return _INFLECTION.findall(word)[0]


def stems(text: str) -> list[str]:
    return list(map(stem, re.findall(r"\w+", text.casefold())))
