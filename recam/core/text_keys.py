"""Hash the text of rows, so that rows that were trained on can be recognized and kept out of accuracy."""

from collections.abc import Iterable

from recam.core.digests import digest
from recam.core.records import GAP, Question


def keys_of(rows: Iterable[Question]) -> set[str]:
    """Return hashes of the rows' questions and passages, by which they can be recognized without storing their text."""
    return {text_key(text) for row in rows for text in _texts(row) if text}


def text_key(text: str) -> str:
    return digest(plain_text(text))


def _texts(row: Question) -> list[str]:
    """Return the texts that identify a row: its question, its passage, its filled-in sentence and its whole article.

    Another row may have been cut from the same sentence or article at a different word.
    """
    if row.gaps:
        return [row.text, row.passage]
    answers = row.options if row.label is None else [row.options[row.label]]
    sentences = [row.text.replace(GAP, answer) for answer in answers]
    return [row.text, row.passage, *sentences, *(sentence + row.passage for sentence in sentences)]


def plain_text(text: str) -> str:
    return "".join(text.casefold().split())
