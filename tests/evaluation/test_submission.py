from io import BytesIO
from zipfile import ZipFile

import pytest

from recam.storage import files
from tests.helpers import recam
from tests.stand_in import told


def contents(uri):
    archive = ZipFile(BytesIO(files.read(uri)))
    return {name: archive.read(name).decode() for name in archive.namelist()}


def test_rows_are_numbered_through_each_subtasks_shards_in_name_order(folder, scored):
    says = [number**2 % 7 % 2 for number in range(150)]
    rows = [told(answer, None, subtask=1, id="same") for answer in says]
    shards = {"c.jsonl": rows[100:], "a.jsonl": [told(1, subtask=2), *rows[:100]], "b.jsonl": [told(0, subtask=2)]}
    results = scored(folder, shards)
    assert "subtask1.csv with 150 rows" in recam("submission", results, "--output", f"{folder}/answers.zip").out
    expected = "".join(f"{number},{answer}\n" for number, answer in enumerate(says))
    assert contents(f"{folder}/answers.zip") == {"subtask1.csv": expected, "subtask2.csv": "0,1\n1,0\n"}
    as_labels = recam("evaluate", results, "--labels", f"{folder}/answers.zip", "--json").json
    assert [figures["correct"] for figures in as_labels["subtasks"].values()] == [150, 2]


def test_rows_without_a_subtask_are_given_one(tmp_path, scored):
    results = scored(tmp_path, {"rows.jsonl": [told(1)]})
    assert recam("submission", results, "--output", tmp_path / "a.zip", "--subtask", 2).code == 0
    assert contents(f"{tmp_path}/a.zip") == {"subtask2.csv": "0,1\n"}


@pytest.mark.parametrize(
    ("shards", "code", "message"),
    [
        ({"Task_1.jsonl": [told(), told(None)]}, 0, "abstained on 1 row, such as row 1"),
        ({"Task_1.jsonl": [told(), {}]}, 0, "1 row was rejected"),
        ({"Task_1.jsonl": [told()], "Task_1.parquet": [told()]}, 2, "Task_1.parquet could not be read"),
        ({"rows.jsonl": [told()]}, 0, "--subtask 1"),
        ({"rows.jsonl": [told(subtask="../x")]}, 0, "number their subtasks"),
    ],
)
def test_a_run_that_lacks_an_answer_is_refused_and_the_earlier_zip_stays(tmp_path, scored, shards, code, message):
    (tmp_path / "answers.zip").write_text("earlier")
    refused = recam("submission", scored(tmp_path, shards, code=code), "--output", tmp_path / "answers.zip")
    assert refused.code == 2 and message in refused.err
    assert (tmp_path / "answers.zip").read_text() == "earlier"


def test_a_deleted_file_is_noticed(tmp_path, scored):
    results = scored(tmp_path, {"Task_1.jsonl": [told()] * 40})
    next(tmp_path.glob("out/data/*.parquet")).unlink()
    assert "is damaged or lost" in recam("submission", results, "--output", tmp_path / "a.zip").err
    assert not (tmp_path / "a.zip").exists()


def test_a_renamed_or_replaced_shard_is_not_submitted_twice(tmp_path, scored):
    scored(tmp_path, {"Task_1_old.jsonl": [told()]})
    (tmp_path / "in/Task_1_old.jsonl").rename(tmp_path / "in/Task_1.jsonl")
    command = ("submission", scored(tmp_path, {}), "--output", tmp_path / "a.zip")
    assert recam(*command, "--json").json["files"] == {"subtask1.csv": 1}
    (tmp_path / "in/Task_1.jsonl").unlink()
    scored(tmp_path, {"Task_1_new.jsonl": [told(1)]})
    assert "or with --prune" in recam(*command).err
    scored(tmp_path, {}, "--prune")
    assert recam(*command, "--json").json["files"] == {"subtask1.csv": 1}
