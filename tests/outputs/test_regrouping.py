"""When shards are merged, split or dealt out again, each row is published once, and its hold goes with it."""

from random import Random

import pytest

from recam.storage import files
from tests.formats import parquet, saved
from tests.helpers import read_rejections
from tests.stand_in import ids, rows

DAYS = {f"day-{day}.jsonl": rows(f"d{day}-", 100) for day in range(10)}
ALL = [row for day in DAYS.values() for row in day]
BAD, GATE = rows("bad", 40, label=1), ("--min-accuracy", 0.8)
ORDERS = ["together", "copy first", "deletion first"]


def scored(corpus, shards, *flags, code=0):
    for name, content in shards.items():
        corpus.write(name, content)
    corpus.run(*flags, code=code)


def regroup(corpus, old, new, order, *flags, code=0):
    """Replace the shards `old` with `new`, in one night or two, and return the ids that a model was asked about."""

    def delete():
        for name in old:
            files.delete(f"{corpus.input}/{name}")

    def write():
        for name, content in new.items():
            corpus.write(name, content)

    first, second = (write, delete) if order == "copy first" else (delete, write)
    first()
    asked = []
    if order != "together":
        corpus.run(code=None)
        asked = corpus.asked
    second()
    corpus.run(*flags, code=code)
    return asked + corpus.asked


@pytest.mark.parametrize("order", ORDERS)
def test_ten_files_are_compacted_into_one(corpus, order):
    scored(corpus, DAYS)
    assert regroup(corpus, DAYS, {"all.jsonl": ALL}, order) == []
    assert corpus.published() == ids(ALL) and corpus.record()["new"]["scored"] == 0
    assert len(files.walk(f"{corpus.output}/predictions")) == 1


def test_a_partition_is_rewritten_each_night_shuffled_and_under_new_names(local_corpus):
    shuffled, shards = ALL[:400], {}
    for night in range(3):
        Random(night).shuffle(shuffled)
        old, shards = shards, {f"part-{part}-{night}.jsonl": shuffled[part::4] for part in range(4)}
        assert len(regroup(local_corpus, old, shards, "together")) == (0 if night else 400)
        assert local_corpus.published() == ids(shuffled)


def test_rows_that_are_dealt_out_again_under_the_same_names_are_not_lost(local_corpus):
    scored(local_corpus, DAYS)
    scored(local_corpus, {name: ALL[place::9] if place < 9 else [] for place, name in enumerate(DAYS)})
    assert (local_corpus.published(), local_corpus.record()["lost"], local_corpus.record()["new"]["scored"]) == (
        ids(ALL),
        {},
        0,
    )


@pytest.mark.parametrize("order", ["copy first", "deletion first"])
def test_most_of_a_shard_moves_to_another(local_corpus, order):
    scored(local_corpus, {"a.jsonl": ALL[:100]})
    deletion, copy = {"a.jsonl": ALL[:30]}, {"b.jsonl": ALL[30:100]}
    changes = (copy, deletion) if order == "copy first" else (deletion, copy)
    scored(local_corpus, changes[0], code=0 if order == "copy first" else 3)
    scored(local_corpus, changes[1])
    assert (local_corpus.published(), local_corpus.record()["lost"]) == (ids(ALL[:100]), {})


def test_a_file_and_its_compacted_copy_arrive_on_the_same_night(local_corpus):
    scored(local_corpus, DAYS | {"all.jsonl": ALL})
    regroup(local_corpus, DAYS, {}, "together")
    assert local_corpus.published() == ids(ALL)


def test_a_copy_of_a_copy_outlives_both(local_corpus):
    for name in ("a.jsonl", "b.jsonl", "c.jsonl"):
        scored(local_corpus, {name: ALL[:50]})
    regroup(local_corpus, ["a.jsonl", "b.jsonl"], {}, "together")
    assert local_corpus.published() == ids(ALL[:50])


