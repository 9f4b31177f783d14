"""These tests cover shards that grow, shrink, break, move, or are reached twice."""

import os
from pathlib import Path

import pytest

from recam.storage import files
from tests import formats
from tests.helpers import read_rejections
from tests.stand_in import ids, rows

A, B = rows("a", 20), rows("b", 5)
WRITERS = {
    "a.jsonl": formats.json_lines,
    "a.jsonl.gz": lambda rows: formats.compressed(formats.json_lines(rows), "gzip"),
    "a.jsonl.zst": lambda rows: formats.compressed(formats.json_lines(rows), "zstd"),
    "a.csv": lambda rows: formats.delimited([row | {"options": '["a", "b"]'} for row in rows]),
    "a.json": formats.json_array,
    "a.parquet": formats.parquet,
}


def scored(corpus, **shards):
    for name, content in shards.items():
        corpus.write(f"{name}.jsonl", content)
    corpus.run()
    return corpus


def sources(corpus):
    return {files.relative(row["source"], corpus.folder) for row in corpus.predictions()}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("accident", ["no bytes", "no rows", "cut in half", "cut near the end"])
def test_a_shard_that_is_emptied_or_cut_keeps_its_results_and_is_named(local_corpus, name, accident):
    corpus, whole = local_corpus, WRITERS[name](A)
    formats.saved(corpus.input, name, whole)
    scored(corpus, b=B)
    left = {"no bytes": b"", "no rows": WRITERS[name]([]), "cut in half": whole[: len(whole) // 2 + 7]}
    formats.saved(corpus.input, name, left.get(accident, whole[:-3]))
    for flags in ((), ("--prune",), ("--accept",)):
        assert f"in/{name}" in corpus.run(*flags, code=2).err and corpus.published() == ids(A, B)
    assert "not overwritten" in corpus.run("--overwrite", model="other", code=2).err
    formats.saved(corpus.input, name, whole)
    corpus.run()
    assert (corpus.asked, corpus.published(), corpus.answered_by()) == ([], ids(A, B), {"good"})


@pytest.mark.parametrize("changed", [A + B[:3], B[:3] + A, A[:7] + B[:3] + A[7:][::-1]])
def test_three_rows_more_are_three_rows_scored_and_three_new(corpus, changed):
    scored(corpus, a=A)
    scored(corpus, a=changed)
    assert (sorted(corpus.asked), corpus.record()["new"]["scored"]) == (ids(B[:3]), 3)
    assert [(row["row"], row["id"]) for row in corpus.predictions()] == list(enumerate(row["id"] for row in changed))
    assert corpus.metrics()["rows"] == {"read": 23, "scored": 23, "rejected": 0, "reused": 20}


def test_a_changed_shard_replaces_its_results_and_a_vanished_one_keeps_them_until_a_prune(corpus):
    scored(corpus, a=A, b=[{}, *B], empty=[])
    files.delete(f"{corpus.input}/b.jsonl")
    scored(corpus, a=A[:10])
    assert (corpus.published(), len(read_rejections(corpus.output))) == (ids(A[:10], B), 1)
    corpus.run("--prune")
    assert (corpus.published(), read_rejections(corpus.output)) == (ids(A[:10]), [])


def test_rows_that_really_are_there_twice_stay_two(corpus):
    scored(corpus, a=A, b=B)
    scored(corpus, copy=A, b=B + B[:1])
    assert corpus.published() == ids(A, A, B, B[:1]) and corpus.record()["new"]["scored"] == 1


@pytest.mark.parametrize("added", [[], rows("c", 3)])
def test_a_moved_corpus_is_neither_scored_again_nor_counted_twice(corpus, added):
    scored(corpus, a=A, b=B)
    for file in files.walk(corpus.input):
        files.move(file.uri, file.uri.replace("/in/", "/moved/"))
    corpus.input = f"{corpus.folder}/moved"
    scored(corpus, a=A + added)
    assert (sorted(corpus.asked), corpus.published()) == (ids(added), ids(A, B, added))
    assert sources(corpus) == {"moved/a.jsonl", "moved/b.jsonl"} and corpus.record()["new"]["scored"] == len(added)


def test_a_shard_that_links_lead_to_counts_once(local_corpus):
    corpus, latest = local_corpus, Path(local_corpus.input, "latest")
    for day, content in {"2026-12-27": A, "2026-12-28": B}.items():
        corpus.write(f"{day}/rows.jsonl", content)
        latest.unlink(missing_ok=True)
        latest.symlink_to(day)
        corpus.run()
        assert sorted(corpus.asked) == ids(content)
    assert corpus.published() == ids(A, B) and "in/latest/rows.jsonl" not in sources(corpus)


def test_a_link_that_leads_round_in_a_circle_doubles_nothing(local_corpus):
    local_corpus.write("a.jsonl", A)
    Path(local_corpus.input, "again").symlink_to(".")
    local_corpus.run()
    assert local_corpus.published() == ids(A)


def test_a_shard_that_is_rewritten_with_its_size_and_time_is_scored_again(local_corpus):
    path = Path(scored(local_corpus, a=A).input, "a.jsonl")
    before, other = path.stat(), rows("z", 20)
    path.write_bytes(formats.json_lines(other))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    local_corpus.run("--max-lost", "100%")
    assert local_corpus.published() == ids(other)


def test_prune_is_refused_while_an_input_is_a_link_to_nothing(local_corpus, tmp_path):
    corpus, disk = local_corpus, tmp_path / "disk"
    formats.saved(disk, "b.jsonl", formats.json_lines(B))
    corpus.write("a.jsonl", A)
    (tmp_path / "in/mounted").symlink_to(disk)
    corpus.run()
    disk.rename(tmp_path / "unmounted")
    assert "link to nothing" in corpus.run("--prune", code=2).err
    assert "link to nothing" in corpus.run("--overwrite", model="other", code=2).err
    assert corpus.published() == ids(A, B)


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_prune_is_refused_with_only_one_partition_as_input(corpus, flags):
    scored(corpus, **{"day=1/a": A, "day=2/b": B})
    refused = corpus.run("--prune", *flags, inputs=[f"{corpus.input}/day=2"], code=2)
    assert "day=1/a.jsonl is still there" in refused.err and corpus.published() == ids(A, B)


def test_a_shard_that_is_moved_and_edited_leaves_only_the_rows_that_it_has_lost_under_its_old_name(corpus):
    scored(corpus, a=A)
    files.delete(f"{corpus.input}/a.jsonl")
    scored(corpus, moved=A[2:] + B)
    assert (sorted(corpus.asked), corpus.published()) == (ids(B), ids(A, B))
    assert ids(row for row in corpus.predictions() if row["source"].endswith("/a.jsonl")) == ids(A[:2])
    corpus.run("--prune")
    assert corpus.published() == ids(A[2:], B)


def test_a_shard_that_is_moved_and_cut_keeps_its_results(corpus):
    scored(corpus, a=A, b=B)
    files.write(f"{corpus.input}/moved.jsonl", files.read(f"{corpus.input}/a.jsonl")[:-150])
    files.delete(f"{corpus.input}/a.jsonl")
    assert "middle of a row" in corpus.run("--prune", code=2).err and corpus.published() == ids(A, B)


def test_a_cut_in_a_row_that_was_rejected_anyway_is_seen(corpus):
    scored(corpus, a=[*A[:2], {"article": "long " * 100}, *A[2:]])
    files.write(f"{corpus.input}/a.jsonl", files.read(f"{corpus.input}/a.jsonl")[:600])
    assert "middle of a row" in corpus.run(code=2).err and corpus.published() == ids(A)


def test_links_that_go_round_are_not_followed(local_corpus):
    scored(local_corpus, **{"x/a": A, "y/b": B})
    for folder in "xy":
        Path(local_corpus.input, folder, "up").symlink_to("..")
    Path(local_corpus.input, "self").symlink_to("self")
    assert "link to nothing" in local_corpus.run().err and local_corpus.published() == ids(A, B)
    assert "No file" in local_corpus.run(inputs=[f"{local_corpus.input}/self"], code=2).err


def test_damaged_metrics_are_written_again(corpus):
    scored(corpus, a=A)
    files.write(f"{corpus.output}/metrics.json", b"")
    assert scored(corpus, a=A[1:]).metrics()["rows"]["read"] == 19


@pytest.mark.parametrize("waits", [True, False])
def test_a_file_that_was_damaged_while_it_waited_is_not_published(corpus, waits):
    [file] = files.matching(f"{scored(corpus, a=A).output}/data", r".*\.parquet")
    corpus.run("--overwrite", "--min-accuracy", int(waits), model="poor", code=3 if waits else 0)
    [file] = files.walk(f"{corpus.output}/slices") if waits else [file]
    files.write(file.uri, (content := files.read(file.uri))[:40] + bytes(20) + content[60:])
    failed = corpus.run("--overwrite", "--accept", model="poor", code=1) if waits else corpus.rollback(code=1)
    assert "is damaged" in failed.err and corpus.published() == ids(A)
    if waits:
        corpus.run("--overwrite", "--accept", model="poor")
    assert corpus.answered_by() == {"poor"}
