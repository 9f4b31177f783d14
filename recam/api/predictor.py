"""Answer questions without an output folder: a list in this process, or a Ray Dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, TypeVar, overload

from recam.api.keywords import takes
from recam.core.errors import UsageError
from recam.core.flags import build
from recam.core.imports import importing
from recam.core.options import AnswerOptions, LoadOptions, SampleOptions, Systems, WorkerOptions
from recam.core.records import Question

if TYPE_CHECKING:
    from ray.data import Dataset

    from recam.inference.predict import RowPredictor

Rows = TypeVar("Rows")


@dataclass(frozen=True)
class Prediction:
    """A `Prediction` is the answer to one question. Its fields match the columns of a scoring run's predictions."""

    prediction: int | None
    answer: str | None
    probabilities: tuple[float, ...]
    decided_by: str | None
    truncated: bool
    summary: str | None
    top_words: tuple[str, ...]
    gap_number: int | None = None


class Predictor:
    """A `Predictor` answers questions with a system that is loaded in this process. `recam.load` makes one."""

    def __init__(self, predictor: "RowPredictor") -> None:
        self._predictor = predictor

    @overload
    def predict(self, questions: Sequence[Mapping[str, Any]] | Iterator[Mapping[str, Any]]) -> list[Prediction]: ...

    @overload
    def predict(self, questions: Rows, prefix: str = "") -> Rows: ...

    def predict(self, questions: Any, prefix: str = "") -> Any:
        """Answer fill-in-the-gap questions, and return one prediction for each gap of each question, in order.

        A question is a dict like an input row. One that cannot be used raises UsageError, with its place in the list
        and the reason. A pandas DataFrame or an Arrow table comes back with the columns that `score_dataset` adds.
        """
        import pyarrow as pa

        from recam.inference.tables import frame_with_answers, table_with_answers

        if isinstance(questions, pa.Table | pa.RecordBatch):
            return table_with_answers(self._predictor, questions, prefix)
        if hasattr(questions, "iloc") and hasattr(questions, "columns"):
            return frame_with_answers(self._predictor, questions, prefix)
        if isinstance(questions, Mapping | str) or hasattr(questions, "columns"):
            raise UsageError("predict takes a list of dicts, a pandas DataFrame or an Arrow table.")
        answered = self._predictor.answer_all(self._predictor.read(questions))
        return [Prediction(**answer.columns(question)) for question, answer in answered]


@dataclass(frozen=True)
class _LoadOptions(SampleOptions, LoadOptions):
    pass


@takes(_LoadOptions)
def load(options: _LoadOptions) -> Predictor:
    """Load a question-answering system into this process, without Ray, and return a Predictor for it.

    The system is given by its name, or as a folder that `recam train` wrote. With `fast=True`, `sample` gives rows like
    those to come, from which it learns when a short pass is enough.
    """
    if options.fast and options.sample is None:
        raise UsageError("fast=True learns from rows like those to come. Give a few hundred of them as `sample`.")
    sample = _sample_of(options)
    with importing():
        from recam.inference.predict import in_this_process

    return Predictor(in_this_process(options, sample or ()))


@dataclass(frozen=True)
class _DatasetOptions(SampleOptions, WorkerOptions, AnswerOptions):
    dataset: Any
    system: Systems = ()
    _: KW_ONLY
    prefix: str = ""


@takes(_DatasetOptions)
def score_dataset(options: _DatasetOptions) -> "Dataset":
    """Answer the questions in a Ray Dataset, and return the dataset with columns for the answers.

    It gains a column for each field of Prediction, and `rejected`, each named with `prefix` in front.
    Every row and column stays, and a row with many gaps comes once for each.
    `rejected` is null, or else the reason why the row has no answer.

    With `fast=True` it first learns from `sample`, or else from a random sample of the dataset.
    """
    from recam.inference.choose import choose_settings
    from recam.scoring.dataset import with_answers

    loading = build(_LoadOptions, options)
    sample, settings = _sample_of(loading), choose_settings(loading)
    return with_answers(options.dataset, settings, options.row_format, options.execution, options.prefix, sample)


def _sample_of(options: _LoadOptions) -> list[Question] | None:
    """Return the usable questions of the sample that fast=True learns from, or None if no sample is given."""
    if options.sample is None:
        return None
    if not options.fast:
        raise UsageError("`sample` is what fast=True learns from. Add fast=True.")
    from recam.inference.tables import usable_questions

    return usable_questions(options.sample, options.subtask, options.row_format)
