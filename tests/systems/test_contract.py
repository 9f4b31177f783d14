"""Check what must hold for every system in the table."""

from dataclasses import replace
from random import Random

import pytest
import torch

from recam.core.agreement import INT8, SHORT
from recam.core.formats import Ensemble, Recipe, ScoreSettings, SystemSpec
from recam.core.records import GAP, Rejection
from recam.inference.fast import answer_fast
from recam.inference.salience import salient_words
from recam.systems import SYSTEMS
from recam.systems.chain import Scorer
from recam.systems.ensemble import learn_blend
from recam.training.loop import StageTraining
from recam.training.optimizer import DistributedContext
from recam.training.splits import split
from tests.helpers import COLOURS, FP32, as_it_is, load_stage, model_ref, questions
from tests.tiny import SAMPLE

RIGHT_ANSWERS = {f"The ferry is {GAP}.": "green", f"All day the water was {GAP}": "blue"}


def paired_questions(count, seed):
    """Return `count` questions in pairs that share their passage and options, but not their text or right answer.

    So a system that ignores the question's text answers at most half of them rightly.
    """
    random, words, rows = Random(seed), SAMPLE[0]["article"].split(), []
    for _ in range(count // 2):
        passage = " ".join(random.choices(words, k=random.randint(4, 12)))
        options = random.sample(COLOURS, len(COLOURS))
        for text, answer in RIGHT_ANSWERS.items():
            rows.append({"article": passage, "question": text, "options": options, "label": options.index(answer)})
    return questions(rows)


UNSEEN = paired_questions(20, seed=1)
MIXED = [*UNSEEN[:3], *questions()[:5], replace(UNSEEN[3], passage="", options=("red", "green"), label=1)]

VARIANTS = [(name, None) for name in SYSTEMS] + [("bert-s", "cosine"), ("bert-s", "euclidean"), ("mlm", "options")]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=VARIANTS, ids=lambda variant: "-".join(filter(None, variant)))
def trained(request, roberta, bert, t5, gpt2, electra, vectors, tmp_path_factory):
    """Train and save a system, and return it with its first stage's probabilities from before it was saved."""
    name, variant = request.param
    similarity, loss = (variant, "vocabulary") if name != "mlm" else (None, variant or "vocabulary")
    recipe = Recipe(
        epochs=4, learning_rate=3e-3, batch_size=8, dropout=False, holdout=0, evaluations_per_epoch=1, loss=loss
    )
    starts = {"model": roberta, "bert": bert, "t5": t5, "language_model": gpt2, "electra": electra}
    stages, unsaved = [], []
    for kind in SYSTEMS[name]:
        settings = {}
        if similarity:
            settings["similarity"] = similarity
        if "vectors" in kind.settings:
            settings["vectors"] = str(vectors)
        torch.manual_seed(0)
        stage = load_stage(kind.name, starts[kind.model], recipe=recipe, **settings)
        training = StageTraining(stage, split(paired_questions(120, seed=0), [], recipe), recipe, DistributedContext())
        list(training.run())
        folder = tmp_path_factory.mktemp(kind.name)
        stage.trainable.save(training.best_weights, folder)
        stages.append(stage.processor.spec.model_copy(update={"model": model_ref(folder)}))
        unsaved.append([answer.probabilities for answer in stage.answer(stage.read(MIXED))])
    return SystemSpec(name=name, stages=stages, summarizer=None), unsaved[0]


@pytest.fixture
def system(trained):
    return trained[0]


@pytest.fixture
def scorer():
    return Scorer(as_it_is, FP32)


def test_it_learns_an_answer_that_depends_on_the_question(system, scorer):
    answers = scorer.answer(system, UNSEEN)
    assert sum(answer.prediction == row.label for answer, row in zip(answers, UNSEEN, strict=True)) >= 18


def test_it_can_be_a_member_of_an_ensemble(system, scorer, roberta):
    untrained = SystemSpec(name="mlm", stages=[load_stage("mlm", roberta).processor.spec], summarizer=None)
    rows = paired_questions(40, seed=2)
    answers = [scorer.answer(member, rows) for member in (untrained, system)]
    alone, together = (learn_blend(rows, by_member, in_passage=False) for by_member in (answers[:1], answers))
    ensemble = Ensemble(members=(untrained, system), first_alone=alone, together=together, ask_below=1)
    joined = SystemSpec(name="ensemble", stages=(), summarizer=None, ensemble=ensemble)
    test_it_learns_an_answer_that_depends_on_the_question(joined, scorer)
    test_the_batch_changes_no_answer(joined, scorer)
    settings = ScoreSettings(systems={"*": joined}, subtask=None, precision="fp32")
    assert {answer.decided_by for answer in answer_fast(settings, UNSEEN, scorer, {SHORT: 0})} == {"mlm:short"}
    if system.name != "t5":
        test_the_order_of_the_options_changes_no_word(joined, scorer)


