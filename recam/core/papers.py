"""List the rows of the two papers' tables, and the system that reproduces each."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import get_args

from recam.core.formats import Context, Similarity

# Each column of a table has a subtask to train on, and a subtask to score on.
COLUMNS = {"1": ("1", "1"), "2": ("2", "2"), "3-1": ("1", "2"), "3-2": ("2", "1")}


class Split(StrEnum):
    TRIAL = "trial"
    TRAIN = "train"
    DEV = "dev"
    TEST = "test"


@dataclass(frozen=True)
class PaperTraining:
    """A `PaperTraining` names one training run, which several rows of the tables may share."""

    system: str
    similarity: Similarity | None = None

    def __str__(self) -> str:
        return "-".join(filter(None, (self.system, self.similarity)))


@dataclass(frozen=True)
class Setup:
    """A `Setup` names the system that is scored for a table's row, and the training that it needs.

    If `system` is not the one that was trained, it takes the model in `subfolder` of the trained system.
    """

    system: str
    training: PaperTraining | None = None
    subfolder: str = ""
    context: Context | None = None

    def __str__(self) -> str:
        if not self.training:
            return "-".join(filter(None, (self.system, "untrained", self.context)))
        return str(self.training) if self.training.system == self.system else self.system


@dataclass(frozen=True)
class Row:
    """A `Row` is one line of a paper's table: its published accuracies, and the setup that reproduces them."""

    name: str
    setup: Setup
    figures: tuple[float | None, ...]  # the paper's, in percent, for the first of COLUMNS
    branch: str | None = None  # the answers of other stages count as abstentions, which saves a run without them

    def published(self, column: str) -> float | None:
        """Return the paper's accuracy in `column` as a share from 0 to 1, or None if it gives none."""
        percent = self.figures[list(COLUMNS).index(column)]
        return None if percent is None else round(percent / 100, 4)


@dataclass(frozen=True)
class Table:
    title: str
    split: Split
    rows: tuple[Row, ...]


def _trained(system: str, similarity: Similarity | None = None) -> Setup:
    return Setup(system, PaperTraining(system, similarity))


_UNTRAINED = Setup("top5-cosine")
_CASCADE = _trained("cascade")
_COSINE = Setup("top5-cosine", _CASCADE.training)
_BERT_S = _trained("bert-s", "dot")


def _with_context(context: Context) -> Row:
    setup = _UNTRAINED if context == "fit" else Setup("top5", context=context)
    return Row(f"context-{context}", setup, (None, None), branch="top5")


TABLES = (
    Table(
        "Shukla et al., table 1",
        Split.DEV,
        (
            Row("classifier", Setup("classifier", _CASCADE.training, "classifier"), (72.69, 73.20)),
            Row("t5", _trained("t5"), (57.20, 57.85)),
            Row("top5-untrained", _UNTRAINED, (72.64, 73.36), branch="top5"),
            Row("top5-cosine-untrained", _UNTRAINED, (77.76, 77.95)),
            Row("top5", _CASCADE, (81.30, 82.23), branch="top5"),
            Row("top5-cosine", _COSINE, (85.10, 86.03)),
            Row("cascade", _CASCADE, (87.25, 88.40)),
        ),
    ),
    Table(
        "Shukla et al., table 2",
        Split.TEST,
        (
            Row("top5-cosine", _COSINE, (83.20, 85.37, 77.24, 73.92)),
            Row("cascade", _CASCADE, (86.22, 87.10, 82.44, 78.56)),
        ),
    ),
    Table(
        "Shukla et al., section 4: the contexts of untrained top5",
        Split.DEV,
        tuple(_with_context(context) for context in get_args(Context) if context != "windows"),
    ),
    Table(
        "Markchom and Liang, table 2",
        Split.DEV,
        (
            Row("bert-s", _BERT_S, (48, 46)),
            Row("bert-s-cosine", _trained("bert-s", "cosine"), (34, 31)),
            Row("bert-s-euclidean", _trained("bert-s", "euclidean"), (33, 31)),
        ),
    ),
    Table(
        "Markchom and Liang, table 3, trial",
        Split.TRIAL,
        (
            Row("mlp", _trained("mlp"), (44, 28, 20, 19)),
            Row("ga-reader", _trained("ga-reader"), (32, 25, 24, 25)),
            Row("bert-c", _trained("bert-c"), (26, 14, 21, 21)),
            Row("bert-s", _BERT_S, (50, 30, 29, 27)),
        ),
    ),
    Table(
        "Markchom and Liang, table 3, test",
        Split.TEST,
        (
            Row("mlp", _trained("mlp"), (47, 46, 27, 25)),
            Row("ga-reader", _trained("ga-reader"), (19, 21, 20, 19)),
            Row("bert-c", _trained("bert-c"), (38, 34, 24, 25)),
            Row("bert-s", _BERT_S, (50, 49, 34, 39)),
        ),
    ),
)
# Each variant lacks one more part than the last, and is trained on both subtasks at once.
# They take hours, so they run only when they are asked for.
BEST_VARIANTS: dict[str, dict[str, float]] = {
    "best": {},
    "best-no-in-passage": {"in_passage": False},
    "best-no-rereading": {"in_passage": False, "ask_below": 0},
    "best-no-rarity": {"in_passage": False, "ask_below": 0, "rarity": False},
}
OWN_TABLE = Table("recam's own", Split.DEV, tuple(Row(name, _trained(name), (None, None)) for name in BEST_VARIANTS))
PAPER_ROWS = tuple(dict.fromkeys(row.name for table in TABLES for row in table.rows))
ROW_NAMES = (*PAPER_ROWS, *BEST_VARIANTS)


@dataclass(frozen=True)
class LabelledFile:
    """A `LabelledFile` identifies one official file with labels, so that a run on it can be set beside the papers."""

    split: Split
    subtask: str
    rows: int
    content: str  # a digest of what a prediction keeps of each row


LABELLED_FILES = (
    LabelledFile(Split.DEV, "1", 837, "06fe69f5dde24119"),
    LabelledFile(Split.DEV, "2", 851, "dd41d4d3d8904f06"),
    LabelledFile(Split.TRIAL, "1", 1000, "788b3cfa2d752a9e"),
    LabelledFile(Split.TRIAL, "2", 1000, "466b5c29ebb30166"),
)


def figures_on(file: LabelledFile, row_name: str | None) -> Iterator[tuple[str, str, float]]:
    """Yield (authors, system's name, accuracy in percent) for the papers' results on one official data file.

    Each paper's table gives its best row, and the row called `row_name` if it has one.
    """
    column = list(COLUMNS).index(file.subtask)
    for table in TABLES:
        if table.split is not file.split:
            continue
        figures = {row.name: figure for row in table.rows if (figure := row.figures[column])}
        for name, figure in figures.items():
            if name == row_name or figure == max(figures.values()):
                yield table.title.partition(",")[0], name, figure
