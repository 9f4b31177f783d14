from random import Random

from recam.storage import files
from tests.helpers import recam
from tests.stand_in import told


def row(label, says, by, top, sure=0.6):
    return told(
        says, label, sure, by, top, question="It is @placeholder\x1b[2J\nRow 9", options=["Red", "blue"], subtask=1
    )


ROWS = [
    row(0, 0, "top5", ("red", "pink")),
    row(0, 1, "top5", ("blue", "teal"), 0.75),
    row(1, 0, "classifier", ("pink",), 0.9),
    row(1, None, None, ("pink",)),
    row(None, 1, "top5", ("blue",), 0.99),
]


def test_coverage_branches_and_the_surest_mistakes(folder, scored):
    assert "holds no finished run" in recam("analyze", f"{folder}/out").err
    results = scored(folder, {"a.jsonl": ROWS[:2], "b.jsonl": ROWS[2:]})
    analysis = recam("analyze", results, "--json").json
    subtask = analysis["subtasks"]["1"]
    assert (subtask["rows"], subtask["top5_coverage"], subtask["accuracy"]) == (5, 0.6, 0.25)
    assert subtask["calibration_error"] == round((0.4 + 0.75 + 0.9) / 3, 4)
    branches = {name: (branch["rows"], branch["accuracy"]) for name, branch in subtask["branches"].items()}
    assert branches == {"top5": (3, 0.5), "classifier": (1, 0), "abstained": (1, 0)}
    assert [row["decided_by"] for row in analysis["mistakes"]] == ["classifier", "top5", None]
    assert recam("analyze", results, "--show", 0, "--json").json == {**analysis, "mistakes": []}
    out = recam("analyze", results, "--show", 2).out
    assert "Right: Red. Answered: blue (75%, by top5). The model preferred: blue, teal." in out
    assert "Answered: none" not in out and "\x1b" not in out and "\nRow 9" not in out


def test_the_surest_mistakes_are_found_without_opening_every_file(tmp_path, scored, monkeypatch):
    random = Random(0)
    sureness = [random.randrange(512, 1024) / 1024 for _ in range(500)]
    rows = [told(index % 2, 0, sure) for index, sure in enumerate(sureness)]
    results = scored(tmp_path, {f"{start}.jsonl": rows[start : start + 32] for start in range(0, 500, 32)})
    opened, read = [], files.read_versioned
    monkeypatch.setattr(files, "read_versioned", lambda uri: opened.append(uri) or read(uri))
    mistakes = recam("analyze", results, "--show", 5, "--json").json["mistakes"]
    assert [row["confidence"] for row in mistakes] == sorted(sureness[1::2], reverse=True)[:5]
    assert len([uri for uri in opened if uri.endswith(".parquet")]) == 5