def test_a_compaction_into_parquet_takes_the_rejected_rows_along(local_corpus):
    scored(local_corpus, {"a.jsonl": [*ALL[:5], ALL[5] | {"question": "No gap."}]})
    files.delete(f"{local_corpus.input}/a.jsonl")
    saved(local_corpus.input, "a.parquet", parquet([*ALL[:5], ALL[5] | {"question": "No gap."}]))
    local_corpus.run(code=None)
    assert local_corpus.published() == ids(ALL[:5])
    assert [files.basename(row["source"]) for row in read_rejections(local_corpus.output)] == ["a.parquet"]


@pytest.mark.parametrize("times", [1, 20])
def test_a_row_that_recurs_each_day_is_no_move(local_corpus, times):
    daily = rows("daily", 1) * times
    for yesterday, (name, content) in zip([[], *([name] for name in DAYS)], list(DAYS.items())[:4], strict=False):
        regroup(local_corpus, yesterday, {name: daily + content[:5]}, "together")
        assert local_corpus.record()["new"]["scored"] == 5 + times
    assert local_corpus.published().count("daily0") == 4 * times


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("flags", [("--prune", *GATE), ()])
def test_held_rows_stay_held_when_they_are_compacted(local_corpus, order, flags):
    corpus = local_corpus
    scored(corpus, DAYS | {"other.jsonl": rows("other", 1)})
    scored(corpus, {"bad.jsonl": BAD}, *GATE, code=3)
    assert regroup(corpus, [*DAYS, "bad.jsonl"], {"all.jsonl": ALL + BAD}, order, *flags, code=3) == []
    assert (corpus.published(), corpus.held()) == (ids(ALL, rows("other", 1)), 40)
    corpus.run("--accept")
    assert corpus.published() == ids(ALL, BAD, rows("other", 1))


def test_accept_does_not_bring_back_held_rows_whose_file_was_deleted(local_corpus):
    scored(local_corpus, {"a.jsonl": ALL[:5]})
    scored(local_corpus, {"bad.jsonl": BAD}, *GATE, code=3)
    regroup(local_corpus, ["bad.jsonl"], {}, "together", "--accept")
    assert local_corpus.published() == ids(ALL[:5])


def test_a_shard_that_is_only_left_out_keeps_its_rows_beside_their_copy(local_corpus):
    scored(local_corpus, {"a.jsonl": ALL[:5]})
    local_corpus.run(inputs=[local_corpus.write("b.jsonl", ALL[:5])])
    assert local_corpus.published() == ids(ALL[:5], ALL[:5])


@pytest.mark.parametrize("state", ["held", "withdrawn", "cut"])
def test_a_shard_that_waits_is_known_when_it_is_renamed(local_corpus, state):
    corpus = local_corpus
    scored(corpus, {"a.jsonl": ALL[:100]})
    content = ALL[:20] if state == "cut" else BAD
    flags = {"held": (*GATE, "--max-lost", "100%"), "withdrawn": ("--max-lost", "100%"), "cut": ()}[state]
    scored(corpus, {"a.jsonl": content}, *flags, code=0 if state == "withdrawn" else 3)
    if state == "withdrawn":
        corpus.rollback()
    regroup(
        corpus, ["a.jsonl"], {"b.jsonl": content, "c.jsonl": ALL[100:500]}, "together", code=0 if state == "cut" else 3
    )
    assert corpus.published() == ids(ALL[:500])


def test_prune_spares_a_shard_whose_copy_is_held(local_corpus):
    scored(local_corpus, {"a.jsonl": ALL[:100], "other.jsonl": ALL[100:101]})
    relabelled = [row | {"label": 1} for row in ALL[:100]]
    regroup(local_corpus, ["a.jsonl", "other.jsonl"], {"b.jsonl": relabelled}, "together", "--prune", *GATE, code=3)
    assert local_corpus.published() == ids(ALL[:100])
    local_corpus.run("--accept")
    assert local_corpus.record()["moved"] == {f"{local_corpus.input}/a.jsonl": 100}
