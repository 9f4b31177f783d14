"""Answers without an output folder: for a list in this process, or for a Ray Dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, TypeVar, overload

from recam.api.keywords import takes
from recam.core.errors import UsageError
from recam.core.flags import build
from recam.core.options import AnswerOptions, LoadOptions, Systems, WorkerOptions

if TYPE_CHECKING:
    from ray.data import Dataset

    from recam.inference.predict import RowPredictor

Rows = TypeVar("Rows")


@dataclass(frozen=True)
class Prediction:
    """Each field is the column of the same name in a scoring run's predictions."""

    prediction: int | None
    answer: str | None
    probabilities: tuple[float, ...]
    decided_by: str | None
    truncated: bool
    summary: str | None
    top_words: tuple[str, ...]


class Predictor:
    """A system that is loaded in this process. `recam.load` makes one."""

    def __init__(self, predictor: "RowPredictor") -> None:
        self._predictor = predictor

    @overload
    def predict(self, questions: Sequence[Mapping[str, Any]] | Iterator[Mapping[str, Any]]) -> list[Prediction]: ...

    @overload
    def predict(self, questions: Rows, prefix: str = "") -> Rows: ...

    def predict(self, questions: Any, prefix: str = "") -> Any:
        """One prediction for each question, in order. A question is a dict with the fields of an input row.

        One that cannot be used raises UsageError, with its place in the list and the reason.

        A pandas DataFrame or an Arrow table comes back with the columns that `score_dataset` adds.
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


@takes(LoadOptions)
def load(options: LoadOptions) -> Predictor:
    """A system's name, or a folder from `recam train`, ready to answer. No Ray is started."""
    from recam.inference.predict import in_this_process

    return Predictor(in_this_process(options))


@dataclass(frozen=True)
class _DatasetOptions(WorkerOptions, AnswerOptions):
    dataset: Any
    system: Systems = ()
    _: KW_ONLY
    prefix: str = ""


@takes(_DatasetOptions)
def score_dataset(options: _DatasetOptions) -> "Dataset":
    """The dataset with a column for each field of Prediction, and `rejected`, each named with `prefix` in front.

    Every row and column stays. `rejected` is null, or else the reason why the row has no answer.
    """
    from recam.inference.choose import choose_settings
    from recam.scoring.dataset import with_answers

    settings = choose_settings(build(LoadOptions, options))
    return with_answers(options.dataset, settings, options.row_format, options.execution, options.prefix)
