"""What holds for every system in the table."""

from dataclasses import replace
from pathlib import Path

import pytest

from recam.nn.optimizer import Team
from recam.records import GAP, Rejection
from recam.settings import Recipe, StageSpec, SystemSpec
from recam.systems import SYSTEMS
from recam.systems.chain import Scorer
from recam.systems.splits import split
from recam.systems.training import StageTraining
from tests.helpers import FP32, colour_rows, load_stage, model_ref, questions

UNSEEN = questions(colour_rows(20, seed=1))


@pytest.fixture(scope="module", params=SYSTEMS)
def system(request, roberta, tmp_path_factory):
    recipe = Recipe(epochs=4, learning_rate=3e-3, batch_size=8, dropout=False, evaluations_per_epoch=1)
    stages = []
    for kind in SYSTEMS[request.param]:
        stage, folder = load_stage(kind.name, roberta, recipe=recipe), tmp_path_factory.mktemp(kind.name)
        training = StageTraining(stage, split(questions(colour_rows(120)), [], recipe), recipe, Team())
        list(training.run())
        stage.encoder.save(training.best_weights, folder)
        stages.append(StageSpec(name=kind.name, model=model_ref(folder), context="passage", max_tokens=None))
    return SystemSpec(name=request.param, stages=stages, summarizer=None)


@pytest.fixture
def scorer():
    return Scorer(lambda model: Path(model.name), FP32)


def test_it_learns_what_chance_cannot_and_keeps_it_when_saved(system, scorer):
    answers = scorer.answer(system, UNSEEN)
    assert sum(answer.prediction == row.label for answer, row in zip(answers, UNSEEN, strict=True)) >= 18


def test_the_batch_changes_no_answer(system, scorer):
    rows = UNSEEN[:3] + questions()[:5]
    for row, together in zip(rows, scorer.answer(system, rows), strict=True):
        [alone] = scorer.answer(system, [row])
        assert alone.prediction == together.prediction
        assert alone.probabilities == pytest.approx(together.probabilities, abs=1e-4)
        assert sum(alone.probabilities) == pytest.approx(1)


def test_the_order_of_the_options_changes_no_word(system, scorer):
    def words(rows):
        answers = zip(rows, scorer.answer(system, rows), strict=True)
        return [None if answer.prediction is None else row.options[answer.prediction] for row, answer in answers]

    rows = UNSEEN[:3] + questions()[:5]
    assert words([replace(row, options=row.options[::-1]) for row in rows]) == words(rows)


def test_a_question_that_is_too_long_spares_its_neighbours(system, scorer):
    long = replace(UNSEEN[1], text="ferry " * 200 + GAP)
    outcomes = scorer.answer(system, [UNSEEN[0], long, UNSEEN[2]])
    assert [isinstance(outcome, Rejection) for outcome in outcomes] == [False, True, False]
    assert outcomes[1].row == long.row
    assert isinstance(scorer.answer(system, [long])[0], Rejection)
