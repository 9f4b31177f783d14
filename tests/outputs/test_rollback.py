"""A rollback undoes the last publication, whatever that did, and the next night does not do it again."""

import pytest

import recam as library
from recam.storage import files
from tests.helpers import recam
from tests.stand_in import ids, rows

A, BAD, GATE = rows("a", 30), rows("bad", 40, label=1), ("--min-accuracy", 0.5)


def night(corpus, name, content, *flags, **expected):
    corpus.write(name, content)
    corpus.run(*flags, **expected)
    return corpus.record()["run"]


def test_last_night_is_undone_and_not_an_append_of_a_week_ago(corpus):
    night(corpus, "a.jsonl", A)
    night(corpus, "a.jsonl", A + rows("appended", 60))
    for number in range(5):
        night(corpus, f"{number}.jsonl", rows(f"n{number}-", 2))
    before = corpus.predictions()
    night(corpus, "bad.jsonl", BAD, *GATE, code=3)
    corpus.run("--accept")
    planned = corpus.rollback("--dry-run", "--json").json
    assert len(corpus.predictions()) == len(before) + 40
    done = corpus.rollback("--json").json
    assert done == planned | {"dry_run": False, "metrics": done["metrics"]} and corpus.predictions() == before
    assert done["rows"] == {"restored": 0, "withdrawn": 40}
    assert done["shards"] == {f"{corpus.input}/bad.jsonl": {"before": 40, "after": 0}}
    for flags in ((), ("--min-accuracy", 0)):
        assert "a rollback has withdrawn" in corpus.run(*flags, code=3).err and corpus.predictions() == before
    corpus.run("--accept")
    assert (corpus.asked, len(corpus.predictions())) == ([], len(before) + 40)


def test_it_reaches_back_seven_publications_and_nights_that_publish_nothing_are_none(local_corpus):
    corpus, runs = local_corpus, []
    for number in range(9):
        runs.append(night(corpus, f"{number}.jsonl", rows(f"n{number}-", 1)))
        corpus.run()
    assert [publication["run"] for publication in library.status(corpus.output)["publications"]] == runs[:0:-1]
    assert runs[1] in corpus.rollback("--to", runs[0], code=2).err
    assert "names 7 earlier" in corpus.rollback("--to", "2", code=2).err
    assert library.rollback(corpus.output, to=runs[5])["runs"] == runs[:5:-1] and len(corpus.published()) == 6
    for left in (5, 4, 3, 2):
        corpus.rollback()
        assert len(corpus.published()) == left
    assert "nothing to roll back" in corpus.rollback(code=2).err
    corpus.run("--accept")
    assert (corpus.asked, len(corpus.published())) == ([], 9)


def test_withdrawn_rows_stay_out_when_their_shard_grows_or_moves(local_corpus):
    corpus = local_corpus
    night(corpus, "a.jsonl", A)
    night(corpus, "a.jsonl", A + BAD)
    corpus.rollback()
    night(corpus, "a.jsonl", A + BAD + rows("good", 2), code=3)
    files.move(f"{corpus.input}/a.jsonl", f"{corpus.input}/b.jsonl")
    corpus.run(code=3)
    assert (corpus.published(), corpus.held()) == (ids(A, rows("good", 2)), 40)


def test_rows_that_a_rollback_brought_back_are_not_lost_again(local_corpus):
    night(local_corpus, "a.jsonl", A)
    night(local_corpus, "a.jsonl", A[:25])
    assert local_corpus.rollback("--json").json["rows"] == {"restored": 5, "withdrawn": 0}
    night(local_corpus, "a.jsonl", A[:25] + rows("more", 1), code=3)
    assert local_corpus.published() == ids(A)


def test_a_rename_and_held_rows_and_a_rollback_double_nothing(local_corpus):
    corpus = local_corpus
    night(corpus, "a.jsonl", A)
    files.move(f"{corpus.input}/a.jsonl", f"{corpus.input}/b.jsonl")
    corpus.run()
    night(corpus, "b.jsonl", A + BAD, *GATE, code=3)
    corpus.rollback()
    night(corpus, "b.jsonl", A + BAD + rows("more", 3), *GATE, code=3)
    assert corpus.published() == ids(A, rows("more", 3))


@pytest.mark.parametrize("undone", ["the last night", "the overwrite too"])
def test_overwriting_again_after_a_rollback_loses_no_result_whose_input_has_expired(local_corpus, undone):
    corpus, later = local_corpus, [rows(f"n{number}-", 3) for number in range(5)]
    first = night(corpus, "a.jsonl", A)
    corpus.run("--overwrite", model="other")
    for number, content in enumerate(later):
        files.delete(f"{corpus.input}/{number - 1}.jsonl")
        night(corpus, f"{number}.jsonl", content, model="other")
    corpus.rollback(*(("--to", first) if undone == "the overwrite too" else ()))
    corpus.run("--overwrite", model="other", code=3)
    corpus.run("--overwrite", "--accept", model="other")
    assert (corpus.asked, corpus.published(), corpus.answered_by()) == ([], ids(A, *later), {"other"})


def test_each_row_names_the_run_that_published_it(local_corpus):
    corpus = local_corpus
    first = night(corpus, "a.jsonl", A)
    corpus.write("b.jsonl", rows("b", 128))
    corpus.run(stop_after=3)
    second = night(corpus, "a.jsonl", A + rows("c", 2))
    night(corpus, "bad.jsonl", BAD, *GATE, code=3)
    corpus.run("--accept")
    expected = {"a": first, "b": second, "c": second, "bad": corpus.record()["run"]}
    assert all(row["published_by"] == expected[row["id"].rstrip("0123456789")] for row in corpus.predictions())
    assert sum(row["run"] < second == row["published_by"] for row in corpus.predictions()) == 96


def test_only_the_files_of_seven_publications_are_kept_and_a_vacuum_deletes_those(corpus):
    night(corpus, "a.jsonl", A)
    for number in range(9):
        corpus.run("--overwrite", model=f"model{number}")
    assert len(files.matching(corpus.output, r"data/.*\.parquet")) == 8
    before = corpus.predictions()
    assert recam("vacuum", corpus.output, "--json").json["files"] >= 7
    assert len(files.matching(corpus.output, r"data/.*\.parquet")) == 1 and corpus.predictions() == before
    assert "nothing to roll back" in corpus.rollback(code=2).err


def test_shards_are_rolled_back_and_vacuumed_too(local_corpus):
    shards = f"{local_corpus.folder}/shards"
    for content in (A, A[:3]):
        assert (
            recam("data", "shard", local_corpus.write("a.jsonl", content), "--output", shards, "--overwrite").code == 0
        )
    assert "would be undone" in recam("rollback", shards, "--dry-run").out and files.walk(f"{shards}/.previous")
    assert "Leave out --to" in recam("rollback", shards, "--to", "x").err
    assert recam("vacuum", shards, "--json").json["files"] == 2 and "nothing to roll" in recam("rollback", shards).err


def test_writing_the_same_rows_again_is_no_publication(local_corpus):
    corpus = local_corpus
    first = night(corpus, "a.jsonl", [*A, {}])
    night(corpus, "a.jsonl", [*A, {}, *BAD], *GATE, code=3)
    night(corpus, "a.jsonl", [*A, {}])
    corpus.run("--retry-rejected")
    assert [publication["run"] for publication in library.status(corpus.output)["publications"]] == [first]
