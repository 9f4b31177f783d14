from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from recam.core.formats import Recipe, StageSpec, SystemSpec
from recam.core.records import GAP, Question
from recam.models.summarize.summary_model import SummaryModel
from recam.systems.chain import Scorer
from recam.systems.top5 import Top5
from tests.helpers import FP32, as_it_is, load_stage, model_ref, questions

LONG = "The ferry is late. " * 40


@pytest.fixture
def cascade(roberta, pegasus, tmp_path, monkeypatch):
    """Return a cascade whose masked LM answers exactly those questions that have the option `red`."""
    monkeypatch.setattr(Top5, "choose", lambda _, options, *__: options.index("red") if "red" in options else None)
    head = load_stage("classifier", roberta, recipe=Recipe()).trainable
    head.save(head.trained_weights(), tmp_path)
    stages = [
        StageSpec(name="top5", model=model_ref(roberta), context="fit", max_tokens=None),
        StageSpec(name="classifier", model=model_ref(tmp_path), context="summary", max_tokens=128),
    ]
    return SystemSpec(name="cascade", stages=stages, summarizer=model_ref(pegasus))


def question(passage, *options):
    return Question(passage, f"The ferry is {GAP}.", options)


def test_the_classifier_and_the_summarizer_do_not_load_unless_a_row_needs_them(cascade, roberta):
    fetched = []
    scorer = Scorer(lambda model: fetched.append(model.name) or as_it_is(model), FP32)
    [answer] = scorer.answer(cascade, [question("Short.", "blue", "red")])
    assert (answer.prediction, answer.decided_by, answer.summary) == (1, "top5", None)
    assert fetched == [str(roberta)]


def test_rows_fall_through_and_each_summary_is_made_once(cascade, monkeypatch):
    summarized, summarize = [], SummaryModel.summarize
    monkeypatch.setattr(
        SummaryModel, "summarize", lambda self, texts: summarized.extend(texts) or summarize(self, texts)
    )
    rows = [
        question("Decided.", "red", "blue"),
        question("Open.", "green", "blue"),
        question(LONG + "Decided.", "red", "blue"),
        question(LONG + "Open.", "green", "blue"),
    ]
    scorer = Scorer(as_it_is, FP32)
    answers = scorer.answer(cascade, rows)
    assert [answer.decided_by for answer in answers] == ["top5", "classifier"] * 2
    assert [answer.summary is not None for answer in answers] == [False, True, True, True]
    assert all(len(answer.top_words) == 5 for answer in answers)
    assert sorted(summarized) == sorted(row.passage for row in rows[1:])
    [alone] = scorer.answer(cascade.model_copy(update={"stages": cascade.stages[1:]}), rows[1:2])
    assert alone.probabilities == pytest.approx(answers[1].probabilities, abs=1e-5)
    assert replace(alone, probabilities=()) == replace(answers[1], probabilities=(), top_words=())


def test_threads_that_ask_at_once_get_the_answers_of_one(cascade):
    rows = [question(f"{LONG} {number}", "green", "blue") for number in range(8)]
    alone = [Scorer(as_it_is, FP32).answer(cascade, [row]) for row in rows]
    fetched = []
    scorer = Scorer(lambda model: fetched.append(model) or as_it_is(model), FP32)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda row: scorer.answer(cascade, [row]), rows)) == alone
    assert len(fetched) == len(set(fetched)) == 3


def test_a_summarizer_that_another_thread_made_meanwhile_is_kept(cascade):
    only_summaries, rows = cascade.model_copy(update={"stages": ()}), [question("Short.", "blue", "red")]
    fetched, overtaking = [], [rows]

    def cache(_):
        if overtaking:
            scorer.answer(only_summaries, overtaking.pop())

    scorer = Scorer(lambda model: fetched.append(model) or as_it_is(model), FP32, cache)
    scorer.answer(only_summaries, rows)
    assert fetched == [cascade.summarizer]


def test_only_unsure_rows_are_read_again_in_full(roberta, monkeypatch):
    def answers(**limits):
        spec = StageSpec(name="mlm", model=model_ref(roberta), context="passage", **{"max_tokens": None, **limits})
        system = SystemSpec(name="mlm", stages=[spec], summarizer=None)
        return Scorer(as_it_is, FP32).answer(system, questions()[:16])

    monkeypatch.setattr("recam.systems.processor.SKIM_TOKENS", 60)
    skimmed, whole = answers(max_tokens=60), answers()
    threshold = sum(sorted(answer.confidence for answer in skimmed)[7:9]) / 2
    for answer, quick, slow in zip(answers(reread_below=threshold), skimmed, whole, strict=True):
        expected = quick if quick.confidence >= threshold else slow
        assert answer.probabilities == pytest.approx(expected.probabilities, abs=1e-5)
        assert answer.truncated == expected.truncated
        assert quick.probabilities != pytest.approx(slow.probabilities, abs=1e-5)
