from recam.records import GAP, Answer, Question
from recam.store.documents import write_document
from recam.store.predictions import write_slice
from tests.helpers import recam


def answered(row, label, prediction, branch, top_words, confidence=0.6):
    question = Question("", f"Row {row} is {GAP}\x1b[2J", ("Red", "blue"), label, "1", "rows.jsonl", row)
    probabilities = (confidence, 1 - confidence)[:: -1 if prediction else 1]
    return question, Answer(prediction, probabilities, branch, False, None, top_words)


def test_coverage_branches_and_the_surest_mistakes(folder):
    rows = [
        answered(0, 0, 0, "top5", ("red", "pink")),
        answered(1, 0, 1, "top5", ("blue", "teal"), 0.75),
        answered(2, 1, 0, "classifier", ("pink",), 0.9),
        answered(3, 1, None, None, ("pink",)),
        answered(4, None, 1, "top5", ("blue",), 0.99),
    ]
    write_slice(f"{folder}/predictions/a.parquet", "rows.jsonl", rows[:2], [])
    write_slice(f"{folder}/predictions/b.parquet", "rows.jsonl", rows[2:], [])
    assert "holds no finished run" in recam("analyze", folder).err
    write_document(f"{folder}/metrics.json", {"format_version": 1})

    analysis = recam("analyze", folder, "--json").json
    subtask = analysis["subtasks"]["1"]
    assert (subtask["rows"], subtask["top5_coverage"], subtask["accuracy"]) == (5, 0.6, 0.25)
    assert subtask["calibration_error"] == round((0.4 + 0.75 + 0.9) / 3, 4)
    branches = {name: (branch["rows"], branch["accuracy"]) for name, branch in subtask["branches"].items()}
    assert branches == {"top5": (3, 0.5), "classifier": (1, 0), "abstained": (1, 0)}
    assert [row["row"] for row in analysis["mistakes"]] == [2, 1, 3]
    assert recam("analyze", folder, "--show", 0, "--json").json == {**analysis, "mistakes": []}
    out = recam("analyze", folder, "--show", 2).out
    assert "Right: Red. Answered: blue (75%, by top5). The model preferred: blue, teal." in out
    assert "Row 3" not in out and "\x1b" not in out
