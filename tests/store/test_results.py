import itertools
import json
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from recam.errors import RecamError, UsageError
from recam.store import files, ledger, trained
from recam.store.results import stored_settings
from tests.helpers import colour_rows, read_json, read_predictions, read_rejections, write_rows
from tests.stand_in import run


def rows(folder):
    return [(files.basename(row["source"]), row["row"], row["subtask"]) for row in read_predictions(f"{folder}/out")]


def expected(subtask="x", **counts):
    return [(f"{name}.jsonl", row, subtask) for name, count in counts.items() for row in range(count)]


@pytest.fixture
def corpus(folder):
    write_rows(f"{folder}/in/a.jsonl", colour_rows(70))
    write_rows(f"{folder}/in/b.jsonl", colour_rows(5))
    return folder


def test_an_interrupted_run_does_only_what_is_missing(corpus):
    assert run(corpus, stop_after=2).slices == 4
    assert not files.stat(f"{corpus}/out/metrics.json")
    assert run(corpus).slices == 2
    assert rows(corpus) == expected(a=70, b=5)
    assert read_json(f"{corpus}/out/metrics.json")["rows"] == {"read": 75, "scored": 75, "rejected": 0, "reused": 64}
    assert run(corpus).slices == 0


def test_a_changed_shard_replaces_its_results_and_a_vanished_one_keeps_them(corpus):
    run(corpus)
    write_rows(f"{corpus}/in/a.jsonl", colour_rows(3))
    write_rows(f"{corpus}/in/empty.jsonl", [])
    files.delete(f"{corpus}/in/b.jsonl")
    assert run(corpus).slices == 2
    assert rows(corpus) == expected(a=3, b=5)


def test_part_of_a_vanished_shard_is_not_published(corpus):
    run(corpus, stop_after=2)
    files.delete(f"{corpus}/in/a.jsonl")
    run(corpus)
    assert rows(corpus) == expected(b=5)


def test_a_run_that_committed_nothing_binds_no_settings(corpus):
    run(corpus, stop_after=0)
    assert stored_settings(f"{corpus}/out") is None


def test_a_users_own_files_in_the_output_are_left_alone(corpus):
    own = [f"{corpus}/out/{name}/mine.jsonl" for name in ("staging", "rejected", "checkpoints", "members/1")]
    for uri in own:
        files.write(uri, b"mine")
    run(corpus)
    run(corpus, "y")
    trained.publish(f"{corpus}/draft", f"{corpus}/out", {}, [])
    assert [files.read(uri) for uri in own] == [b"mine"] * 4
    assert len(files.walk(f"{corpus}/out/staging")) == 1


def test_a_failed_overwrite_leaves_the_earlier_results(corpus):
    run(corpus)
    run(corpus, "y", stop_after=3)
    assert rows(corpus) == expected(a=70, b=5)
    assert stored_settings(f"{corpus}/out").subtask == "x"
    assert list(read_json(f"{corpus}/out/metrics.json")["subtasks"]) == ["x"]
    assert run(corpus, "y").slices == 1
    assert rows(corpus) == expected("y", a=70, b=5)


@pytest.mark.parametrize("operation", ["delete", "move", "write"])
def test_publishing_can_die_at_any_step(tmp_path, monkeypatch, operation):
    real = getattr(files, operation)
    for fatal in itertools.count():
        folder, calls = tmp_path / str(fatal), itertools.count()
        write_rows(folder / "in/a.jsonl", colour_rows(70))
        run(folder)

        def failing(*arguments, fatal=fatal, calls=calls):
            if next(calls) == fatal:
                raise RecamError("died")
            real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(files, operation, failing)
            try:
                run(folder, "y")
                break
            except RecamError:
                pass
        if files.stat(f"{folder}/out/metrics.json"):
            assert rows(folder) == expected(a=70)
        run(folder, "y")
        assert rows(folder) == expected("y", a=70)
    assert fatal >= 3


