from zipfile import ZipFile

import pytest

from recam.storage import files
from tests.helpers import read_json, recam
from tests.stand_in import told

# The answers are 0, 1, 1 and 0, with a rejected row before the last two.
SHARDS = {
    "Task_1_b.jsonl": [{}, told(1, None, id="y"), told(0, None, id="z")],
    "Task_1_a.jsonl": [told(0, 1, id="007"), told(1, 0, id="7")],
}


def evaluated(results, name, text):
    path = f"{results}/../{name}"
    files.write(files.normalize(path), text.encode())
    return recam("evaluate", results, "--labels", path, "--json")


def test_it_gives_the_stored_metrics_from_the_rows_alone(folder, scored):
    results = scored(
        folder, {"Task_1.jsonl": [told(index % 3 % 2) for index in range(90)], "Task_2.jsonl": [{}, told(None)]}
    )
    stored = read_json(f"{results}/metrics.json")
    assert stored["subtasks"]["1"]["correct"] == 60
    files.write(f"{results}/metrics.json", files.read(f"{results}/metrics.json").replace(b": 60,", b": 61,"))
    assert recam("evaluate", results, "--json").json == stored


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("subtask1.csv", "0,0\n1,1\n2,0\n3,1\n4,1\n"),
        ("gold.csv", "\ufeff\r\n4;1\r\n3;1\r\n1;1\r\n0;0"),
        ("gold.tsv", "Label \tRow\n0\t0\n1.0\t1\n1\t3\n1\t4\n"),
        ("subtask1.csv", "id,label\nz,1\n007,0\n7,1\ny,1\n"),
        ("subtask1.csv", "Labels for task 1\nindex,gold\n0;0\n1\t1\n3,1\n4,1\n"),
        ("gold.csv", "sep=,\nMy labels,,\nrow,option,\n0,0\n1,1\n2,\n3,1\n4,1\n"),
        ("gold.csv", 'label\n0\n1\n""\n1\n1\n'),
        ("gold.jsonl", '{"label": 0}\n{"label": 1}\n{"label": NaN}\n{"label": 1}\n{"label": 1}'),
        ("copy.csv", "id,question,label\n,A,0\n,B,1\n,C,\n,D,1\n,E,1\n"),
        ("gold.csv", "label\n0\n1\n0\n1\n1\n"),
        ("gold.CSV", 'ID,note,label\nz,"a, b",1\n007,,0\n7,,1\ny,,1\nrejected,,0\n'),
        ("gold.csv", "subtask,id,label\n1,z,1\n1.0,007,0\n1,7,1\n1,y,1\n2,y,0\n"),
        (
            "gold.jsonl",
            '{"id": "007", "label": 0}\n\n{"id": 7, "label": 1}\n{"id": "y", "label": "1"}\n{"id": "z", "label": 1}',
        ),
        ("Task_1_gold.jsonl", '{"label": 0}\n{"label": 1}\n{"label": null}\n{"label": 1}\n{"label": 1}\n'),
        ("gold.csv", "source,row,label\nIN_a.jsonl,0,0\nIN_a.jsonl,1,1\nIN_b.jsonl,1,1\nIN_b.jsonl,2,1\n"),
    ],
)
def test_separate_labels_replace_the_rows_own_however_they_name_the_rows(tmp_path, scored, name, text):
    results = scored(tmp_path, SHARDS)
    subtask = evaluated(results, name, text.replace("IN", f"{tmp_path}/in/Task_1")).json["subtasks"]["1"]
    assert (subtask["labelled"], subtask["correct"]) == (4, 3)
    assert read_json(f"{results}/metrics.json")["subtasks"]["1"]["correct"] == 0


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("gold.csv", "1,0\n2,1\n3,0\n4,1\n5,1\n", "rows count from 0"),
        ("gold.csv", "id,label\nq,0\nr,0\n", "2 labels"),
        ("gold.csv", "0,2\n", "not an option's number, 0 to 1"),
        ("gold.csv", "0,0\n0,1\n", "a second label"),
        ("gold.csv", "id,gold\ny,1\n", "has no 'label'"),
        ("gold.csv", "id,label\ny,q\n", "'q' is not an option's number"),
        ("gold.csv", "", "has no label"),
        ("subtask2.csv", "0,0\n", "has no label for the run's subtasks: 1"),
        ("gold.jsonl", '{"label": 0}\n[1]\n', "Line 2"),
        ("gold.jsonl", '{"label": 0}\n{"id": "y", "label": 0}\n', "by its id"),
        ("gold.csv", ",label\n1,0\n0,0\n", "Call that field 'row' or 'id'"),
        ("gold.csv", "label\n0\n\n0\n1\n1\n", "no line for row 4"),
        ("gold.jsonl", '{"id": "y", "gold": 0}', "has no label"),
        ("gold.jsonl", '{"id": "\\ud83d", "label": 0}\n{"id": "q", "label": 0}', "No scored row fits"),
        ("gold.jsonl", '{"row": 0, "label": 1, "option": 0}', "a field twice"),
        ("gold.xlsx", "0,0", "Give a .csv"),
    ],
)
def test_labels_that_do_not_fit_are_refused_with_the_cause(tmp_path, scored, name, text, message):
    refused = evaluated(scored(tmp_path, SHARDS), name, text)
    assert refused.code == 2 and '"subtasks"' not in refused.out and message in refused.err


def test_labels_must_tell_two_subtasks_apart(tmp_path, scored):
    results = scored(
        tmp_path, {"rows.jsonl": [told(0, subtask=1, id=0), told(1, subtask=2, id=0), told(1, subtask=1, id=1)]}
    )
    assert "does not say its subtask" in evaluated(results, "gold.csv", "0,0\n").err
    assert "not one row's alone" in evaluated(results, "gold.csv", "id,label\n0,0\n").err
    copy = "subtask,question,label\n1,A,0\n2,B,1\n1,C,1\n"
    assert [figures["correct"] for figures in evaluated(results, "copy.csv", copy).json["subtasks"].values()] == [2, 1]
    with ZipFile(tmp_path / "gold.zip", "w") as archive:
        archive.writestr("subtask1.csv", "0,0\n1,1\n")
    finished = recam("evaluate", results, "--labels", tmp_path / "gold.zip", "--json")
    assert [(figures["labelled"], figures["correct"]) for figures in finished.json["subtasks"].values()] == [
        (2, 2),
        (0, 0),
    ]
    assert "1 scored rows have no label" in finished.err


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("doc,label,gold\nx,7,a\ny,7,b\nz,7,-1\n", "--column id=doc --column label=gold"),
        ("id,label\nx,1\ny,2\nz,NA\n", "--label-format from-1"),
    ],
)
def test_labels_may_have_other_names_and_forms(tmp_path, scored, content, flags):
    results = scored(tmp_path, {"a.jsonl": [told(id=name) for name in "xyz"]})
    (tmp_path / "labels.csv").write_text(content)
    metrics = recam("evaluate", results, "--labels", tmp_path / "labels.csv", *flags.split(), "--json").json
    assert [metrics["subtasks"]["unspecified"][count] for count in ("labelled", "correct")] == [2, 1]
