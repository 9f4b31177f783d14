from recam.core.records import Answer
from recam.scoring.crash_tracker import Attempt, CrashTracker


def test_crashes_count_as_progress_only_while_some_rows_are_answered():
    tracker = CrashTracker()

    def progress_in(crashes):
        before = tracker.report().rows_tried_alone
        for row in range(crashes):
            tracker.begin([Attempt("slice", "scoring", row)])
        return tracker.report().rows_tried_alone - before

    assert (progress_in(100), progress_in(5)) == (24, 0)
    tracker.end([Attempt("slice", "scoring", 0)], Answer(0, (1.0,), "test", False))
    assert progress_in(5) == 5