def test_it_can_be_read_fast_with_its_weights_loaded_once(system):
    opened = []
    scorer = Scorer(lambda model: opened.append(model) or as_it_is(model), FP32.for_fast())
    settings = ScoreSettings(systems={"*": system}, subtask=None, precision="fp32")
    rows = [replace(row, passage=f"{row.passage} " * 30) for row in UNSEEN]
    exact, fast = (answer_fast(settings, rows, scorer, thresholds) for thresholds in ({}, {SHORT: 0}))
    assert exact == scorer.answer(system, rows) and len(opened) == len(set(opened))
    assert all(answer.decided_by.endswith(":short") for answer in fast if answer.decided_by != "cosine")
    assert sum(answer.work for answer in fast) <= 0.6 * sum(answer.work for answer in exact)
    never = answer_fast(settings, rows, scorer, {SHORT: 99, INT8: 99})
    assert never == exact


def test_the_short_step_cuts_the_passage_and_keeps_the_question(system, scorer, monkeypatch):
    # A tiny model knows only the lengths that it was trained on.
    monkeypatch.setattr("recam.inference.fast.SHORT_TOKENS", 24)
    settings = ScoreSettings(systems={"*": system}, subtask=None, precision="fp32")
    rows = [replace(row, passage=f"{row.passage} " * 30) for row in UNSEEN]
    answers = answer_fast(settings, rows, scorer, {SHORT: 0})
    assert sum(answer.prediction == row.label for answer, row in zip(answers, rows, strict=True)) >= 16


def test_the_short_step_changes_no_answer_to_a_row_that_it_need_not_cut(system, scorer):
    settings = ScoreSettings(systems={"*": system}, subtask=None, precision="fp32")
    exact = [answer.prediction for answer in scorer.answer(system, UNSEEN)]
    assert [answer.prediction for answer in answer_fast(settings, UNSEEN, scorer, {SHORT: 0})] == exact
    # Int8 takes its scales from the sample text, and clips what a tiny model has learned for other text. So this asks
    # only for more than the half that ignoring the question would give.
    in_int8 = answer_fast(settings, UNSEEN, Scorer(as_it_is, FP32.for_fast()), {SHORT: 0})
    assert sum(answer.prediction == prediction for answer, prediction in zip(in_int8, exact, strict=True)) > 12


def test_it_saves_and_loads_to_the_same_answers(trained, scorer):
    system, unsaved = trained
    answers = scorer.answer(system.model_copy(update={"stages": system.stages[:1]}), MIXED)
    torch.testing.assert_close([answer.probabilities for answer in answers], unsaved, atol=1e-4, rtol=0)


def test_it_can_say_how_much_each_word_mattered(system):
    scorer = Scorer(as_it_is, replace(FP32, differentiable=True))
    row = replace(UNSEEN[0], passage="Safety first")
    for spec in system.stages:
        stage = scorer.stage(spec, None)
        words = salient_words(stage, stage.read([row])[0], option=row.label)
        assert sum(word.salience for word in words) == pytest.approx(1)
        shares = {word.text.strip().lower(): word.salience for word in words}
        assert shares["safety"] > 0 and shares["ferry"] > 0


def test_the_batch_changes_no_answer(system, scorer):
    rows = MIXED
    for row, together in zip(rows, scorer.answer(system, rows), strict=True):
        [alone] = scorer.answer(system, [row])
        assert alone.prediction == together.prediction
        assert alone.probabilities == pytest.approx(together.probabilities, abs=1e-4)
        assert sum(alone.probabilities) == pytest.approx(1)


def test_the_order_of_the_options_changes_no_word(system, scorer):
    if system.name == "t5":
        pytest.skip("the options are part of its input, in their order")

    def words(rows):
        answers = zip(rows, scorer.answer(system, rows), strict=True)
        return [None if answer.prediction is None else row.options[answer.prediction] for row, answer in answers]

    rows = MIXED
    assert words([replace(row, options=row.options[::-1]) for row in rows]) == words(rows)


def test_options_with_capitals_get_one_probability_each(system, scorer):
    [answer] = scorer.answer(system, [replace(UNSEEN[0], options=("Red", "Green", "Blue"))])
    assert len(answer.probabilities) == 3 and answer.prediction == 1


def test_a_question_that_is_too_long_spares_its_neighbours(system, scorer):
    long = replace(UNSEEN[1], text="ferry " * 300 + GAP)
    outcomes = scorer.answer(system, [UNSEEN[0], long, UNSEEN[2]])
    assert [isinstance(outcome, Rejection) for outcome in outcomes] == [False, True, False]
    assert outcomes[1].row == long.row
    assert isinstance(scorer.answer(system, [long])[0], Rejection)
