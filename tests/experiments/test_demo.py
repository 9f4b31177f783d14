"""Test the demo's story without Ray, with a stand-in model that is wrong on one question in five."""

import re
from contextlib import nullcontext
from dataclasses import replace

import pytest

from recam.core.agreement import fewest_corpus_rows, plan_run
from recam.core.records import Answer
from recam.experiments import demo
from recam.outputs.fast_plan import write_plan
from tests.helpers import read_json, recam
from tests.stand_in import HARDWARE, score_slices

ROWS = demo._story_rows()
PLACES = {row["question"]: place for place, row in enumerate(ROWS)}
SUREST_MISTAKE = 44


def answer(question):
    place = PLACES[question.text]
    chosen = (ROWS[place]["label"] + (2 if place % 5 == 4 else 0)) % 4
    sure = 0.97 if place == SUREST_MISTAKE else 0.7
    probabilities = tuple(sure if option == chosen else (1 - sure) / 3 for option in range(4))
    return Answer(chosen, probabilities, "mlm:short" if place % 3 else "mlm", False)


@pytest.fixture
def stand_ins(monkeypatch, roberta):
    def train(options):
        evaluation = {"step": 0, "loss": None, "held_out": None, "dev": None}
        return {
            "system": {"stages": [{"model": {"name": "a stand-in"}}]},
            "rows": dict.fromkeys(["train", "held_out", "also_in_dev", "rejected", "dev"], 0),
            "stages": [{"name": "mlm", "evaluations": [evaluation], "kept_step": 0, "helped": None}],
        }

    def score_shards(_job, results, shared, *_):
        write_plan(results.folder, results.fingerprint, plan_run(0.9, 0, None, None), [])
        return [HARDWARE], score_slices(results, shared, answer)

    nightly_options = demo._nightly_options
    monkeypatch.setattr(
        demo, "_nightly_options", lambda *given: replace(nightly_options(*given), system=(), model=str(roberta))
    )
    monkeypatch.setattr(demo, "train", train)
    monkeypatch.setattr("recam.scoring.pool.score_shards", score_shards)
    monkeypatch.setattr("recam.cluster.connection.connected", lambda _: nullcontext())


@pytest.mark.usefixtures("stand_ins")
def test_it_holds_undoes_and_mends_a_bad_night_and_can_run_again(tmp_path):
    for _ in range(2):
        finished = recam("demo", "--output", tmp_path)
        assert finished.code == 0, finished.err
        published = re.findall(r"Published in all: (\d+) rows, with an accuracy of (\S+)", finished.out)
        assert published == [("30", "80.00%"), ("30", "80.00%"), ("300", "8.00%"), ("30", "80.00%"), ("300", "80.00%")]
        assert finished.out.count("Exit code 3: 270 rows") == 1 and "fell from 80.00% to 0.00%" in finished.out
        assert "held" not in read_json(tmp_path / "results/metrics.json")

        story, _, mistake = " ".join(finished.out.split()).partition("surest of")
        for text, row in ((story, ROWS[0]), (mistake, ROWS[SUREST_MISTAKE])):
            assert f"{row['article']} {row['question'].replace('@placeholder', '_____')}" in text
        assert "70.00% answer, right" in story and "97.00% answer" in mistake and "1.00% right" in mistake
        assert "mlm:short 180" in story and "by mlm:short, which reads the first 64 tokens" in mistake


def test_the_second_night_has_enough_different_rows_for_fast():
    assert len(PLACES) == len(ROWS) and len(ROWS[30:300]) >= fewest_corpus_rows(demo._AGREEMENT)
