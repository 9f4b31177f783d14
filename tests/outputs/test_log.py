"""One writer at a time commits, readers see one whole publication, and a night's cost does not grow."""

import re
from datetime import datetime, timedelta
from unittest import mock

import duckdb
import pytest

import recam as library
from recam.core.errors import RecamError
from recam.outputs.folder import take_over
from recam.outputs.log import Log
from recam.storage import files, swap
from recam.storage.lease import LeaseLost
from tests.helpers import ROOT, recam
from tests.stand_in import ids, rows

A, B = rows("a", 100), rows("b", 5)


def test_a_driver_that_another_has_followed_can_neither_commit_nor_delete_anything_live(corpus):
    corpus.write("a.jsonl", A)
    corpus.run()
    stale, copies = take_over(corpus.output, lambda: None)
    corpus.write("a.jsonl", A + B)
    corpus.run()
    corpus.rollback()
    corpus.run("--accept")
    with pytest.raises(LeaseLost):
        stale.commit_state(stale.state, {})
    stale.delete_dead_files(files.walk(stale.data))
    type(copies)(stale).update()
    assert set(ids(A, B)) <= set(corpus.published())
    corpus.run()
    assert corpus.published() == ids(A, B) == sorted(library.read_predictions(corpus.output)["id"].to_pylist())


def test_a_commit_whose_answer_was_lost_counts(corpus):
    write_if, retries = files.write_if, []

    def twice(uri, *others):
        version = write_if(uri, *others)
        if version and uri.endswith("log.json"):
            version = write_if(uri, *others)
            retries.append(version)
        return version

    corpus.write("a.jsonl", A)
    with mock.patch.object(files, "write_if", twice):
        corpus.run()
    assert retries and not any(retries), "each commit must be sent again, and refused"
    assert corpus.published() == ids(A)


def test_the_late_plan_of_a_driver_that_has_lost_a_folder_of_shards_is_refused(corpus):
    shards, late, replace_if = f"{corpus.folder}/shards", [], files.replace_if

    def delayed(uri, content, version):
        if version:
            late.append((uri, content, version))
            raise RecamError("no answer")
        return replace_if(uri, content, version)

    with mock.patch.object(files, "replace_if", delayed):
        assert recam("data", "shard", corpus.write("a.jsonl", A), "--output", shards, "--rows", 10).code == 1
    assert recam("data", "shard", corpus.write("a.jsonl", B), "--output", shards).code == 0
    assert not files.write_if(*late[0]) and not swap.pending_plan(shards)
    assert recam("data", "check", shards, "--json").json["rows"]["read"] == 5


def test_python_and_sql_read_one_whole_publication_at_every_step_of_the_next(local_corpus):
    corpus, seen = local_corpus, set()
    [query] = re.findall(r"```sql\n(SET VARIABLE.*?)```", (ROOT / "docs/reading-results.md").read_text(), re.DOTALL)
    for name in "abc":
        corpus.write(f"{name}.jsonl", rows(name, 5))
    corpus.run()

    def after(change):
        def changing(*arguments):
            change(*arguments)
            in_sql = duckdb.connect().execute(query.replace("s3://corpus/results", corpus.output)).to_arrow_table()
            for table in (in_sql, library.read_predictions(corpus.output, columns=["decided_by"])):
                seen.add((len(table), *set(table["decided_by"].to_pylist())))

        return changing

    with mock.patch.multiple(files, **{name: after(getattr(files, name)) for name in ("duplicate", "delete_all")}):
        corpus.run("--overwrite", model="other")
    assert seen == {(15, "good"), (15, "other")}


def test_later_failures_show_after_a_clock_that_was_a_year_ahead(local_corpus):
    class Ahead(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days=365)

    local_corpus.write("a.jsonl", A)
    with mock.patch("recam.outputs.history.datetime", Ahead):
        for _ in range(6):
            local_corpus.run()
    local_corpus.run(model="other", code=2)
    assert [run["status"] for run in library.status(local_corpus.output)["runs"]] == ["failed", *["done"] * 4]


def test_a_shard_of_many_slices_is_one_file_and_a_large_one_a_few(local_corpus, monkeypatch):
    monkeypatch.setattr("recam.inputs.slices.MAX_SLICE_ROWS", 32)
    local_corpus.write("a.jsonl", rows("a", 512))
    local_corpus.write("b.jsonl", rows("b", 1100))
    local_corpus.run()
    assert len(files.walk(f"{local_corpus.output}/predictions")) == 1 + 3
    assert not files.walk(f"{local_corpus.output}/slices")
    local_corpus.write("b.jsonl", rows("b", 1100) + rows("bad", 3, label=1))
    local_corpus.run("--min-accuracy", 0.5, code=3)
    local_corpus.run("--accept")
    assert [row["row"] for row in local_corpus.predictions()] == [*range(512), *range(1103)]


@pytest.mark.parametrize("command", ["run", "vacuum"])
def test_what_a_killed_writer_left_of_a_file_is_deleted_though_nothing_else_changes(local_corpus, command):
    local_corpus.write("a.jsonl", [{}, *B])
    local_corpus.run()
    drafts = [f"{local_corpus.output}/{place}/.{'0' * 32}.draft" for place in ("data", "predictions", "rejected")]
    for draft in drafts:
        files.write(draft, b"some rows")
    finished = local_corpus.run() if command == "run" else recam("vacuum", local_corpus.output)
    assert finished.code == 0 and not any(map(files.stat, drafts))


@pytest.mark.slow
def test_a_night_opens_as_many_files_after_many_nights_whose_inputs_have_expired(local_corpus):
    corpus, opened = local_corpus, {}
    for night in range(1, 81):
        files.delete(f"{corpus.input}/{night - 1}.jsonl")
        corpus.write(f"{night}.jsonl", [{}, *rows(f"good{night}-", 2), *rows(f"wrong{night}-", 2, label=1)])
        with mock.patch.multiple(
            files, **{name: mock.Mock(wraps=getattr(files, name)) for name in ("read_versioned", "stat")}
        ):
            corpus.run()
            opened[night] = files.read_versioned.call_count + files.stat.call_count
    assert opened[80] <= opened[10] + 5 and len(Log.read(corpus.output).state.pages) <= 3
    page = files.read(f"{corpus.output}/report.html")
    assert recam("report", corpus.output).code == 0
    assert files.read(f"{corpus.output}/report.html").count(b"</li>") == page.count(b"</li>") == 100 + 50
