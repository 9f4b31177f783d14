"""What a run makes of the folder that another has left."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from recam.core.errors import UsageError
from recam.outputs.inventory import Inventory
from recam.outputs.results import stored_settings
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
    monkeypatch.setattr("recam.scoring.job._report", lambda _: None)
    monkeypatch.setattr(
        files.RangeReader,
        "readinto",
        lambda own, into: pytest.fail("read") if corpus.folder in own._file.uri else read(own, into),
    )
    monkeypatch.setattr(files, "delete", lambda uri: delete(uri) if uri.endswith("lease.json") else pytest.fail(uri))
    corpus.run()
    assert corpus.metrics() == {**first, "rows": {**first["rows"], "reused": 75}}


@pytest.mark.parametrize(("content", "message"), [(b'{"format_version": 3}', "Upgrade recam"), (b"{", "damaged")])
def test_a_newer_or_damaged_folder_is_refused(tmp_path, content, message):
    (tmp_path / "run.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        stored_settings(str(tmp_path))


def test_other_settings_are_refused_even_if_run_json_is_lost(corpus):
    corpus.run()
    files.delete(f"{corpus.input}/b.jsonl")
    files.delete(f"{corpus.output}/run.json")
    assert "other settings" in corpus.run(model="other", code=2).err
    corpus.run()
    assert (corpus.asked, corpus.published(), corpus.answered_by()) == ([], ids(A, B), {"good"})


def zero_pages(content):
    return content[:4] + bytes(200) + content[204:]


@pytest.mark.parametrize("damage", [None, lambda _: b"damaged", zero_pages])
def test_a_lost_or_damaged_slice_is_scored_again_and_is_not_new(corpus, damage):
    corpus.run()
    [file] = files.matching(f"{corpus.output}/predictions", r".*-00001-of-00003\.parquet")
    if damage:
        files.write(file.uri, damage(files.read(file.uri)))
        assert "Run the scoring command again" in recam("analyze", corpus.output).err
    else:
        files.delete(file.uri)
    corpus.run()
    assert (sorted(corpus.asked), corpus.published()) == (ids(A[32:64]), ids(A, B))
    assert corpus.record()["new"]["scored"] == 0


def test_a_damaged_slice_of_a_vanished_shard_is_named(corpus):
    corpus.run()
    files.delete(f"{corpus.input}/b.jsonl")
    [file] = files.matching(f"{corpus.output}/predictions", r".*-of-00001\.parquet")
    files.write(file.uri, b"damaged")
    assert f"{file.uri} is damaged" in corpus.run(code=2).err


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
    output, known = Path(local_corpus.output), Inventory(local_corpus.output).ledger.values
    for name in ("rejected", ".stamps"):
        shutil.rmtree(output / name)
    for file in output.glob("ledger/*"):
        file.write_text("{")
    (output / "metrics.json").unlink()
    local_corpus.run()
    assert local_corpus.asked == [] and local_corpus.record()["new"]["scored"] == 0
    assert len(read_rejections(output)) == 1
    [rebuilt], [lost] = Inventory(str(output)).ledger.values.values(), known.values()
    assert (rebuilt.total, rebuilt.slices_version) == (lost.total, lost.slices_version)


def test_what_a_night_writes_grows_with_what_is_new(local_corpus):
    def ledger_bytes(earlier=()):
        found = (file for name in ("ledger", ".stamps") for file in files.walk(f"{local_corpus.output}/{name}"))
        return {file: file.size for file in found if file not in earlier}

    for number in range(40):
        local_corpus.write(f"{number}.jsonl", rows(f"{number}-", 2))
    local_corpus.run()
    first = ledger_bytes()
    local_corpus.run()
    assert ledger_bytes(first) == {}
    local_corpus.write("new.jsonl", rows("new", 2))
    local_corpus.run()
    assert 0 < sum(ledger_bytes(first).values()) < sum(first.values()) / 20


def test_reading_predictions_leaves_no_thread_that_could_abort_the_exit(local_corpus):
    local_corpus.write("b.jsonl", B)
    local_corpus.run()
    program = """
import sys, psutil
from recam.outputs.predictions import read_predictions
before = psutil.Process().num_threads()
print(len(read_predictions(sys.argv[1])), psutil.Process().num_threads() - before)
"""
    [file] = files.walk(f"{local_corpus.output}/predictions")
    assert subprocess.check_output([sys.executable, "-c", program, file.uri], text=True) == "5 0\n"
