"""These tests cover the input's columns that the results keep, and the run that each row names."""

import datetime
import decimal
import uuid
from unittest import mock

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recam.inputs.kept import kept_columns
from recam.storage import files
from tests.formats import delimited, parquet, saved
from tests.helpers import read_rejections, recam
from tests.stand_in import dying, rows

TYPED = {
    "doc_id": pa.array([2**60, 2**60 + 1, 3]),
    "seen_at": pa.array([1, None, 3], pa.timestamp("ns", "Europe/Oslo")),
    "day": pa.array([datetime.date(2026, 3, 1)] * 3),
    "price": pa.array([decimal.Decimal("1.50")] * 3),
    "tags": pa.array([["a"], [], None]),
    "meta": pa.array([{"k": 1}, {"k": 2}, None]),
    "key": pa.array([uuid.UUID(int=7).bytes] * 3, pa.uuid()),
    "nothing": pa.array([None] * 3, pa.int8()),
}


def with_columns(content, **columns):
    return [row | {name: value(number) for name, value in columns.items()} for number, row in enumerate(content)]


def query(corpus, text):
    """Run SQL on the published files, after checking that they all have the same columns."""
    assert len({str(pq.read_schema(file.uri)) for file in files.walk(f"{corpus.output}/predictions")}) == 1
    return duckdb.sql(text.format(f"'{corpus.output}/predictions/*.parquet'")).fetchall()


def test_parquet_columns_keep_their_types_in_predictions_and_shards(local_corpus, tmp_path):
    table = pa.Table.from_pylist([*rows("a", 2), {"id": "bad"}])
    for name, column in {**TYPED, "Source": pa.array(["x", "y", "z"]).dictionary_encode()}.items():
        table = table.append_column(name, column)
    pq.write_table(table, saved(local_corpus.input, "dt=2026-03-01/a.parquet", b"").uri)
    local_corpus.run("--keep-columns", ",".join([*TYPED, "dt"]), "--keep-columns", "source")
    assert recam("data", "shard", local_corpus.input, "--output", tmp_path / "shards").code == 0
    for folder, renamed in ((f"{local_corpus.output}/predictions", "input_source"), (tmp_path / "shards", "Source")):
        stored = pq.read_table(folder)
        assert stored.select(TYPED) == pa.table(TYPED)[:2]
        assert stored.select(["dt", renamed]).to_pydict() == {"dt": ["2026-03-01"] * 2, renamed: ["x", "y"]}
    [rejected] = read_rejections(local_corpus.output)
    assert rejected["source"].endswith("a.parquet") and rejected["input_source"] == "z"
    assert (rejected["doc_id"], rejected["dt"], rejected["day"], rejected["price"]) == (
        3,
        "2026-03-01",
        "2026-03-01",
        "1.50",
    )


def test_another_column_later_runs_no_model_and_keeps_each_rows_run(corpus):
    corpus.write("a.jsonl", with_columns(rows("a", 40), url=lambda n: f"u{n}", n=int))
    first = corpus.run("--json").json["night"]["run"]
    corpus.write("b.jsonl", with_columns(rows("b", 2), url=str))
    second = corpus.run("--keep-columns", "url", "--json").json["night"]
    assert corpus.asked == ["b0", "b1"] and second["added"] == [f"{corpus.input}/b.jsonl"]
    third = corpus.run("--keep-columns", "url,n", "--min-accuracy", 1, "--json").json["night"]
    assert corpus.asked == [] and third["new"]["scored"] == 0 and third["rows"]["reused"] == 42
    expected = [(first, f"u{n}", n) for n in range(40)] + [(second["run"], str(n), None) for n in range(2)]
    assert [(row["run"], row["url"], row["n"]) for row in corpus.predictions()] == expected
    assert not corpus.run("--dry-run", "--json").json["to_read"]["shards"]  # without the flag, they stay
    assert "No input has a column 'ulr'" in corpus.run("--keep-columns", "ulr", code=2).err
    corpus.run("--keep-columns", "")
    assert "url" not in corpus.predictions()[0]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (1, 0.5, [1.0, 0.5]),
        (2**60 + 1, 0.5, [str(2**60 + 1), "0.5"]),
        (1, "x", ["1", "x"]),
        (None, [1], [None, [1]]),
        ({"a": [1]}, [1], ['{"a": [1]}', "[1]"]),
        (2**70, True, [str(2**70), "true"]),
    ],
)
@pytest.mark.parametrize("names", ["ab", "aa"])
def test_a_column_has_one_type_whatever_the_nights_bring(local_corpus, tmp_path, first, second, expected, names):
    written = {name: [] for name in names}
    for prefix, name, value in zip("pq", names, (first, second), strict=True):
        written[name] += [rows(prefix, 1)[0] | {"x": value}]
        local_corpus.write(f"{name}.jsonl", written[name])
        local_corpus.run("--keep-columns", "x", code=None)
    local_corpus.run("--accept")
    assert query(local_corpus, "SELECT x FROM {} ORDER BY id") == [(value,) for value in expected]
    assert recam("data", "shard", local_corpus.input, "--output", tmp_path / "shards", "--rows", 1).code == 0
    assert pq.read_table(tmp_path / "shards")["x"].to_pylist() == expected


