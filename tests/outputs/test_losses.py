"""Results are not lost by a flag, a shortened shard or a forgotten label."""

import pytest

import recam as library
from recam.storage import files
from tests.helpers import recam
from tests.inputs.test_tables import Delta
from tests.stand_in import ids, rows

A, B, BAD = rows("a", 1000), rows("b", 100), rows("bad", 10, label=1)
GATE = ("--min-accuracy", 0.5)


@pytest.fixture
def corpus(local_corpus):
    local_corpus.write("a.jsonl", A)
    local_corpus.write("b.jsonl", B)
    local_corpus.run()
    return local_corpus


def report(corpus):
    return " ".join(files.read(f"{corpus.output}/report.html").decode().split())


@pytest.mark.parametrize("flags", [(), ("--prune",), ("--accept",), ("--dry-run",)])
def test_an_overwrite_is_refused_while_a_shard_exists_that_is_not_listed(corpus, flags):
    refused = corpus.run("--overwrite", *flags, inputs=[f"{corpus.input}/b.jsonl"], model="other", code=2)
    assert "a.jsonl is still there" in refused.err and (corpus.asked, corpus.published()) == ([], ids(A, B))


def test_an_overwrite_needs_prune_to_drop_a_shard_that_is_gone(corpus):
    files.delete(f"{corpus.input}/a.jsonl")
    assert "Add --prune" in corpus.run("--overwrite", model="other", code=2).err and corpus.published() == ids(A, B)
    corpus.run("--overwrite", "--prune", model="other")
    assert corpus.published() == ids(B)


def test_losing_most_of_a_shard_waits_for_accept(corpus):
    shard = corpus.write("a.jsonl", A[:100])
    assert corpus.run("--dry-run", "--json").json["lost"] == {shard: 900}
    for flags in (("--accept",), (), ("--prune",)):  # nobody has seen the first verdict
        assert "900 published rows" in corpus.run(*flags, code=3).err and corpus.published() == ids(A, B)
    assert [hold["lost"] for hold in corpus.record()["held"]] == [900]
    assert "take 900 rows away" in recam("status", corpus.output).out and "take 900 rows away" in report(corpus)
    corpus.run("--accept")
    assert (corpus.published(), corpus.record()["lost"]) == (ids(A[:100], B), {shard: 900})


def test_a_shard_that_is_restored_ends_the_wait_and_costs_no_scoring(corpus):
    corpus.write("a.jsonl", A[:100])
    corpus.run(code=3)
    corpus.write("a.jsonl", A)
    corpus.run()
    assert (corpus.asked, corpus.published(), corpus.record()["new"]["scored"]) == ([], ids(A, B), 0)


def test_accept_does_not_cover_a_greater_loss_than_was_shown(corpus):
    corpus.write("a.jsonl", A[:400])
    corpus.run(code=3)
    corpus.write("a.jsonl", A[:1])
    corpus.run("--accept", code=3)
    assert corpus.published() == ids(A, B)


def test_a_smaller_loss_is_counted_and_a_gate_can_stop_it(corpus):
    shard = corpus.write("a.jsonl", A[:900])
    assert "--max-lost 5.00%" in corpus.run("--max-lost", "5%", code=3).err and corpus.published() == ids(A, B)
    assert "has lost 100 rows" in corpus.run("--max-lost", "10%").err
    assert corpus.record()["lost"] == {shard: 100} and library.status(corpus.output)["runs"][0]["lost_rows"] == 100
    assert "removed the results of 100 rows" in report(corpus)


def test_an_overwrite_that_loses_a_subtask_waits_for_accept(local_corpus):
    corpus = local_corpus
    shard = corpus.write("a.jsonl", [row | {"subtask": 1} for row in A[:30]] + [row | {"subtask": 2} for row in B[:3]])
    corpus.run()
    flags = ("--overwrite", "--system", "2=mlm")
    assert corpus.run(*flags, "--dry-run", "--json").json["lost"] == {shard: 30}
    assert "--max-lost" in corpus.run(*flags, model="only 2", code=3).err and len(corpus.published()) == 33
    corpus.run(*flags, "--accept", model="only 2")
    assert (corpus.published(), corpus.record()["lost"]) == (ids(B[:3]), {shard: 30})


