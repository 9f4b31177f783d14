"""Finding the answers that rows already have, in slices of another version or name of their shard."""

from collections.abc import Collection, Iterable, Sequence

from recam.core.formats import ANY_SUBTASK, ScoreSettings
from recam.core.records import Answer, Question, Rejection
from recam.outputs.predictions import PredictionRow, answer_of, read_footer, read_slice, stored_keys
from recam.outputs.row_keys import content_key, key_of, rough_key
from recam.storage.files import File


class EarlierSlices:
    """Tells which slices are worth opening for some rows.

    A slice of 0.1.0 has no keys, so it is trusted only for the very file that it was made from, and row for row.
    """

    def __init__(self, slices: Iterable[File], same_file: Collection[File]) -> None:
        self._places: dict[int, File] = {}
        self._has_rough_keys = False
        for file in slices:
            footer = read_footer(file)
            if footer.keys is not None:
                self._places |= dict.fromkeys(stored_keys(footer).tolist(), file)
            elif file in same_file:
                self._places |= dict.fromkeys(_outcomes(file), file)
                self._has_rough_keys = True

    def holding(self, questions: Sequence[Question]) -> tuple[File, ...]:
        keys = [*map(content_key, questions), *map(_rough, questions if self._has_rough_keys else [])]
        return tuple({self._places[key]: None for key in keys if key in self._places})


def reuse(
    questions: Sequence[Question], slices: Sequence[File], settings: ScoreSettings, retry_rejected: bool
) -> dict[Question, tuple[Answer | Rejection, str | None]]:
    """Those of `questions` for which one of `slices` has an outcome, with the run that made it."""
    # With a system for each subtask, a row may have been rejected for its subtask alone.
    keeps_rejections = not retry_rejected and settings.systems.keys() == {ANY_SUBTASK}
    open_rows = {question: (content_key(question), _rough(question)) for question in questions} if slices else {}
    found: dict[Question, tuple[Answer | Rejection, str | None]] = {}
    for outcomes in map(_outcomes, slices):
        for question, keys in list(open_rows.items()):
            earlier = outcomes.get(keys[0]) or outcomes.get(keys[1]) or outcomes.get(_rejected_at(question))
            if isinstance(earlier, Rejection) and keeps_rejections:
                found[question] = question.rejected(earlier.reason), None
            elif isinstance(earlier, dict) and _same_system(settings, earlier["subtask"], question.subtask):
                found[question] = answer_of(earlier), earlier["run"]
            else:
                continue
            del open_rows[question]
    return found


def _outcomes(file: File) -> dict[int, PredictionRow | Rejection]:
    rows, footer = read_slice(file.uri)
    if footer.keys is None:
        answers = {
            key_of(row["row"], rough_key(row["question"], row["options"], row["passage_words"])): row for row in rows
        }
        return {**answers, **{key_of(rejection.row, rejection.excerpt): rejection for rejection in footer.rejections}}
    by_number: dict[int, PredictionRow | Rejection] = {row["row"]: row for row in rows}
    by_number |= {rejection.row: rejection for rejection in footer.rejections}
    return {key: by_number[number] for key, number in zip(stored_keys(footer).tolist(), sorted(by_number), strict=True)}


def _rough(question: Question) -> int:
    return key_of(question.row, rough_key(question.text, question.options, len(question.passage.split())))


def _rejected_at(question: Question) -> int:
    return key_of(question.row, question.excerpt)


def _same_system(settings: ScoreSettings, first: str, second: str) -> bool:
    return first == second or settings.system_for(first) == settings.system_for(second)
