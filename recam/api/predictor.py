"""Answers without an output folder: for a list in this process, or for a Ray Dataset."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from recam.api.keywords import takes
from recam.core.errors import UsageError
from recam.core.flags import build
from recam.core.options import AnswerOptions, LoadOptions, Systems, WorkerOptions

if TYPE_CHECKING:
    from ray.data import Dataset

    from recam.inference.predict import RowPredictor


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

    def predict(self, questions: Iterable[Mapping[str, Any]]) -> list[Prediction]:
        """One prediction for each question, in order. A question has the fields of an input row.

        One that cannot be used raises UsageError, with its place in the list and the reason.
        """
        if isinstance(questions, Mapping | str) or hasattr(questions, "columns"):
            raise UsageError("predict takes a list of dicts, such as [question] or frame.to_dict('records').")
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

    return with_answers(options.dataset, choose_settings(build(LoadOptions, options)), options.hardware, options.prefix)