@pytest.mark.parametrize("flags", [GATE, ()])
def test_held_rows_that_lose_their_labels_stay_held_until_they_get_good_ones(corpus, flags):
    corpus.write("bad.jsonl", BAD)
    corpus.run(*GATE, code=3)
    corpus.write("bad.jsonl", rows("bad", 10, label=-1))
    assert "lost their labels" in corpus.run(*flags, code=3).err and corpus.published() == ids(A, B)
    corpus.write("bad.jsonl", rows("bad", 10))
    corpus.run()
    assert corpus.published() == ids(A, B, BAD)


@pytest.mark.parametrize("first_night", ["held", "metrics damaged"])
def test_a_forgotten_label_column_is_refused(local_corpus, first_night):
    corpus, is_held = local_corpus, first_night == "held"
    corpus.write("a.jsonl", [{**row, "label": None, "gold": 1} for row in B])
    corpus.run("--column", "label=gold", *(GATE if is_held else ()), code=3 if is_held else 0)
    if not is_held:
        files.write(f"{corpus.output}/metrics.json", b"{")
    assert "read with --column label=gold" in corpus.run(code=2).err
    assert [row["label"] for row in corpus.predictions()] == ([] if is_held else [1] * 100)


def test_a_shard_without_any_passage_is_named_and_counted(corpus):
    shard = corpus.write("c.jsonl", [row | {"article": None} for row in rows("c", 7)])
    assert f"No row has a passage, so each question was read alone: {shard}" in corpus.run().err
    assert corpus.record()["new"]["without_passage"] == 7
    assert "No row has a passage" not in corpus.run().err


@pytest.mark.parametrize("between", [True, False])
def test_the_removal_of_unlabelled_rows_does_not_hide_lost_labels(corpus, between):
    corpus.write("bad.jsonl", BAD)
    unlabelled = corpus.write("unlabelled.jsonl", rows("u", 60, label=None))
    corpus.run(*GATE, code=3)
    files.delete(unlabelled)
    if between:
        corpus.run(code=3)
    for content in (rows("bad", 10, label=-1), rows("bad", 9, label=-1)):
        corpus.write("bad.jsonl", content)
        corpus.run(code=3)


def test_a_wait_outlasts_a_run_that_lacks_its_flag(corpus):
    corpus.write("b.jsonl", B[:60])
    corpus.run("--max-lost", "5%", code=3)
    corpus.write("c.jsonl", rows("c", 1))
    corpus.run(code=3)
    assert corpus.published() == ids(A, B, rows("c", 1))


def test_accept_after_a_rollback_does_not_cover_a_further_loss(corpus):
    corpus.write("b.jsonl", B[:70])
    corpus.run()
    corpus.rollback()
    corpus.write("b.jsonl", B[:3])
    corpus.run("--accept", code=3)
    assert corpus.published() == ids(A, B)


def test_an_overwrite_whose_slices_vanish_replaces_nothing(corpus, monkeypatch):
    monkeypatch.setattr(
        "recam.scoring.job.with_doubted_siblings",
        lambda *_: files.delete(files.walk(f"{corpus.output}/slices")[0].uri) or [],
    )
    assert "have vanished" in corpus.run("--overwrite", model="other", code=1).err
    assert (corpus.published(), corpus.answered_by()) == (ids(A, B), {"good"})


@pytest.mark.parametrize(("twin_is_in", "others_deleted"), [("the same file", 0), ("the same file", 1), ("another", 0)])
def test_a_table_that_deletes_one_of_two_identical_rows_has_lost_it(local_corpus, twin_is_in, others_deleted):
    corpus, table, twin = local_corpus, Delta(local_corpus.input), B[0] | {"id": "twin"}
    if twin_is_in == "the same file":
        table.append([*B[:5], twin])
    else:
        table.append(B[:5])
        table.append([twin])
    corpus.run()
    table.optimize()
    table.delete("id IN ('twin', 'b4')" if others_deleted else "id = 'twin'")
    corpus.run()
    record, left = corpus.record(), B[: 5 - others_deleted]
    assert corpus.published() == ids(left)
    assert (sum(record["lost"].values()), sum(record["moved"].values())) == (1 + others_deleted, len(left))
    assert all(record["moved"].values())


def test_a_table_that_only_compacts_identical_rows_has_lost_none(local_corpus):
    corpus, table = local_corpus, Delta(local_corpus.input)
    for content in (B[:5] + B[:1], B[:2]):
        table.append(content)
    corpus.run()
    table.optimize()
    corpus.run()
    assert (len(corpus.published()), corpus.record()["lost"], sum(corpus.record()["moved"].values())) == (8, {}, 8)
