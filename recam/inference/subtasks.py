"""Giving each question to the system of its subtask."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from recam.core.formats import ScoreSettings, SystemSpec
from recam.core.records import Answer, Question, Rejection, group_by


def answer_by_subtask(
    settings: ScoreSettings,
    questions: Sequence[Question],
    ask: Callable[[SystemSpec, Sequence[Question]], Sequence[Answer | Rejection]],
) -> list[Answer | Rejection]:
    """One outcome for each question, in order."""
    outcomes: dict[int, Answer | Rejection] = {}
    for system, places in by_system(settings, questions).items():
        share = [questions[place] for place in places]
        if system:
            own = ask(system, share)
        else:
            own = [one.rejected(f"no --system is given for subtask {one.subtask}") for one in share]
        outcomes.update(zip(places, own, strict=True))
    least = settings.min_confidence or 0
    return [one.if_as_sure_as(least) if isinstance(one, Answer) else one for _, one in sorted(outcomes.items())]


def by_system(settings: ScoreSettings, questions: Sequence[Question]) -> dict[SystemSpec | None, list[int]]:
    """The questions' places. They are grouped by subtask first, since a system is slow to hash."""
    by_subtask = group_by(range(len(questions)), lambda place: questions[place].subtask)
    grouped: dict[SystemSpec | None, list[int]] = defaultdict(list)
    for subtask, places in by_subtask.items():
        grouped[settings.system_for(subtask)] += places
    return grouped
