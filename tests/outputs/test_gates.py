"""Rows that fail a gate are kept, and kept back."""

import pytest

from recam.storage import files
from tests.helpers import recam
from tests.stand_in import ids, rows

OLD, BAD, GOOD = rows("old", 20), rows("bad", 10, label=1), rows("good", 6)
GATE = ("--min-accuracy", 0.5)


@pytest.fixture
def corpus(corpus):
    corpus.write("old.jsonl", OLD)
    corpus.run()
    return corpus


@pytest.fixture
def holding(corpus):
    corpus.write("bad.jsonl", BAD)
    corpus.run(*GATE, code=3)
    return corpus


@pytest.mark.parametrize("flags", [GATE, ()])
def test_a_retry_fails_again_and_scores_nothing(holding, flags):
    failed = holding.run(*flags, code=3)
    assert "10 rows of" in failed.err and "bad.jsonl" in failed.err and "--accept" in failed.err
    assert (holding.asked, holding.published()) == ([], ids(OLD))
    assert holding.metrics()["subtasks"]["unspecified"]["accuracy"] == 1


def test_the_record_and_the_top_of_the_report_say_what_is_held_and_why(holding):
    [hold] = holding.record()["held"]
    assert hold["shards"] == {f"{holding.input}/bad.jsonl": 10} and "accuracy 0.00%" in hold["failed_gates"][0]
    top = files.read(f"{holding.output}/report.html").decode().partition("100.00%")[0]
    assert "bad.jsonl" in top and "below --min-accuracy" in top


def test_a_later_night_is_judged_alone_against_the_published_rows(holding):
    holding.write("good.jsonl", GOOD)
    holding.run(*GATE, "--max-drop", 0, code=3)
    assert (holding.published(), holding.held()) == (ids(OLD, GOOD), 10)
    assert (holding.record()["new"]["scored"], holding.record()["before"]["scored"]) == (6, 20)


def test_accept_publishes_the_held_rows_but_not_those_that_nobody_has_seen_fail(holding):
    holding.run(*GATE, "--accept")
    assert (holding.asked, holding.published(), holding.held()) == ([], ids(OLD, BAD), 0)
    holding.run(*GATE)
    holding.write("worse.jsonl", rows("worse", 3, label=1))
    holding.run(*GATE, "--accept", code=3)
    assert holding.held() == 3


def test_mended_labels_end_the_hold_and_cost_no_scoring(holding):
    holding.write("bad.jsonl", rows("bad", 10))
    holding.run(*GATE)
    assert (holding.asked, holding.published(), holding.held()) == ([], ids(OLD, BAD), 0)


def test_mending_too_little_does_not_end_the_hold_even_without_the_flags(holding):
    holding.write("bad.jsonl", rows("bad", 1) + BAD[1:])
    holding.run(code=3)
    assert (holding.published(), holding.held()) == (ids(OLD), 10)


def test_removing_the_input_ends_the_hold_but_leaving_it_out_does_not(holding):
    holding.run(*GATE, inputs=[f"{holding.input}/old.jsonl"], code=3)
    files.delete(f"{holding.input}/bad.jsonl")
    holding.run(*GATE)
    assert (holding.published(), holding.held()) == (ids(OLD), 0)


def test_appended_rows_are_held_apart_from_their_shards_others(corpus):
    corpus.write("old.jsonl", OLD + BAD)
    corpus.run(*GATE, code=3)
    assert (sorted(corpus.asked), corpus.published()) == (ids(BAD), ids(OLD))
    corpus.write("old.jsonl", OLD + BAD + GOOD)
    corpus.run(*GATE, code=3)
    assert (sorted(corpus.asked), corpus.published(), corpus.held()) == (ids(GOOD), ids(OLD, GOOD), 10)
    assert "holds 10 rows" in recam("submission", corpus.output, "--output", f"{corpus.folder}/s.zip").err
    corpus.run("--accept")
    assert [row["id"] for row in corpus.predictions()] == [row["id"] for row in OLD + BAD + GOOD]


def test_an_export_that_has_lost_its_subtask_is_judged_against_all_earlier_rows(corpus):
    corpus.write("new.jsonl", [row | {"subtask": "lost"} for row in BAD])
    assert "fell from 100.00% to 0.00%" in corpus.run("--max-drop", "5%", code=3).err


@pytest.mark.parametrize("gate", [GATE, ("--max-drop", "5%")])
def test_an_overwrite_that_fails_a_gate_leaves_the_old_results_until_it_is_accepted(corpus, gate):
    def results():
        return files.matching(corpus.output, r"predictions/.*|(metrics|run)\.json")

    before = results()
    for asked in (ids(OLD), []):
        corpus.run("--overwrite", *gate, model="poor", code=3)
        assert (sorted(corpus.asked), results()) == (asked, before)
    assert b"20 rows are held back" in files.read(f"{corpus.output}/report.html")
    corpus.run(*gate)
    corpus.run("--overwrite", "--accept", *gate, model="poor")
    assert (corpus.asked, corpus.answered_by()) == ([], {"poor"})


def test_an_overwrites_drop_is_on_the_rows_that_both_systems_have_scored(corpus):
    corpus.write("hard.jsonl", BAD)
    assert "among the new rows" in corpus.run("--overwrite", "--max-drop", 0, model="other", code=3).err
    corpus.run("--overwrite", "--accept", model="other")
    assert (corpus.published(), corpus.answered_by()) == (ids(OLD, BAD), {"other"})
    corpus.write("easy-for-poor.jsonl", rows("easy", 200, label=1))
    assert "from 66.67% to 33.33%" in corpus.run("--overwrite", "--max-drop", 0, model="poor", code=3).err


@pytest.mark.parametrize(("flags", "left"), [(GATE, 9), (("--max-rejected", 0), 9), ((*GATE, "--accept"), 0)])
def test_rows_that_come_as_a_held_one_goes_are_judged_alone(holding, flags, left):
    many = rows("many", 30, label=int(not left))
    holding.write("bad.jsonl", BAD[1:] + many)
    holding.run(*flags, code=3)
    assert (holding.published(), holding.held()) == ((ids(OLD, many), 9) if left else (ids(OLD, BAD[1:]), 30))


@pytest.mark.parametrize("flags", [GATE, ()])
def test_an_overwrite_is_no_way_round_a_hold(holding, flags):
    assert "among the held rows" in holding.run("--overwrite", *flags, model="other", code=3).err
    assert (holding.published(), holding.answered_by()) == (ids(OLD), {"good"})


def test_a_failed_overwrite_stays_failed_when_rows_arrive_and_is_forgotten_when_it_is_pruned(corpus):
    corpus.run("--overwrite", *GATE, model="poor", code=3)
    corpus.write("good.jsonl", GOOD)
    corpus.run("--overwrite", model="poor", code=3)
    corpus.run("--prune")
    corpus.run("--overwrite", "--accept", *GATE, model="poor", code=3)
    assert corpus.answered_by() == {"good"}


@pytest.mark.parametrize("bad", [BAD, GOOD + BAD * 2])
def test_a_rotation_whose_new_shard_is_held_doubles_nothing_after_a_rollback(corpus, bad):
    files.move(f"{corpus.input}/old.jsonl", f"{corpus.input}/older.jsonl")
    corpus.write("old.jsonl", bad)
    corpus.run(*GATE, code=3)
    corpus.rollback()
    corpus.run(*GATE, code=3)
    assert (corpus.published(), corpus.held()) == (ids(OLD), len(bad))
