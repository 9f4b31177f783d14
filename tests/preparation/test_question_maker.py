import re

import pytest
from wordfreq import zipf_frequency

from recam.core.records import GAP, Passage, Question, Rejection
from recam.preparation.question_maker import QuestionMaker
from recam.preparation.sentences import inflection
from recam.training.splits import without_dev_rows
from tests.helpers import downloaded, load_stage, questions

ROWS = questions()[:12]
SUMMARIZED = [Passage(row.passage, row.text.replace(GAP, row.options[row.label]), row=row.row) for row in ROWS]
LEAD = 'The council, led by Dr. Ann B. Lee, has approved a "costly bridge."'
REST = "Work starts in May."


@pytest.fixture(scope="module")
def stage():
    return load_stage("mlm", downloaded("FacebookAI/roberta-base"), context="none")


def make(stage, passages, per_passage=1, seed=0):
    return QuestionMaker(stage, per_passage, seed).make(passages)


def filled(question):
    return question.text.replace(GAP, question.options[question.label])


def test_the_right_option_restores_the_summary_and_no_option_can_be_looked_up(stage):
    made = make(stage, SUMMARIZED, per_passage=2)
    assert len(ROWS) < len(made) <= 2 * len(ROWS) and len({(question.row, question.text) for question in made}) == len(
        made
    )
    for question in made:
        assert (filled(question), question.passage) == (SUMMARIZED[question.row].summary, ROWS[question.row].passage)
        assert len({option[:4] for option in question.options}) == 5
        assert min(zipf_frequency(option, "en") for option in question.options) >= 4  # or the rare one would be right
        assert set(question.options).isdisjoint(re.findall(r"\w+", f"{question.passage} {question.text}".lower()))
    assert len({question.label for question in made}) == 5


def test_the_wrong_options_are_inflected_as_the_right_one_and_the_passage_rules_them_out(stage):
    made = make(stage, SUMMARIZED)
    assert all(len(set(map(inflection, question.options))) == 1 for question in made)
    assert [inflection(word) for word in ("decided", "risks", "process", "hoping")] == ["ed", "s", "", "ing"]

    def doubt(reader):
        answers = reader.answer(reader.read(made))
        return sum(1 - answer.probabilities[row.label] for row, answer in zip(made, answers, strict=True)) / len(made)

    assert doubt(load_stage("mlm", downloaded("FacebookAI/roberta-base"))) < doubt(stage) / 2


def test_a_word_of_like_meaning_is_no_wrong_option(stage, monkeypatch):
    def pairs():
        return {
            (question.options[question.label], word)
            for question in make(stage, SUMMARIZED)
            for word in question.options
        }

    alike = {("agreement", "settlement"), ("found", "find"), ("rated", "measured")}
    assert not alike & pairs()
    monkeypatch.setattr("recam.preparation.question_maker._SYNONYM_COSINE", 2)
    assert alike & pairs()  # so no other test would have kept them out


def test_the_seed_alone_decides_the_gaps(stage):
    together = [question.text for question in make(stage, SUMMARIZED)]
    assert [make(stage, [passage])[0].text for passage in SUMMARIZED[:3]] == together[:3]
    assert [question.text for question in make(stage, SUMMARIZED, seed=1)] != together


def test_without_a_summary_the_first_sentence_is_taken_out_and_training_still_knows_the_passage(stage):
    [question] = make(stage, [Passage(f"{LEAD}\n{REST}")])
    assert (filled(question), question.passage) == (LEAD, REST)
    assert without_dev_rows([question, ROWS[0]], [Question(f"{LEAD} {REST}", GAP, ("a", "b"))]) == [ROWS[0]]


@pytest.mark.parametrize(
    ("passage", "reason"),
    [
        (Passage(LEAD), "no first sentence"),
        (Passage("word " * 100_000 + REST), "no first sentence"),
        (Passage(f"{LEAD} {LEAD}"), "first sentence is too long or has no word"),
        (Passage(REST, "They were there in May."), "summary is too long or has no word"),
        (Passage(REST, f"A costly {GAP} bridge."), "summary is too long or has no word"),
        (Passage(REST, "A costly bridge" + ", yes" * 600), "summary is too long or has no word"),
        (Passage("They decided on it.", "It decides."), "has no word"),
        (Passage(REST, "The horse was in the kitchen with a yellow bucket."), "has no word"),
        (Passage(f"Sign up for our weekly newsletter to receive important updates. {REST}"), "boilerplate"),
    ],
)
def test_a_passage_that_gives_no_question_says_why_and_spares_its_neighbours(stage, passage, reason):
    before, outcome, after = make(stage, [SUMMARIZED[0], passage, SUMMARIZED[1]])
    assert isinstance(outcome, Rejection) and reason in outcome.reason
    assert (filled(before), filled(after)) == (SUMMARIZED[0].summary, SUMMARIZED[1].summary)
