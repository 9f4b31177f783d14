from dataclasses import replace

import pytest

from recam.core.errors import UsageError
from recam.core.formats import Recipe
from recam.core.records import Question
from recam.training.splits import split, without_dev_rows
from tests.helpers import questions

ROWS = questions()


def test_a_shared_question_or_passage_drops_a_row_whatever_its_case_and_spaces():
    dev = [
        replace(ROWS[0], passage="Another."),
        replace(ROWS[1], text="Another @placeholder.", passage=ROWS[1].passage.upper().replace(",", " ,")),
        replace(ROWS[9], passage=""),
    ]
    rows = [*ROWS[:3], replace(ROWS[3], passage="")]
    assert without_dev_rows(rows, dev) == rows[2:]


@pytest.mark.parametrize("label", [1, None])
def test_the_same_sentence_with_another_gap_or_its_whole_article_drops_a_row(label):
    dev = Question("It rained.", "The fair was @placeholder.", ("dry", "wet"), label)
    other_gap = Question("It poured.", "The @placeholder was wet.", ("fair", "day"), 0)
    whole_article = replace(ROWS[0], passage="The fair was wet. It rained.")
    assert without_dev_rows([other_gap, whole_article, ROWS[1]], [dev]) == [ROWS[1]]


def test_every_row_is_trained_on_or_held_out_and_no_passage_is_both():
    rows = ROWS + [replace(row, text="Again " + row.text) for row in ROWS]
    splits = split(rows, [], Recipe(holdout=0.25))
    assert sorted(splits.train + splits.held_out, key=str) == sorted(rows, key=str)
    assert len(splits.held_out) == 24
    assert {row.passage for row in splits.train}.isdisjoint(row.passage for row in splits.held_out)


def test_dev_rows_are_sampled_from_the_labelled_ones():
    dev = ROWS[:6] + [replace(row, label=None) for row in ROWS[6:]]
    assert split(ROWS, dev, Recipe()).dev == ROWS[:6]
    sample = split(ROWS, dev, Recipe(dev_rows=4)).dev
    assert len(sample) == 4 and set(sample) < set(ROWS[:6])


def test_too_few_rows_to_hold_some_out():
    assert split(ROWS[:1], [], Recipe(holdout=0)).train == ROWS[:1]
    with pytest.raises(UsageError, match="--holdout 0"):
        split(ROWS[:1], [], Recipe())
