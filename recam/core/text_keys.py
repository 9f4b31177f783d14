"""Digests by which the text of a row is known again, so that rows that were trained on are kept out of accuracy."""

from collections.abc import Iterable

from recam.core.digests import digest
from recam.core.records import GAP, Question


def keys_of(rows: Iterable[Question]) -> set[str]:
    """What tells the rows' questions and passages again, without holding their text."""
    return {text_key(text) for row in rows for text in _texts(row) if text}


def text_key(text: str) -> str:
    return digest(plain_text(text))


def _texts(row: Question) -> list[str]:
    """With the sentence and the whole article that it was cut from, which another row may have cut elsewhere."""
    if row.gaps:
        return [row.text, row.passage]
    answers = row.options if row.label is None else [row.options[row.label]]
    sentences = [row.text.replace(GAP, answer) for answer in answers]
    return [row.text, row.passage, *sentences, *(sentence + row.passage for sentence in sentences)]


def plain_text(text: str) -> str:
    return "".join(text.casefold().split())
