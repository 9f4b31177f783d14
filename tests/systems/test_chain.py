from dataclasses import replace
from pathlib import Path

import pytest

from recam.records import GAP, Question
from recam.settings import Recipe, StageSpec, SystemSpec
from recam.summarize.generator import Generator
from recam.systems.chain import Scorer
from recam.systems.top5 import Top5
from tests.helpers import FP32, load_stage, model_ref

LONG = "The ferry is late. " * 40


@pytest.fixture
def cascade(roberta, pegasus, tmp_path, monkeypatch):
    """Its masked LM finds an option exactly where there is a `red` one."""
    monkeypatch.setattr(Top5, "choose", lambda _, options, *__: options.index("red") if "red" in options else None)
    head = load_stage("classifier", roberta, recipe=Recipe()).encoder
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
    scorer = Scorer(lambda model: fetched.append(model.name) or Path(model.name), FP32)
    [answer] = scorer.answer(cascade, [question("Short.", "blue", "red")])
    assert (answer.prediction, answer.decided_by, answer.summary) == (1, "top5", None)
    assert fetched == [str(roberta)]


def test_rows_fall_through_and_each_summary_is_made_once(cascade, monkeypatch):
    summarized, summarize = [], Generator.summarize
    monkeypatch.setattr(Generator, "summarize", lambda self, texts: summarized.extend(texts) or summarize(self, texts))
    rows = [
        question("Decided.", "red", "blue"),
        question("Open.", "green", "blue"),
        question(LONG + "Decided.", "red", "blue"),
        question(LONG + "Open.", "green", "blue"),
    ]
    scorer = Scorer(lambda model: Path(model.name), FP32)
    answers = scorer.answer(cascade, rows)
    assert [answer.decided_by for answer in answers] == ["top5", "classifier"] * 2
    assert [answer.summary is not None for answer in answers] == [False, True, True, True]
    assert all(len(answer.top_words) == 5 for answer in answers)
    assert sorted(summarized) == sorted(row.passage for row in rows[1:])
    [alone] = scorer.answer(cascade.model_copy(update={"stages": cascade.stages[1:]}), rows[1:2])
    assert alone.probabilities == pytest.approx(answers[1].probabilities, abs=1e-5)
    assert replace(alone, probabilities=()) == replace(answers[1], probabilities=(), top_words=())
