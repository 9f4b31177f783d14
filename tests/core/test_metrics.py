import pytest

from recam.core.formats import ScoreSettings, SystemSpec
from recam.core.metrics import Calibration, Counts, summarize_counts, wilson_interval


def settings(**trained_on):
    systems = {
        key.removeprefix("on_"): SystemSpec(name="mlm", stages=(), summarizer=None, trained_on=subtasks)
        for key, subtasks in trained_on.items()
    }
    return ScoreSettings(systems=systems, subtask=None, precision="auto")


@pytest.mark.parametrize(
    ("correct", "total", "interval"), [(716, 837, (0.830, 0.878)), (0, 10, (0, 0.278)), (10, 10, (0.722, 1))]
)
def test_wilson_interval(correct, total, interval):
    assert wilson_interval(correct, total) == pytest.approx(interval, abs=5e-4)


def test_an_abstention_is_wrong_and_a_row_without_a_label_is_left_out():
    first, second = Counts(rejected=2), Counts()
    for counts, *row in [(first, "1", 0, 0), (second, "1", 0, None), (second, "1", None, 3), (first, "2", None, None)]:
        counts.record(*row)
    metrics = summarize_counts(Counts.total([first, second]), 1, settings())
    assert [subtask.pop("answered") for subtask in metrics["subtasks"].values()] == [
        {"rows": 2, "coverage": 0.6667, "labelled": 1, "correct": 1, "accuracy": 1, "ci95": [0.2065, 1]},
        {"rows": 0, "coverage": 0, "labelled": 0, "correct": 0, "accuracy": None, "ci95": None},
    ]
    assert metrics == {
        "format_version": 2,
        "rows": {"read": 6, "scored": 4, "rejected": 2, "reused": 1},
        "subtasks": {
            "1": {"scored": 3, "labelled": 2, "correct": 1, "accuracy": 0.5, "ci95": [0.0945, 0.9055]},
            "2": {"scored": 1, "labelled": 0, "correct": 0, "accuracy": None, "ci95": None},
        },
        "overall": {"scored": 4, "labelled": 2, "correct": 1, "accuracy": 0.5, "ci95": [0.0945, 0.9055]},
    }


def test_errors_of_confidence_cancel_within_a_bin_and_add_up_between_bins():
    calibration = Calibration()
    assert calibration.error is None
    for confidence, is_right in [(0.5, True), (0.5, False), (1.0, False), (0.25, True)]:
        calibration.add(confidence, is_right)
    assert calibration.error == (0 + 1 + 0.75) / 4


@pytest.mark.parametrize(
    ("systems", "crossings"),
    [
        ({"*": ("1",)}, {"3-1": "2"}),
        ({"*": ("2",)}, {"3-2": "1"}),
        ({"*": ("1", "2")}, {}),
        ({"*": ()}, {}),
        ({"on_1": ("1",), "on_2": ("2",)}, {}),
        ({"on_1": ("2",), "on_2": ("1",)}, {"3-1": "2", "3-2": "1"}),
    ],
)
def test_a_system_scored_on_the_other_subtask_is_also_subtask_3(systems, crossings):
    counts = Counts()
    counts.record("1", 0, 0)
    counts.record("2", 0, 1)
    subtasks = summarize_counts(counts, 0, settings(**systems))["subtasks"]
    assert set(subtasks) == {"1", "2", *crossings}
    assert all(subtasks[crossing] == subtasks[scored_on] for crossing, scored_on in crossings.items())