@pytest.mark.parametrize(("content", "message"), [(b'{"format_version": 2}', "Upgrade recam"), (b"{", "damaged")])
def test_a_newer_or_damaged_folder_is_refused(tmp_path, content, message):
    (tmp_path / "run.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        stored_settings(str(tmp_path))


def test_prune_removes_a_vanished_shards_predictions_and_rejections(corpus):
    write_rows(f"{corpus}/in/b.jsonl", [{}, *colour_rows(2)])
    run(corpus)
    files.delete(f"{corpus}/in/b.jsonl")
    run(corpus)
    assert len(read_rejections(f"{corpus}/out")) == 1
    assert run(corpus, prune=True).publication.metrics["rows"] == {
        "read": 70,
        "scored": 70,
        "rejected": 0,
        "reused": 70,
    }
    assert (rows(corpus), read_rejections(f"{corpus}/out")) == (expected(a=70), [])


def test_a_rerun_opens_no_shard_and_no_slice_and_never_withdraws_the_metrics(corpus, monkeypatch):
    write_rows(f"{corpus}/in/c.jsonl", [{}])
    first = run(corpus).publication.metrics
    monkeypatch.setattr(files.Opened, "readinto", lambda *_: pytest.fail("opened"))
    monkeypatch.setattr(files, "delete", pytest.fail)
    assert run(corpus).publication.metrics == {**first, "rows": {**first["rows"], "reused": 75}}


def test_rows_stay_new_until_a_run_finishes_whichever_run_scored_them(corpus):
    run(corpus)
    write_rows(f"{corpus}/in/c.jsonl", colour_rows(40))
    run(corpus, stop_after=1)
    night = run(corpus).publication
    assert (night.new.scored["x"], night.before.scored["x"], night.metrics["rows"]["reused"]) == (40, 75, 107)
    assert not run(corpus).publication.new.scored


def test_a_shard_that_cannot_be_read_keeps_its_earlier_results_and_is_listed(corpus):
    run(corpus)
    files.write(f"{corpus}/in/b.jsonl", b'[{"article": "cut off')
    [listed] = run(corpus, prune=True).publication.metrics["unreadable"]
    assert listed["source"] == f"{corpus}/in/b.jsonl" and rows(corpus) == expected(a=70, b=5)
    with pytest.raises(UsageError, match=r"b\.jsonl cannot be read.*\n.*not overwritten"):
        run(corpus, "y")
    assert rows(corpus) == expected(a=70, b=5) and files.stat(f"{corpus}/out/metrics.json")


def test_an_overwrite_that_scores_nothing_leaves_the_earlier_results(corpus):
    run(corpus)
    with pytest.raises(UsageError, match="No row could be scored: refused"):
        run(corpus, "y", refuse=True)
    assert rows(corpus) == expected(a=70, b=5) and stored_settings(f"{corpus}/out").subtask == "x"


def test_an_unfinished_overwrite_outlasts_a_run_with_the_old_settings(corpus):
    run(corpus)
    run(corpus, "y", stop_after=3)
    run(corpus)
    assert run(corpus, "y").slices == 1


def test_a_deleted_slice_is_scored_again_and_a_damaged_one_is_named(corpus):
    run(corpus)
    first, second, *_ = files.walk(f"{corpus}/out/predictions")
    files.delete(first.uri)
    assert run(corpus).slices == 1 and rows(corpus) == expected(a=70, b=5)
    files.write(second.uri, b"damaged")
    with pytest.raises(RecamError, match=f"{second.uri} is damaged. Delete it"):
        run(corpus)


@pytest.mark.parametrize("absent", ["confidence", "answered"])
def test_a_folder_with_no_ledger_and_fewer_counts_in_its_footers_opens_whole(tmp_path, absent):
    write_rows(tmp_path / "in/a.jsonl", colour_rows(70))
    run(tmp_path)
    (tmp_path / "out/ledger.json").unlink()
    for path in (tmp_path / "out/predictions").iterdir():
        footer, table = json.loads(pq.read_metadata(path).metadata[b"recam"]), pq.read_table(path)
        del footer["counts"][absent], footer["breakdown"]
        pq.write_table(table.replace_schema_metadata({"recam": json.dumps(footer)}), path)
    write_rows(tmp_path / "in/b.jsonl", colour_rows(40))
    run(tmp_path, stop_after=1)
    night = run(tmp_path)
    assert (night.slices, night.publication.new.scored["x"]) == (1, 40)
    assert night.publication.before.mean_confidence("x") == 0.75
    assert night.publication.before.answered["x"] == 70


def test_a_ledger_that_lacks_a_count_is_completed(tmp_path):
    write_rows(tmp_path / "in/a.jsonl", colour_rows(70))
    expected = run(tmp_path).publication.metrics["subtasks"]
    ledger = read_json(tmp_path / "out/ledger.json")
    for entry in ledger["slices"].values():
        del entry["counts"]["answered"], entry["counts"]["answered_labelled"], entry["breakdown"]
    (tmp_path / "out/ledger.json").write_text(json.dumps(ledger))
    again = run(tmp_path).publication
    assert again.metrics["subtasks"] == expected and not again.new.scored


def test_all_that_is_derived_can_be_lost(tmp_path):
    write_rows(tmp_path / "in/a.jsonl", [{}, *colour_rows(3)])
    run(tmp_path)
    known = ledger.read_ledger(f"{tmp_path}/out")
    shutil.rmtree(tmp_path / "out/rejected")
    (tmp_path / "out/ledger.json").write_text("{")
    assert run(tmp_path).slices == 0
    assert len(read_rejections(tmp_path / "out")) == 1 and ledger.read_ledger(f"{tmp_path}/out") == known


def test_reading_predictions_leaves_no_thread_that_could_abort_the_exit(tmp_path):
    write_rows(tmp_path / "in/a.jsonl", colour_rows(5))
    run(str(tmp_path))
    program = """
import sys, psutil
from recam.store.predictions import each_prediction
before = psutil.Process().num_threads()
print(len(list(each_prediction(sys.argv[1]))), psutil.Process().num_threads() - before)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "out"], text=True) == "5 0\n"
