import pytest

from recam.report.training import verdict
from recam.training.evaluations import Evaluation, Evaluations, system_accuracy


def judged(rows, *right, chance=None):
    """Return whether training helped and the verdict's text, where `right` counts the right rows after each step."""
    evaluations = Evaluations(chance, chance is not None)
    for step, count in enumerate(right):
        results = {"held_out": {str(row): (float(row < count), False) for row in range(rows)}, "dev": {}}
        evaluations.add(Evaluation(step, None, count / rows, 1.0, None), results)
    report = evaluations.report()
    return report["helped"], verdict({"name": "it", **report})


@pytest.mark.parametrize(
    ("rows", "right", "chance", "helped", "words"),
    [
        (5, (0, 1), 0.2, False, "may still be at chance (20.00%)"),
        (100, (2, 25), 0.2, False, "may still be at chance"),
        (100, (20, 60), 0.2, True, "training helped"),
        (100, (80, 84), None, False, "which may be chance"),
        (100, (80, 85), None, True, "training helped"),
        (100, (80, 85, 70, 70), None, False, "which may be chance"),  # the best of three
        (100, (80, 70), None, False, "starting weights are kept"),
    ],
)
def test_helped_is_said_only_of_a_gain_beyond_chance(rows, right, chance, helped, words):
    said, text = judged(rows, *right, chance=chance)
    assert said is helped and words in text


def test_a_later_stage_counts_only_where_the_first_abstains():
    first = {"a": (1, False), "b": (0, False), "c": (0, True), "d": (0, True)}
    second = {"a": (0, False), "b": (1, False), "c": (1, False), "d": (0, False)}
    assert system_accuracy([{"dev": first, "held_out": {}}, {"dev": second, "held_out": {}}]) == {
        "dev": 0.5,
        "held_out": None,
    }


def test_a_lower_loss_does_not_outweigh_a_lower_accuracy():
    evaluations, rows = Evaluations(None, True), {"held_out": {}}
    for step, (accuracy, loss) in enumerate([(0.09, 1.61), (0.7, 1.6), (0.66, 1.06), (0.65, 0.81)]):
        evaluations.add(Evaluation(step, None, accuracy, loss, None), rows)
    assert evaluations.best.step == 1
