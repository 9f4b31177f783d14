from contextlib import suppress
from unittest.mock import Mock

from recam.core.records import GAP, Answer
from recam.scoring.crash_tracker import Attempt, CrashTracker, answer_tracked
from tests.helpers import questions


def test_crashes_count_as_progress_only_while_some_rows_are_answered():
    tracker = CrashTracker()

    def progress_in(crashes):
        before = tracker.report().rows_tried_alone
        for row in range(crashes):
            tracker.begin([Attempt("slice", "scoring", row)])
        return tracker.report().rows_tried_alone - before

    assert (progress_in(100), progress_in(5)) == (24, 0)
    tracker.end([Attempt("slice", "scoring", 0)], [Answer(0, (1.0,), "test", False)])
    assert progress_in(5) == 5


def test_each_gap_keeps_its_own_answer_while_another_row_keeps_crashing(monkeypatch):
    tracker, asked = CrashTracker(), []
    remote = {name: Mock(remote=getattr(tracker, name)) for name in ("begin", "end", "fail", "outcomes")}
    monkeypatch.setattr("ray.get", lambda value: value)
    many = {"article": "", "question": f"{GAP} {GAP}", "options": [["a", "b"], ["a", "b", "c"]]}
    gaps = questions([many, many | {"article": "poison"}])

    def answer(gaps):
        asked.append(len(gaps))
        if any(gap.passage for gap in gaps):
            raise ValueError("poison")
        return [Answer(0, (0.0,) * len(gap.options), "test", False) for gap in gaps]

    outcomes = None
    for _ in range(20):
        with suppress(ValueError):
            outcomes = outcomes or answer_tracked(Mock(**remote), [Attempt("slice", "scoring")], gaps, answer, bool)
    assert [len(outcome.probabilities) for outcome in outcomes[:2]] == [2, 3]
    assert [(outcome.row, outcome.gap_number) for outcome in outcomes[2:]] == [(1, 0), (1, 1)]
    assert set(asked) == {4, 2}