def test_vanished_and_held_rows_get_the_columns_too_whenever_a_run_dies(local_corpus):
    corpus = local_corpus
    corpus.write("gone.jsonl", rows("g", 40))
    corpus.write("a.jsonl", with_columns(rows("a", 3), x=int))
    corpus.run()
    files.delete(f"{corpus.input}/gone.jsonl")
    corpus.write("a.jsonl", with_columns(rows("a", 3) + rows("wrong", 2, label=1), x=int))
    corpus.run("--min-accuracy", 0.5, code=3)
    corpus.write("a.jsonl", with_columns(rows("a", 3) + rows("wrong", 2, label=1) + rows("b", 1), x=int))
    for after in range(0, 100, 3):
        with dying(after) as state:
            corpus.run("--keep-columns", "x", code=None)
        if not state.died:
            break
    assert query(corpus, "SELECT count(*), sum(x) FROM {}") == [(44, 8)] and corpus.held() == 2
    corpus.run("--accept")
    assert query(corpus, "SELECT count(*), sum(x) FROM {}") == [(46, 15)]


def test_other_flags_read_the_same_file_again_and_a_forgotten_one_loses_nothing(local_corpus):
    corpus = local_corpus
    content = [{"body": f"b{n}", "question": "A ___.", "options": ["a", "b"], "gold": 1} for n in range(3)]
    saved(corpus.input, "a.csv", delimited(content).rstrip())
    flags = ("--column", "article=body", "--gap", "___")
    assert "No row could be scored" in corpus.run(*flags[:2], code=2).err
    assert "has lost" not in corpus.run(*flags).err and len(corpus.asked) == 3
    corpus.run(*flags, "--column", "label=gold")
    assert corpus.metrics()["subtasks"]["unspecified"]["accuracy"] == 0 and not corpus.asked
    corpus.run(*flags, "--column", "label=gold", "--label-format", "from-1")
    flags += ("--column", "label=gold", "--label-format", "from-1")
    for place in range(0, len(flags), 2):
        refused = corpus.run(*flags[:place], *flags[place + 2 :], code=2)
        assert f"read with {' '.join(flags[place : place + 2])}. Pass that again" in refused.err
    assert corpus.metrics()["subtasks"]["unspecified"]["accuracy"] == 1 and len(corpus.predictions()) == 3


def test_accuracy_and_confidence_by_a_column(corpus):
    saved(corpus.input, "dt=2/a.parquet", parquet(with_columns(rows("a", 60) + rows("b", 20, label=1), n=int)))
    corpus.write("dt=10/b.jsonl", rows("c", 4, label=None))
    corpus.run("--keep-columns", "dt,n")
    by = recam("evaluate", corpus.output, "--by", "dt,n", "--json").json["by"]
    assert [(value, group["rows"], group["accuracy"], group["confidence"]) for value, group in by["dt"].items()] == [
        ("2", 80, 0.75, 0.75),
        ("10", 4, None, 0.75),
    ]
    assert len(by["n"]) == 81 and "(none)" in recam("evaluate", corpus.output, "--by", "n").out
    assert "Their kept columns: " in recam("evaluate", corpus.output, "--by", "url").err
    assert list(recam("evaluate", corpus.output, "--by", "DT", "--json").json["by"]) == ["dt"]


def test_late_labels_are_joined_on_a_kept_column(local_corpus, tmp_path):
    local_corpus.write("a.jsonl", with_columns(rows("a", 4, label=None), doc_id=lambda n: 70 - n))
    local_corpus.run("--keep-columns", "doc_id")
    (tmp_path / "gold.csv").write_text("doc_id,gold\n67,0\n68,0\n69,0\n70,1\n")
    flags = ("--labels", tmp_path / "gold.csv", "--column", "id=doc_id", "--column", "label=gold", "--by", "id")
    by_id = recam("evaluate", local_corpus.output, *flags, "--json").json["by"]["id"]
    assert [group["accuracy"] for group in by_id.values()] == [0, 1, 1, 1]


def test_a_shard_that_would_turn_a_column_into_text_is_named_and_waits(corpus):
    corpus.write("a.jsonl", with_columns(rows("a", 2), x=int))
    corpus.run("--keep-columns", "x")
    corpus.write("b.jsonl", with_columns(rows("b", 1), x=lambda _: "n/a"))
    corpus.write("c.jsonl", with_columns(rows("c", 1), x=int))
    refused = corpus.run(code=3).err
    assert "b.jsonl" in refused and "column 'x' into text" in refused
    assert [row["x"] for row in corpus.predictions()] == [0, 1, 0]
    corpus.run("--accept")
    assert [row["x"] for row in corpus.predictions()] == ["0", "1", "n/a", "0"]
    corpus.rollback()
    corpus.write("b.jsonl", with_columns(rows("b", 1), x=int))
    corpus.run("--accept")
    assert [row["x"] for row in corpus.predictions()] == [0, 1, 0, 0] and not corpus.asked


def test_a_column_that_is_text_from_the_first_night_is_named_and_gets_its_type_back(local_corpus):
    corpus = local_corpus
    corpus.write("a.jsonl", with_columns(rows("a", 2), x=int))
    corpus.write("b.jsonl", with_columns(rows("b", 1), x=lambda _: "oops"))
    assert "the column 'x' several types" in corpus.run("--keep-columns", "x").err
    corpus.write("b.jsonl", with_columns(rows("b", 1), x=int))
    for columns in ("", "x"):
        corpus.run("--keep-columns", columns)
    assert [row["x"] for row in corpus.predictions()] == [0, 1, 0] and not corpus.asked


def test_if_one_file_seems_to_count_from_one_none_without_a_zero_is_published(local_corpus):
    corpus = local_corpus
    corpus.write("ones.jsonl", rows("o", 2, label=1))
    corpus.write("twos.jsonl", rows("t", 2, label=2))
    corpus.write("unlabelled.jsonl", rows("u", 1, label=None))
    for _ in range(2):
        assert corpus.run(code=2).err.count("Do they count from 1?") == 2 and corpus.published() == ["u0"]
    corpus.run("--label-format", "from-1")
    assert [row["label"] for row in corpus.predictions()] == [0, 0, 1, 1, None]


def test_files_that_lack_the_same_columns_get_one_message(local_corpus):
    for number in range(5):
        local_corpus.write(f"{number}.jsonl", [{"body": "Rain."}])
    planned = local_corpus.run("--dry-run", "--json")
    assert planned.json["estimate"]["rows"] == 0 and "Pass --column" in planned.err
    refused = local_corpus.run(code=2).err
    assert refused.count("Pass --column") == 1 and "4 more" in refused and "Mend or remove" not in refused


@pytest.mark.parametrize("failing", ["concat_arrays", "unify_schemas"])
def test_a_lack_of_memory_turns_no_column_into_text(failing):
    cells = [{"count": pa.array([1], kind)} for kind in (pa.int32(), pa.int64())]
    assert kept_columns(cells, [])["count"].type == pa.int64()
    with mock.patch.object(pa, failing, side_effect=pa.ArrowMemoryError), pytest.raises(MemoryError):
        kept_columns(cells, [])
