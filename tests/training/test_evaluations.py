import pytest

from recam.report.training import verdict
from recam.training.evaluations import Evaluation, Evaluations, system_accuracy


def judged(rows, *right, chance=None):
    """After each step the first so many rows are right."""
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


@pytest.mark.parametrize(
    ("is_new_head", "right_and_loss", "kept"),
    [
        (True, [(11, 1.6), (76, 1.6), (70, 1.0), (75, 0.8), (73, 0.7)], 4),  # a lucky lead of a row or three
        (True, [(11, 1.6), (76, 1.6), (60, 0.7)], 1),
        (True, [(11, 1.6), (60, 0.7), (76, 1.6)], 2),
        (True, [(30, 1.6), (20, 1.7)], 1),
        (False, [(80, 1.0), (79, 0.5)], 0),
        (False, [(80, 1.0), (82, 1.1)], 0),
        (False, [(80, 1.0), (83, 0.9), (81, 0.8)], 2),
    ],
)
def test_the_loss_chooses_among_accuracies_that_may_differ_by_luck(is_new_head, right_and_loss, kept):
    evaluations, rows = Evaluations(None, is_new_head), {"held_out": dict.fromkeys(range(100), (0, False))}
    for step, (right, loss) in enumerate(right_and_loss):
        evaluations.add(Evaluation(step, None, right / 100, loss, None), rows)
    assert evaluations.kept_step == kept


def test_patience_lasts_while_the_accuracy_rises_or_the_loss_falls():
    evaluations, rows = Evaluations(None, False), {"held_out": dict.fromkeys(range(100), (0, False))}
    waited = []
    for step, (right, loss) in enumerate([(80, 1.0), (81, 1.1), (82, 1.2), (82, 1.2), (81, 0.9), (81, 1.0), (70, 0.5)]):
        evaluations.add(Evaluation(step, None, right / 100, loss, None), rows)
        waited.append(evaluations.since_progress(0))
    assert waited == [0, 0, 0, 1, 0, 1, 2]


def test_a_later_stage_counts_only_where_the_first_abstains():
    first = {"a": (1, False), "b": (0, False), "c": (0, True), "d": (0, True)}
    second = {"a": (0, False), "b": (1, False), "c": (1, False), "d": (0, False)}
    assert system_accuracy([{"dev": first, "held_out": {}}, {"dev": second, "held_out": {}}]) == {
        "dev": 0.5,
        "held_out": None,
    }
