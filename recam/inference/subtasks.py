"""This module gives each question to the system of its subtask."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from recam.core.formats import ScoreSettings, SystemSpec
from recam.core.records import Answer, Question, Rejection, group_by


def answer_by_subtask(
    settings: ScoreSettings,
    questions: Sequence[Question],
    ask: Callable[[SystemSpec, Sequence[Question]], Sequence[Answer | Rejection]],
) -> list[Answer | Rejection]:
    """Put each question to its subtask's system through `ask`, and return the outcomes in the questions' order.

    A question whose subtask has no system is rejected. An answer below --min-confidence becomes an abstention.
    """
    outcomes: dict[int, Answer | Rejection] = {}
    for system, places in by_system(settings, questions).items():
        asked = [questions[place] for place in places]
        if system:
            answered = ask(system, asked)
        else:
            answered = [question.rejected(f"no --system is given for subtask {question.subtask}") for question in asked]
        outcomes.update(zip(places, answered, strict=True))
    min_confidence = settings.min_confidence or 0
    in_order = (outcomes[place] for place in range(len(questions)))
    return [
        outcome.abstaining_below(min_confidence) if isinstance(outcome, Answer) else outcome for outcome in in_order
    ]


def by_system(settings: ScoreSettings, questions: Sequence[Question]) -> dict[SystemSpec | None, list[int]]:
    """Group the questions' indexes by the system that is to answer them, under None for a subtask with no system.

    The questions are grouped by subtask first, since a system is slow to hash.
    """
    by_subtask = group_by(range(len(questions)), lambda place: questions[place].subtask)
    grouped: dict[SystemSpec | None, list[int]] = defaultdict(list)
    for subtask, places in by_subtask.items():
        grouped[settings.system_for(subtask)] += places
    return grouped
