"""Define the records that pass between the readers, the systems and the writers."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

Item = TypeVar("Item")

GAP = "@placeholder"
UNSPECIFIED = "unspecified"
ANSWER_COLUMNS = (
    "prediction",
    "answer",
    "probabilities",
    "decided_by",
    "truncated",
    "summary",
    "top_words",
    "gap_number",
)
MAX_GAPS = 1000  # in one row

_SHOWN_CHARACTERS = 200  # on each side of a gap in a text with many
_BEFORE_SENTENCE = re.compile(r""".*[.!?]["')]*\s+""", re.DOTALL)
_TO_SENTENCE_END = re.compile(r""".*?[.!?]["')]*(?=\s)""", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Rejection:
    """A `Rejection` says which row could not be used, and why. It holds none of the row's text except kept columns."""

    source: str
    row: int
    reason: str
    excerpt: str = ""  # only ever read from stored results
    kept: dict[str, Any] | None = field(default=None, compare=False)  # as in a Question, until they are stored as JSON
    key: int = field(default=0, compare=False)  # a hash of the start of a row that could not be parsed
    gap_number: int | None = None  # if only this gap of the row is rejected

    def describe(self) -> dict[str, Any]:
        place: dict[str, Any] = {"source": self.source, "row": self.row}
        if self.gap_number is not None:
            place["gap_number"] = self.gap_number
        return {**place, "reason": self.reason, "excerpt": self.excerpt, **(self.kept or {})}


class Gap(NamedTuple):
    """A `Gap` holds the options and the label of one gap, in a row that has many. A rejected gap has no options."""

    options: tuple[str, ...]
    label: int | None


@dataclass(frozen=True, slots=True)
class Question:
    """A `Question` is a validated input row, or one gap of it.

    `label` indexes `options`. A row to summarize has no text and no options.
    """

    passage: str
    text: str
    options: tuple[str, ...]
    label: int | None = None
    subtask: str = UNSPECIFIED
    source: str = ""
    row: int = 0
    id: str = ""
    kept: dict[str, Any] | None = field(default=None, compare=False)  # the cells of --keep-columns
    reference: str = field(default="", compare=False)  # the summary that a summarizer's is measured against
    spellings: int = 1  # how many times `options` lists each option, which it does in turns
    gap_number: int | None = None  # among `gaps`. Without it, `text` holds exactly one gap.
    gaps: tuple[Gap, ...] = ()  # all that `text` holds

    def rejected(self, reason: str) -> Rejection:
        return Rejection(self.source, self.row, reason, kept=self.kept, gap_number=self.gap_number)

    @property
    def shown_text(self) -> str:
        """Return the question's text for display. Of a text with many gaps, return only this gap's sentence.

        The other gaps in that sentence are shown as blanks.
        """
        if self.gap_number is None:
            return self.text
        parts, split = self.text.split(GAP), self.gap_number + 1
        before = "___".join(parts[:split])[-_SHOWN_CHARACTERS:]
        after = "___".join(parts[split:])[:_SHOWN_CHARACTERS]
        if earlier := _BEFORE_SENTENCE.match(before):
            before = before[earlier.end() :]
        if rest := _TO_SENTENCE_END.match(after):
            after = rest[0]
        return " ".join((before + GAP + after).split())


@dataclass(frozen=True, slots=True)
class Passage:
    """A `Passage` is a validated input row that questions are generated from."""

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
    """An `Answer` is a system's result for one question. `prediction` and `decided_by` are None where it abstains."""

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
        """Return the values of the output columns (ANSWER_COLUMNS) for this answer to `question`."""
        chosen = None if self.prediction is None else question.options[self.prediction]
        of_question = {"answer": chosen, "gap_number": question.gap_number}
        return {name: of_question[name] if name in of_question else getattr(self, name) for name in ANSWER_COLUMNS}

    def abstaining_below(self, confidence: float) -> "Answer":
        """Return this answer if it reaches `confidence`, or else a copy that abstains."""
        return self if self.confidence >= confidence else replace(self, prediction=None, decided_by=None)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(sum(self.probabilities))


Outcome = Answer | Rejection


def text_size(row: object) -> int:
    """Return the number of characters in a question or a passage, to bound memory. Anything else counts 0."""
    if isinstance(row, Question):
        return len(row.passage) + len(row.text) + len(row.reference) + sum(map(len, row.options))
    return len(row.text) + len(row.summary) if isinstance(row, Passage) else 0


def by_row(items: Iterable[Item], question_of: Callable[[Item], Any] = lambda item: item) -> Iterator[list[Item]]:
    """Group consecutive items that are gaps of the same row. Every other item is a group of its own."""

    def key(item: Item) -> object:
        question = question_of(item)
        return object() if question.gap_number is None else (question.source, question.row)

    return (list(gaps) for _, gaps in groupby(items, key))


def row_name(row: Mapping[str, Any]) -> str:
    """Return the row's number, with any gap's number, as text for a message, such as "3" or "3, gap 12,"."""
    return str(row["row"]) if row.get("gap_number") is None else f"{row['row']}, gap {row['gap_number']},"


def group_by(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def chunks(
    items: Iterable[Item], most: int, size: Callable[[Item], int] = bool, most_size: float = math.inf
) -> Iterator[list[Item]]:
    """Split `items` into lists, each of which ends once it has `most` items or their sizes add up to `most_size`."""
    chunk: list[Item] = []
    total = 0
    for item in items:
        chunk.append(item)
        total += size(item)
        if total >= most_size or len(chunk) == most:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk
