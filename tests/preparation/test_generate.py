import csv
import json

import pyarrow.parquet as pq
import pytest

from recam.cluster import connection
from recam.core.records import GAP
from recam.storage import files
from tests.helpers import arrow_location, questions, recam, write_rows
from tests.tiny import SAMPLE

ROWS = questions()

pytestmark = pytest.mark.usefixtures("local_ray")


def test_each_passage_gives_a_question_or_a_reason_and_a_rerun_does_what_is_missing(
    bert, tmp_path, bucket, monkeypatch
):
    (tmp_path / "in").mkdir()
    with (tmp_path / "in/summarized.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [(row.text.replace(GAP, row.options[row.label]), row.passage) for row in ROWS[:40]]
        csv.writer(file, delimiter=";").writerows([("Summary", "Passage"), *rows])
    write_rows(
        tmp_path / "in/plain.jsonl",
        [{"article": row.passage} for row in ROWS[40:]] + [{"text": "No passage."}, {"article": ROWS[41].passage}],
    )
    output, dev = f"{bucket}/out", write_rows(tmp_path / "dev.jsonl", [SAMPLE[0], SAMPLE[40]])
    command = ("data", "generate", tmp_path / "in", "--dev", dev, "--output", output, "--preset", "small", "--json")
    result = recam(*command).json

    filesystem, path = arrow_location(output)
    made = pq.read_table(path, filesystem=filesystem).to_pylist()
    unused = [
        json.loads(line) for file in files.walk(f"{output}/.rejected") for line in files.read(file.uri).splitlines()
    ]
    places = {(row["original_source"], row["original_row"]) for row in made}
    assert len(places | {(row["source"], row["row"]) for row in unused}) == len(made) + len(unused) == 50
    assert result["passages"] == {"read": 50, "used": len(made), "unused": len(unused)} and len(made) > 40
    assert [row["row"] for row in unused if "--dev" in row["reason"]] == [0, 0]
    assert [row["row"] for row in unused if "an earlier passage" in row["reason"]] == [9]
    assert len(result["examples"]) == 3 and {example["question"] for example in result["examples"]} < {
        row["question"] for row in made
    }
    assert all(row["generated"] and row["id"].startswith("generated-") for row in made)
    assert recam("data", "check", output, "--json").json["rows"]["labelled"] == result["questions"] == len(made)

    with monkeypatch.context() as patch:
        patch.delattr(connection, "connected")
        assert recam(*command).json == result
        assert "other inputs or settings" in recam(*command, "--seed", 1).err
        (tmp_path / "in/plain.jsonl").unlink()
        assert "other inputs or settings" in recam(*command).err
        kept = [row for row in made if row["original_source"].endswith(".csv")]
        assert recam(*command, "--overwrite").json["passages"] == {
            "read": 40,
            "used": len(kept),
            "unused": 40 - len(kept),
        }
        assert pq.read_table(path, filesystem=filesystem).to_pylist() == kept

    write_rows(tmp_path / "in/summarized.csv", [])
    failed = recam(*command, "--overwrite", "--model", bert)
    assert failed.code == 2 and "No passage gave a question" in failed.err
    assert pq.read_table(path, filesystem=filesystem).to_pylist() == kept and files.stat(f"{output}/_SUCCESS")
