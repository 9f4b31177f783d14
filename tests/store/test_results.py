import itertools

import pytest

from recam.errors import RecamError, UsageError
from recam.records import Answer
from recam.settings import ScoreSettings
from recam.store import files, trained
from recam.store.predictions import write_slice
from recam.store.results import Results, stored_settings
from recam.store.shards import list_shards
from recam.store.slices import cut, read_slice
from tests.helpers import colour_rows, read_json, read_predictions, write_rows


def run(folder, subtask="x", stop_after=None):
    """Score with a stand-in for the models. Returns the number of slices that it took."""
    shards = list_shards([f"{folder}/in"], f"{folder}/out")
    results = Results(f"{folder}/out", ScoreSettings(systems={}, subtask=subtask, precision="auto"), shards, {})
    parts = [part for shard in results.unfinished_shards() for part in cut(shard) if not results.has(part)]
    results.begin()
    for part in parts[:stop_after]:
        answered = [(row, Answer(0, (1.0,), "test", False)) for row in read_slice(part, subtask)]
        write_slice(results.destination(part), part.shard.uri, answered, [])
    if stop_after is None:
        results.publish([])
    return len(parts)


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
    assert run(corpus, stop_after=2) == 4
    assert not files.stat(f"{corpus}/out/metrics.json")
    assert run(corpus) == 2
    assert rows(corpus) == expected(a=70, b=5)
    assert read_json(f"{corpus}/out/metrics.json")["rows"] == {"read": 75, "scored": 75, "rejected": 0, "reused": 64}
    assert run(corpus) == 0


def test_a_changed_shard_replaces_its_results_and_a_vanished_one_keeps_them(corpus):
    run(corpus)
    write_rows(f"{corpus}/in/a.jsonl", colour_rows(3))
    write_rows(f"{corpus}/in/empty.jsonl", [])
    files.delete(f"{corpus}/in/b.jsonl")
    assert run(corpus) == 2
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
    own = [f"{corpus}/out/{name}/mine.jsonl" for name in ("staging", "rejected", "checkpoints")]
    for uri in own:
        files.write(uri, b"mine")
    run(corpus)
    run(corpus, "y")
    trained.publish(f"{corpus}/draft", f"{corpus}/out", {}, [])
    assert [files.read(uri) for uri in own] == [b"mine"] * 3
    assert len(files.walk(f"{corpus}/out/staging")) == 1


def test_a_failed_overwrite_leaves_the_earlier_results(corpus):
    run(corpus)
    run(corpus, "y", stop_after=3)
    assert rows(corpus) == expected(a=70, b=5)
    assert stored_settings(f"{corpus}/out").subtask == "x"
    assert list(read_json(f"{corpus}/out/metrics.json")["subtasks"]) == ["x"]
    assert run(corpus, "y") == 1
    assert rows(corpus) == expected("y", a=70, b=5)


@pytest.mark.parametrize("operation", ["delete", "copy", "write"])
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
