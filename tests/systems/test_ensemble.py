import math
from dataclasses import replace
from random import Random

import pytest

from recam.core.formats import Blend, Ensemble, SystemSpec
from recam.core.metrics import Calibration
from recam.core.records import GAP, Answer, Question, Rejection
from recam.systems.ensemble import answer_together, blended, learn_blend
from recam.systems.probabilities import among_options, likeliest

CHEAP, COSTLY = (SystemSpec(name=name, stages=(), summarizer=None) for name in ("cheap", "costly"))
ROW = Question("", GAP, ("red", "dark blue"))


def answer(*probabilities, **others):
    return replace(Answer(likeliest(probabilities), probabilities, "stage", False), **others)


def simulated(count, seed):
    """Return rows of two to five options, and two members' answers: one thrice too sure, and one at random."""
    random, rows, boastful, clueless = Random(seed), [], [], []
    for _ in range(count):
        truth = [random.gauss(0, 1.5) for _ in range(random.randint(2, 5))]
        [label] = random.choices(range(len(truth)), among_options(truth))
        rows.append(replace(ROW, options=tuple("abcde"[: len(truth)]), label=label))
        boastful.append(answer(*among_options([3 * score for score in truth])))
        clueless.append(answer(*among_options([random.gauss(0, 1.5) for _ in truth])))
    return rows, boastful, clueless


def test_the_weights_undo_overconfidence_and_ignore_noise():
    rows, *members = simulated(3000, seed=0)
    blend = learn_blend(rows, members, in_passage=False)
    assert blend.weights == pytest.approx((1 / 3, 0), abs=0.04) and blend.in_passage == 0

    before, after = Calibration(), Calibration()
    for row, *answers in zip(*simulated(3000, seed=1), strict=True):
        for calibration, given in ((before, answers[0]), (after, blended(blend, row, answers, "ensemble"))):
            calibration.add(given.confidence, given.prediction == row.label)
    assert before.error > 0.15 and after.error < 0.03


def test_a_few_easy_rows_or_an_impossible_label_give_moderate_weights():
    rows = [replace(ROW, label=0)] * 3
    [easy] = learn_blend(rows, [[answer(0.6, 0.4)] * 3], in_passage=False).weights
    [wrong] = learn_blend(rows, [[answer(0.0, 1.0)] * 3], in_passage=False).weights
    assert 1 < easy < 2 and -1 < wrong < 0


@pytest.mark.parametrize(("label", "sign"), [(0, 1), (1, -1)])
def test_occurring_in_the_passage_counts_as_the_rows_teach_and_only_if_asked(label, sign):
    rows, answers = [replace(ROW, passage="It is red.", label=label)] * 50, [[answer(0.5, 0.5)] * 50]
    assert sign * learn_blend(rows, answers, in_passage=True).in_passage > 3
    assert learn_blend(rows, answers, in_passage=False).in_passage == 0


@pytest.mark.parametrize(("label", "sign"), [(0, -1), (1, 1)])
def test_rarity_counts_as_the_rows_teach_and_only_if_asked(label, sign):
    rows, answers = [replace(ROW, options=("good", "exemplary"), label=label)] * 200, [[answer(0.5, 0.5)] * 200]
    blend = learn_blend(rows, answers, in_passage=False, rarity=True)
    assert sign * blend.rarity > 0 and blended(blend, rows[0], answers[0][:1], "ensemble").prediction == label
    assert learn_blend(rows, answers, in_passage=False).rarity == 0
    unknown = replace(ROW, options=("qzxjv", "猫猫"))
    assert blended(blend, unknown, answers[0][:1], "ensemble").probabilities == (0.5, 0.5)


def test_a_temperature_softens_every_weight_alike():
    rows, *members = simulated(50, seed=0)
    plain, soft = (learn_blend(rows, members, True, True, temperature) for temperature in (1, 2))
    assert (*soft.weights, soft.rarity) == pytest.approx(
        [weight / 2 for weight in (*plain.weights, plain.rarity)], abs=1e-4
    )


@pytest.mark.parametrize(
    ("passage", "odds"),
    [("RED!", 2), ("Bored, in the dark.", 1), ("A dark\n blue", 0.5), ("red, dark blue", 1), ("", 1)],
)
def test_an_option_occurs_as_whole_words_in_any_case(passage, odds):
    blend = Blend(weights=(1,), in_passage=math.log(2))
    red, blue = blended(blend, replace(ROW, passage=passage), [answer(0.5, 0.5)], "ensemble").probabilities
    assert red / blue == pytest.approx(odds)


@pytest.mark.parametrize(("ask_below", "asked"), [(0, []), (0.9, [1, 3]), (1, [0, 1, 3])])
def test_the_costly_member_runs_only_where_the_first_is_unsure(ask_below, asked):
    rows, seen = [replace(ROW, row=row) for row in range(4)], []
    unsure = answer(0.7, 0.3, top_words=("red",), prediction=None, decided_by=None)
    known = {
        CHEAP: [answer(1.0, 0.0), unsure, rows[2].rejected("too long"), unsure],
        COSTLY: [answer(0.5, 0.5), answer(0.1, 0.9, truncated=True), None, rows[3].rejected("too long for it")],
    }

    def ask(member, questions):
        seen.extend(question.row for question in questions if member is COSTLY)
        return [known[member][question.row] for question in questions]

    blends = {"first_alone": Blend(weights=(2,), in_passage=0), "together": Blend(weights=(1, 1), in_passage=0)}
    _, second, third, fourth = answer_together(
        Ensemble(members=(CHEAP, COSTLY), ask_below=ask_below, **blends), rows, ask
    )
    assert seen == asked and third == known[CHEAP][2] and isinstance(fourth, Rejection) == bool(asked)
    expected = (1, "ensemble", True, 27 / 34) if asked else (0, "cheap", False, 49 / 58)
    assert (second.prediction, second.decided_by, second.truncated, pytest.approx(second.confidence)) == expected
    assert second.top_words == ("red",)
