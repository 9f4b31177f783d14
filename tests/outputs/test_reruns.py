"""These tests cover what a run makes of the folder that another run has left."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import recam as library
from recam.core.errors import RecamError, UsageError
from recam.outputs.folder import overview
from recam.outputs.runs import FinishedRun
from recam.storage import files
from tests.helpers import read_rejections, recam
from tests.stand_in import ids, rows

A, B = rows("a", 70), rows("b", 5)


@pytest.fixture
def corpus(corpus):
    corpus.write("a.jsonl", A)
    corpus.write("b.jsonl", B)
    return corpus


def test_an_interrupted_run_publishes_nothing_and_the_next_does_only_what_is_missing(corpus):
    corpus.run(stop_after=2)
    assert corpus.published() == [] and not files.stat(f"{corpus.output}/metrics.json")
    corpus.run()
    assert sorted(corpus.asked) == ids(A[64:], B) and corpus.published() == ids(A, B)
    assert corpus.metrics()["rows"] == {"read": 75, "scored": 75, "rejected": 0, "reused": 64}
    assert corpus.record()["new"]["scored"] == 75


def test_part_of_a_vanished_shard_is_not_published(corpus):
    corpus.run(stop_after=2)
    files.delete(f"{corpus.input}/a.jsonl")
    corpus.run()
    assert corpus.published() == ids(B)


def test_a_run_that_committed_nothing_binds_no_settings(corpus):
    corpus.run(stop_after=0)
    corpus.run(model="other")
    assert corpus.answered_by() == {"other"}


def test_a_rerun_opens_no_shard_and_no_slice_and_never_withdraws_the_metrics(corpus, monkeypatch):
    corpus.write("c.jsonl", [{}])
    corpus.run()
    first, read, delete = corpus.metrics(), files.RangeReader.readinto, files.delete
    monkeypatch.setattr("recam.scoring.job.report_quietly", lambda _: None)
    monkeypatch.setattr(
        files.RangeReader,
        "readinto",
        lambda reader, into: pytest.fail("read") if corpus.folder in reader._file.uri else read(reader, into),
    )
    monkeypatch.setattr("recam.outputs.stored_rows.decode_file", lambda uri, *_: pytest.fail(uri))
    monkeypatch.setattr(files, "delete_all", lambda uris: uris and pytest.fail(uris[0]))
    monkeypatch.setattr(files, "delete", lambda uri: delete(uri) if uri.endswith("lease.json") else pytest.fail(uri))
    corpus.run()
    assert corpus.metrics() == {**first, "rows": {**first["rows"], "reused": 75}}


@pytest.mark.parametrize(("content", "message"), [(b'{"format_version": 3}', "Upgrade recam"), (b"{", "damaged")])
def test_a_newer_or_damaged_folder_is_refused(tmp_path, content, message):
    (tmp_path / "run.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        overview(str(tmp_path))


def test_other_settings_are_refused_even_if_run_json_is_lost(corpus):
    corpus.run()
    files.delete(f"{corpus.input}/b.jsonl")
    files.delete(f"{corpus.output}/run.json")
    assert "other settings" in corpus.run(model="other", code=2).err
    corpus.run()
    assert (corpus.asked, corpus.published(), corpus.answered_by()) == ([], ids(A, B), {"good"})


def zero_pages(content):
    return content[:4] + bytes(200) + content[204:]


def damage_file(corpus, place, shard, damage):
    part = FinishedRun.open(corpus.output).shards[f"{corpus.input}/{shard}"].parts[0]
    [file] = files.matching(f"{corpus.output}/{place}", rf".*{part.name}\.parquet")
    if damage:
        files.write(file.uri, damage(files.read(file.uri)))
    else:
        files.delete(file.uri)
    return file.uri


@pytest.mark.parametrize("damage", [None, lambda _: b"damaged", zero_pages])
@pytest.mark.parametrize("place", ["predictions", "data"])
def test_a_lost_or_damaged_file_is_mended_from_its_twin(corpus, damage, place):
    corpus.run()
    before = corpus.predictions()
    damage_file(corpus, place, "a.jsonl", damage)
    if place == "data":
        with pytest.raises(RecamError, match="Run the scoring command again"):
            library.read_predictions(corpus.output)
    corpus.run()
    assert (corpus.asked, corpus.predictions(), corpus.record()["new"]["scored"]) == ([], before, 0)
    assert recam("evaluate", corpus.output, "--json").json["rows"]["scored"] == 75


def test_a_shard_that_has_lost_both_is_scored_again_or_if_it_is_gone_named(corpus):
    corpus.run()
    for place in ("predictions", "data"):
        damage_file(corpus, place, "a.jsonl", None)
        lost = damage_file(corpus, place, "b.jsonl", zero_pages)
    files.delete(f"{corpus.input}/b.jsonl")
    assert f"{lost} is lost" in corpus.run(code=2).err and sorted(corpus.asked) == ids(A)
    corpus.run("--prune")
    assert corpus.published() == ids(A)


def test_a_folder_that_has_lost_its_log_is_refused_untouched(corpus):
    corpus.run()
    files.delete(f"{corpus.output}/data/log.json")
    assert "has lost data/log.json" in corpus.run(code=2).err and corpus.published() == ids(A, B)


def test_a_stray_copy_among_the_predictions_is_named_and_left(corpus):
    corpus.run()
    copy = f"{corpus.output}/predictions/copy.parquet"
    files.copy(files.walk(f"{corpus.output}/predictions")[0].uri, copy)
    assert copy in corpus.run(code=2).err and files.stat(copy)
    assert corpus.metrics()["rows"]["scored"] == 75


def test_an_emptied_list_of_rejected_rows_is_written_again(corpus):
    corpus.write("c.jsonl", [{}, *rows("c", 2)])
    corpus.run()
    [listing], rejections = files.walk(f"{corpus.output}/rejected"), read_rejections(corpus.output)
    files.write(listing.uri, b"")
    corpus.run()
    assert read_rejections(corpus.output) == rejections and len(rejections) == 1


def test_all_that_is_derived_can_be_lost(local_corpus):
    local_corpus.write("a.jsonl", [{}, *B])
    local_corpus.run()
    output = Path(local_corpus.output)
    for name in ("predictions", "rejected", ".stamps"):
        shutil.rmtree(output / name)
    for name in ("metrics.json", "run.json", "data/published.json", "data/report.json"):
        (output / name).write_text("{")
    local_corpus.run()
    assert local_corpus.asked == [] and local_corpus.record()["new"]["scored"] == 0
    assert (local_corpus.published(), len(read_rejections(output))) == (ids(B), 1)
    assert local_corpus.metrics()["rows"]["read"] == 6


def test_what_a_night_writes_grows_with_what_is_new(local_corpus):
    def entry_bytes(earlier=()):
        found = files.matching(local_corpus.output, r"(data|\.stamps)/\d.*\.json")
        return {file: file.size for file in found if file not in earlier}

    for number in range(40):
        local_corpus.write(f"{number}.jsonl", rows(f"{number}-", 2))
    local_corpus.run()
    first = entry_bytes()
    local_corpus.run()
    assert entry_bytes(first) == {}
    local_corpus.write("new.jsonl", rows("new", 2))
    local_corpus.run()
    assert 0 < sum(entry_bytes(first).values()) < sum(first.values()) / 20


def test_reading_predictions_leaves_no_thread_that_could_abort_the_exit(local_corpus):
    local_corpus.write("b.jsonl", B)
    local_corpus.run()
    program = """
import sys, psutil
from recam.outputs.stored_rows import StoredRows
before = psutil.Process().num_threads()
print(len(StoredRows.read(sys.argv[1]).predictions()), psutil.Process().num_threads() - before)
"""
    [file] = files.walk(f"{local_corpus.output}/predictions")
    assert subprocess.check_output([sys.executable, "-c", program, file.uri], text=True) == "5 0\n"
