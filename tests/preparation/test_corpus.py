import itertools
import json
from dataclasses import replace

import pytest

from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shard
from recam.storage import files
from tests.formats import delimited, parquet, saved
from tests.helpers import colour_rows, recam, write_rows
from tests.stand_in import dying

pytestmark = pytest.mark.slow


@pytest.fixture
def corpus(folder):
    write_rows(f"{folder}/in/Task_1.jsonl", [*colour_rows(20), {"question": "\x1b[2J"}])
    saved(folder, "in/b.csv", delimited([{**row, "label": None, "id": "007"} for row in colour_rows(5)]))
    return folder


def usable(location):
    rows = (row for shard in list_shards([location]) for row in read_shard(shard, None))
    return [replace(row, source="", row=0) for row in rows if hasattr(row, "options")]


def test_check_names_every_fault_and_exits_with_2(corpus):
    saved(corpus, "in/c.parquet", b"no")
    saved(corpus, "in/notes.txt", b"")
    checked = recam("data", "check", f"{corpus}/in")
    assert checked.code == 2 and "notes.txt" in checked.err
    assert f"Row 20 of {corpus}/in/Task_1.jsonl: the row has 0 options" in checked.out
    assert "c.parquet cannot be read" in checked.out
    report = json.loads(recam("data", "check", f"{corpus}/in", "--json", "--show", 0).out)
    assert report["rows"] == {"read": 26, "usable": 25, "labelled": 20, "rejected": 1} and not report["rejections"]
    assert recam("data", "check", f"{corpus}/in/b.csv", "--json").json["files"][0]["subtasks"] == {"unspecified": 5}


def test_check_finds_a_slip_in_the_columns_to_keep(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{**row, "desk": "news"} for row in colour_rows(2)])
    assert recam("data", "check", rows, "--keep-columns", "desk").code == 0
    assert "No input has a column 'dsek'" in recam("data", "check", rows, "--keep-columns", "dsek").err


def test_shards_are_even_and_hold_the_same_questions(corpus):
    result = recam("data", "shard", f"{corpus}/in", "--output", f"{corpus}/even", "--rows", 10, "--json").json
    assert result["rows"] == {"read": 26, "written": 25, "rejected": 1}
    assert [len(list(read_shard(shard, None))) for shard in list_shards([f"{corpus}/even"])] == [9, 8, 8]
    assert usable(f"{corpus}/even") == usable(f"{corpus}/in")
    assert json.loads(files.read(f"{corpus}/even/.rejected.jsonl"))["row"] == 20


def test_sharding_replaces_nothing_unasked_and_never_its_input(corpus):
    command = ["data", "shard", f"{corpus}/in", "--output", f"{corpus}/even"]
    recam(*command, "--rows", 10)
    assert "holds files already" in recam(*command).err
    own_input = recam("data", "shard", f"{corpus}/even/part-00000.parquet", *command[3:], "--overwrite")
    assert own_input.code == 2 and "holds an input" in own_input.err
    assert recam(*command, "--overwrite").code == 0 and len(list_shards([f"{corpus}/even"])) == 1
    saved(corpus, "in/c.parquet", b"no")
    assert recam(*command, "--overwrite").code == 2 and len(usable(f"{corpus}/even")) == 25


def test_sharding_leaves_alone_what_it_would_not_read_or_has_not_written(corpus):
    recam("data", "shard", f"{corpus}/in/b.csv", "--output", f"{corpus}/in/big")
    users_shard = saved(corpus, "theirs/part-00007.parquet", parquet(colour_rows(3)))
    before = files.walk(corpus)
    for output, cause in ((f"{corpus}/in/big", "holds an input"), (f"{corpus}/theirs", users_shard.uri)):
        refused = recam("data", "shard", f"{corpus}/in", "--output", output, "--overwrite")
        assert refused.code == 2 and cause in refused.err
    assert files.walk(corpus) == before


def test_the_old_shards_stay_until_the_new_are_whole_and_a_rollback_brings_them_back(tmp_path):
    old, new = (write_rows(tmp_path / f"{count}.jsonl", [{}, *colour_rows(count, count)]) for count in (12, 7))
    output = f"{tmp_path}/even"
    for changes in itertools.count():
        assert recam("data", "shard", old, "--output", output, "--rows", 4, "--overwrite").code == 0
        with dying(changes) as process:
            recam("data", "shard", new, "--output", output, "--rows", 4, "--overwrite")
        assert usable(output) in (usable(old), usable(new))
        if not process.died:
            break
    assert changes > 8 and usable(output) == usable(new)
    assert recam("rollback", output).code == 0
    assert usable(output) == usable(old) and old in (tmp_path / "even/.rejected.jsonl").read_text()
    assert (tmp_path / "even/_SUCCESS").exists()


@pytest.mark.parametrize("name", ["system/model.safetensors", "results/metrics.json", "sample/dev.jsonl"])
def test_the_demo_replaces_no_file_of_the_users(tmp_path, name):
    users_file = saved(tmp_path, name, b"mine")
    refused = recam("demo", "--output", tmp_path)
    assert refused.code == 2 and users_file.uri in refused.err and files.walk(str(tmp_path)) == [users_file]


@pytest.mark.parametrize("name", ["scale.json", "scale.png"])
def test_nor_does_an_experiment(tmp_path, name):
    users_file = saved(tmp_path, name, b'{"mine": true}')
    refused = recam("scale", "--simulate", 100, "--workers", 1, "--output", tmp_path, "--overwrite")
    assert refused.code == 2 and users_file.uri in refused.err and files.walk(str(tmp_path)) == [users_file]


def test_shards_go_neither_below_their_input_nor_among_another_commands_output(local_corpus):
    local_corpus.write("a.jsonl", colour_rows(3))
    local_corpus.run()
    for output, cause in ((f"{local_corpus.input}/big", "lies in the input"), (local_corpus.output, "another command")):
        refused = recam("data", "shard", local_corpus.input, "--output", output, "--overwrite")
        assert refused.code == 2 and cause in refused.err and not files.matching(output, "part-.*")


def test_check_takes_passages_with_or_without_summaries(tmp_path):
    rows = [{"body": "The ferry is late.", "lead": "Late."}, {"body": "It rains."}, {"body": " ", "lead": "Nothing."}]
    command = ("data", "check", write_rows(tmp_path / "news.jsonl", rows), "--json", "--column", "article=body")
    checked = recam(*command, "--passages", "--column", "summary=lead")
    assert checked.code == 2
    assert json.loads(checked.out)["rows"] == {"read": 3, "usable": 2, "labelled": 1, "rejected": 1}
    assert "question" in json.loads(recam(*command).out)["files"][0]["unreadable"]
    refused = recam(*command, "--passages", "--gap", "___")
    assert refused.code == 2 and "Leave out --gap" in refused.err
