"""What passes between the readers, the systems and the writers."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

Item = TypeVar("Item")

GAP = "@placeholder"
UNSPECIFIED = "unspecified"
ANSWER_COLUMNS = ("prediction", "answer", "probabilities", "decided_by", "truncated", "summary", "top_words")


@dataclass(frozen=True, slots=True)
class Rejection:
    """A row that could not be used. It holds none of the row's text, except in the columns that are to be kept."""

    source: str
    row: int
    reason: str
    excerpt: str = ""  # only ever read from stored results
    kept: dict[str, Any] | None = field(default=None, compare=False)  # as in a Question, until they are stored as JSON
    key: int = field(default=0, compare=False)  # a hash of the start of a row that could not be parsed

    def describe(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "row": self.row,
            "reason": self.reason,
            "excerpt": self.excerpt,
            **(self.kept or {}),
        }


@dataclass(frozen=True, slots=True)
class Question:
    """A checked row: `text` holds exactly one gap, and `label` indexes `options`. A row to summarize has neither."""

    passage: str
    text: str
    options: tuple[str, ...]
    label: int | None = None
    subtask: str = UNSPECIFIED
    source: str = ""
    row: int = 0
    id: str = ""
    kept: dict[str, Any] | None = field(default=None, compare=False)  # the cells of --keep-columns

    def rejected(self, reason: str) -> Rejection:
        return Rejection(self.source, self.row, reason, kept=self.kept)


@dataclass(frozen=True, slots=True)
class Passage:
    """A checked row that questions are made from."""

    text: str
    summary: str = ""
    subtask: str = UNSPECIFIED
    source: str = ""
    row: int = 0
    id: str = ""

    def rejected(self, reason: str) -> Rejection:
        return Rejection(self.source, self.row, reason)


@dataclass(frozen=True, slots=True)
class Summary:
    text: str
    truncated: bool  # the summarizer read only the start of the passage


@dataclass(frozen=True, slots=True)
class Answer:
    """A system's answer to one question. `prediction` and `decided_by` are None where it abstains."""

    prediction: int | None
    probabilities: tuple[float, ...]
    decided_by: str | None
    truncated: bool
    summary: str | None = None
    top_words: tuple[str, ...] = ()
    work: int = field(default=0, compare=False)  # the tokens times layers that it took; it is not stored

    @property
    def confidence(self) -> float:
        return 0 if self.prediction is None else self.probabilities[self.prediction]

    def columns(self, question: Question) -> dict[str, Any]:
        """ANSWER_COLUMNS, as users see them."""
        chosen = None if self.prediction is None else question.options[self.prediction]
        return {name: chosen if name == "answer" else getattr(self, name) for name in ANSWER_COLUMNS}

    def if_as_sure_as(self, confidence: float) -> "Answer":
        return self if self.confidence >= confidence else replace(self, prediction=None, decided_by=None)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(sum(self.probabilities))


Outcome = Answer | Rejection


def text_size(row: object) -> int:
    """The characters that it holds, for bounds on memory."""
    if isinstance(row, Question):
        return len(row.passage) + len(row.text) + sum(map(len, row.options))
    return len(row.text) + len(row.summary) if isinstance(row, Passage) else 0


def group_by(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def chunks(
    items: Iterable[Item], most: int, size: Callable[[Item], int] = bool, most_size: float = math.inf
) -> Iterator[list[Item]]:
    """Each ends with the item that brings it to `most` items, or to `most_size`."""
    chunk: list[Item] = []
    total = 0
    for item in items:
        chunk.append(item)
        if (total := total + size(item)) >= most_size or len(chunk) == most:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk
