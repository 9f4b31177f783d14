"""Arrow files, saved datasets, nested fields and files without an extension."""

import gzip
import json
import logging

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from recam.core.errors import ShardError, UsageError
from recam.core.formats import RowFormat
from recam.inference.tables import usable_questions
from recam.inputs.columns import Columns
from recam.inputs.shards import list_shards
from recam.inputs.slices import cut, read_shard, read_shards
from recam.storage import files
from tests.helpers import read_slice_rows, recam, write_rows
from tests.stand_in import ids, rows

ROWS = rows("a", 100)
TABLE = pa.Table.from_pylist(ROWS)


def ipc(opener, table=TABLE):
    with opener(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, 37)
    return sink.getvalue().to_pybytes()


def written(write, table=TABLE):
    write(table, sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def read(location, **form):
    form = RowFormat(**form)
    return list(read_shards(list_shards([str(location)], form=form), None, form))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.arrow", ipc(pa.ipc.new_file)),
        ("a.arrow", ipc(pa.ipc.new_stream)),
        ("a.Feather", written(pa.feather.write_feather)),
    ],
    ids=["file", "stream", "feather"],
)
def test_each_slice_of_an_arrow_file_can_be_read_alone(folder, name, content):
    files.write(f"{folder}/{name}", content)
    [shard] = list_shards([folder])
    assert [row.id for part in cut(shard) for row in read_slice_rows(part)] == [row["id"] for row in ROWS]


@pytest.mark.parametrize("opener", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_cut_or_damaged_arrow_file_is_unreadable(tmp_path, opener):
    whole = ipc(opener)
    offsets = whole.index(b"".join(number.to_bytes(4, "little") for number in (0, 2, 4)))
    for content in (whole[: len(whole) // 2], b"", whole[: offsets + 4] + b"\xff\xff\xff\x7f" + whole[offsets + 8 :]):
        (tmp_path / "a.arrow").write_bytes(content)
        with pytest.raises(ShardError, match="damaged, or is no Arrow"):
            read(tmp_path)


def test_a_saved_dataset_is_its_listed_files_without_its_caches(folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("recam"), "propagate", True)
    for split, split_rows in (("train", ROWS[:60]), ("test", ROWS[60:])):
        for name in ("data-00000-of-00001.arrow", "cache-1a2b.arrow"):
            files.write(f"{folder}/{split}/{name}", ipc(pa.ipc.new_stream, pa.Table.from_pylist(split_rows)))
        files.write(f"{folder}/{split}/state.json", b'{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
        files.write(f"{folder}/{split}/dataset_info.json", b"{}")
    files.write(f"{folder}/dataset_dict.json", b'{"splits": ["train", "test"]}')
    assert sorted(row.id for row in read(folder)) == ids(ROWS)
    assert len(read(f"{folder}/test")) == 40 and not caplog.text


def test_another_state_file_is_a_shard_like_any_other(tmp_path):
    write_rows(tmp_path / "state.json", ROWS)
    assert len(read(tmp_path)) == 100


@pytest.mark.parametrize(
    ("name", "file_type", "content"),
    [
        ("20260301_00042", "parquet", written(pq.write_table)),
        ("0_0.gz", "jsonl", gzip.compress(json.dumps(ROWS).encode())),
    ],
    ids=["parquet", "gzip"],
)
def test_a_flag_names_the_type_of_files_without_an_extension(local_corpus, name, file_type, content):
    corpus = local_corpus
    files.write(f"{corpus.input}/{name}", content)
    assert "--file-type" in corpus.run(code=2).err
    corpus.write("more.json", more := rows("b", 3))
    corpus.run("--file-type", file_type)
    assert corpus.published() == ids(ROWS, more)
    assert f"--file-type {file_type}" in corpus.run(code=2).err


NESTED = {
    "data": {"body": "It rained.", "question": {"stem": "A @placeholder day."}, "meta": {"site": "x"}},
    "choices": [{"text": "dry", "label": "A"}, {"text": "wet", "label": "B"}],
    "annotations": [{"result": ["wet"]}],
}
COLUMNS = {
    "article": ("data.body",),
    "question": ("Data.Question.stem",),
    "options": ("choices.text",),
    "label": ("annotations.0.result.0",),
}
EXPECTED = ("It rained.", "A @placeholder day.", ("dry", "wet"), 1)


def fields(row):
    return row.passage, row.text, row.options, row.label


@pytest.mark.parametrize("keep_columns", [("data.meta.site",), ("*",)])
@pytest.mark.parametrize("name", ["a.json", "a.parquet", "a.arrow"])
def test_columns_reach_into_nested_fields(tmp_path, name, keep_columns):
    nested = [NESTED, NESTED | {"annotations": []}, NESTED | {"data": None}]
    table = pa.Table.from_pylist(nested)
    contents = {"a.json": json.dumps(nested).encode(), "a.parquet": written(pq.write_table, table)}
    (tmp_path / name).write_bytes(contents.get(name) or ipc(pa.ipc.new_file, table))
    whole, unlabelled, rejected = read(tmp_path, column=COLUMNS, keep_columns=keep_columns)
    assert (fields(whole), fields(unlabelled)) == (EXPECTED, (*EXPECTED[:3], None))
    assert rejected.reason == "'question' is missing"
    if "*" in keep_columns:
        assert whole.kept.keys() >= NESTED.keys()
    else:
        assert whole.kept == {"data.meta.site": "x"}


def test_a_slip_in_a_nested_name_is_named(tmp_path):
    pq.write_table(pa.Table.from_pylist([NESTED]), tmp_path / "a.parquet")
    with pytest.raises(ShardError, match=r"none for article \('data\.bdy'\)"):
        read(tmp_path, column=COLUMNS | {"article": ("data.bdy",)})
    with pytest.raises(UsageError, match=r"No input has a column 'annotations\.0\.gold'"):
        read(tmp_path, column=COLUMNS | {"label": ("annotations.0.gold",)})


def test_rows_in_memory_may_be_nested_or_have_dots_in_their_names():
    table = pa.Table.from_pylist([NESTED])
    for given in ([NESTED], table, table.to_pandas(), pd.json_normalize([NESTED])):
        assert list(map(fields, usable_questions(given, None, RowFormat(column=COLUMNS)))) == [EXPECTED]


def test_too_long_a_window_of_zstd_is_named(tmp_path):
    # A frame that asks for a window of 2 GiB, with one raw block.
    (tmp_path / "a.jsonl.zst").write_bytes(bytes.fromhex("28b52ffd 00 a8 190000") + b"{}\n")
    with pytest.raises(ShardError, match="zstd --long"):
        list(read_shard(files.stat(str(tmp_path / "a.jsonl.zst")), None, Columns()))


@pytest.mark.parametrize("command", ["score", "check"])
def test_one_fault_of_many_files_is_said_once(local_corpus, command):
    for number in range(30):
        local_corpus.write(f"{number}.jsonl", [{"body": "Rain."}])
    finished = local_corpus.run(code=2) if command == "score" else recam("data", "check", local_corpus.input)
    assert (finished.out + finished.err).count("none for article") == 1 and "29 more" in finished.out + finished.err
