"""These tests cover overwrites, rollbacks, and dying in the middle of either."""

import itertools
import shutil

import pytest

import recam as library
from recam.outputs.folder import overview
from recam.storage import files
from tests.helpers import read_rejections
from tests.stand_in import dying, ids, rows

A, B = rows("a", 40), rows("b", 5)


def scored(corpus):
    corpus.write("a.jsonl", A)
    corpus.write("b.jsonl", [*B, {}])
    corpus.run()
    return corpus


def state(corpus):
    settings, metrics = overview(corpus.output).run.settings, corpus.metrics()
    predictions = [{**row, "run": None, "published_by": None} for row in corpus.predictions()]
    return settings, predictions, read_rejections(corpus.output), metrics["subtasks"], metrics["rows"]["read"]


def whole_publication(corpus):
    return [{**row, "run": None, "published_by": None} for row in library.read_predictions(corpus.output).to_pylist()]


def overwrite(corpus):
    return lambda *flags, **expected: corpus.run("--overwrite", *flags, model="poor", **expected)


def prune(corpus):
    files.delete(f"{corpus.input}/b.jsonl")
    return lambda *flags, **expected: corpus.run("--prune", *flags, **expected)


def change_a_shard(corpus):
    corpus.write("b.jsonl", B[1:] + rows("c", 3))
    return corpus.run


def test_an_unfinished_overwrite_changes_nothing_and_outlasts_a_run_with_the_old_settings(corpus):
    before = state(scored(corpus))
    corpus.run("--overwrite", model="poor", stop_after=2)
    assert state(corpus) == before
    corpus.run()
    corpus.run("--overwrite", model="poor")
    assert (sorted(corpus.asked), corpus.published(), corpus.answered_by()) == (ids(B), ids(A, B), {"poor"})


def test_an_overwrite_that_scores_nothing_leaves_the_earlier_results(corpus):
    before = state(scored(corpus))
    assert "No row could be scored" in corpus.run("--overwrite", model="mute", code=2).err
    assert state(corpus) == before


@pytest.mark.parametrize("prepare", [overwrite, prune, change_a_shard])
def test_rollback_undoes_it_and_doing_it_again_scores_nothing(corpus, prepare):
    before = state(scored(corpus))
    replace = prepare(corpus)
    replace()
    after = state(corpus)
    corpus.rollback()
    assert state(corpus) == before != after and files.stat(f"{corpus.output}/report.html")
    if prepare is not prune:
        assert "a rollback has withdrawn" in replace(code=3).err and state(corpus) == before
    replace("--accept")
    assert (state(corpus), corpus.asked) == (after, [])


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [overwrite, prune, change_a_shard, "rollback"])
def test_whenever_it_dies_the_next_command_sees_the_old_or_the_new(local_corpus, tmp_path, prepare):
    corpus = scored(local_corpus)
    if prepare == "rollback":
        overwrite(corpus)()
    act = corpus.rollback if prepare == "rollback" else prepare(corpus)
    old, saved = state(corpus), shutil.copytree(corpus.output, tmp_path / "saved")
    act()
    new = state(corpus)
    assert new != old
    for changes in itertools.count():
        shutil.rmtree(corpus.output)
        shutil.copytree(saved, corpus.output)
        with dying(changes) as process:
            act(code=None)
        if not process.died:
            break
        assert whole_publication(corpus) in (old[1], new[1])
        corpus.run(code=None)  # with the old settings
        assert state(corpus) in (old, new)
        if prepare != "rollback" or state(corpus) == old:
            act(code=None)
        assert state(corpus) == new
    assert changes > 8


@pytest.mark.parametrize("name", ["metrics.json", "report.html", "run.json", "lease.json", "predictions/mine.parquet"])
def test_an_output_with_a_file_of_the_users_in_the_way_is_refused_untouched(corpus, name):
    corpus.write("a.jsonl", A)
    files.write(f"{corpus.output}/{name}", b'{"mine": true}')
    assert name in corpus.run("--overwrite", code=2).err
    assert [files.read(file.uri) for file in files.matching(corpus.output, "[^.].*")] == [b'{"mine": true}']


def test_other_files_of_the_users_in_the_output_are_left_alone(corpus):
    users_files = [
        f"{corpus.output}/{name}" for name in ("slices/mine.jsonl", "data/mine.json", "rejected/mine.jsonl", "notes")
    ]
    for uri in users_files:
        files.write(uri, b"mine")
    overwrite(scored(corpus))()
    corpus.rollback()
    assert [files.read(uri) for uri in users_files] == [b"mine"] * 4


def test_an_output_below_the_input_is_refused_if_it_holds_inputs_and_else_passed_over(corpus):
    corpus.write("a.jsonl", A)
    inside = corpus.write("2026/b.jsonl", B)
    corpus.output = f"{corpus.input}/2026"
    assert inside in corpus.run(code=2).err and len(files.walk(corpus.output)) == 1
    corpus.output = f"{corpus.input}/results"
    for flags in ((), ("--overwrite",)):
        corpus.run(*flags, model="poor" if flags else "good")
        assert corpus.published() == ids(A, B)


def test_a_plan_that_leads_out_of_its_folder_is_not_carried_out(local_corpus, tmp_path):
    scored(local_corpus)
    plan = b'{"format_version":1,"marker":"metrics.json","lease":"","outgoing":{"../in/a.jsonl":null},"incoming":{}}'
    files.write(f"{local_corpus.output}/.publishing/plan.json", plan)
    assert "damaged" in local_corpus.run(code=2).err and (tmp_path / "in/a.jsonl").exists()
