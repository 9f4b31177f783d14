"""Answers without an output folder: for a list in this process, or for a Ray Dataset."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from recam.api.options import DatasetOptions, LoadOptions, Locations, build, checked, listed
from recam.core.errors import UsageError
from recam.core.records import Answer, Question
from recam.core.settings import Hardware, ModelChoices, Precision, ScoreSettings
from recam.systems import DEFAULT_SYSTEM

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
        return [_prediction(*answered) for answered in self._predictor.answer_all(self._predictor.read(questions))]


def load(system: Locations = DEFAULT_SYSTEM, **options: Unpack[LoadOptions]) -> Predictor:
    """A system's name, or a folder from `recam train`, ready to answer. No Ray is started."""
    from recam.inference.predict import in_this_process

    return Predictor(in_this_process(*settings_of(system, checked(options, LoadOptions))))


def score_dataset(
    dataset: "Dataset", system: Locations = DEFAULT_SYSTEM, *, prefix: str = "", **options: Unpack[DatasetOptions]
) -> "Dataset":
    """The dataset with a column for each field of Prediction, and `rejected`, each named with `prefix` in front.

    Every row and column stays. `rejected` is null, or else the reason why the row has no answer.
    """
    from recam.scoring.dataset import with_answers

    return with_answers(dataset, *settings_of(system, checked(options, DatasetOptions)), prefix)


def settings_of(system: Locations, given: Mapping[str, Any]) -> tuple[ScoreSettings, Hardware]:
    from recam.inference.choose import choose_systems
    from recam.outputs.locations import cloud_lookups_forbidden

    with cloud_lookups_forbidden():
        systems = choose_systems(listed(system), build(ModelChoices, given), [])
    settings = ScoreSettings(
        systems=systems,
        subtask=given.get("subtask"),
        precision=given.get("precision", Precision.AUTO),
        min_confidence=given.get("min_confidence"),
    )
    return settings, build(Hardware, given)


def _prediction(question: Question, answer: Answer) -> Prediction:
    return Prediction(**answer.columns(question))
