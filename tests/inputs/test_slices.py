import codecs
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recam.core.errors import ShardError
from recam.inputs import slices
from recam.inputs.readers import json_text
from recam.inputs.slices import SliceReader, cut, read_shard, slice_rows
from recam.storage import files
from tests.formats import compressed, delimited, json_array, json_lines, parquet, saved
from tests.helpers import read_slice_rows

AWKWARD = st.text('"\\,;\t\r\n{}[] é\u2028\x85a', max_size=6)
CODECS = {"": None, ".gz": "gzip", ".zst": "zstd"}


def rows(count, passages=("",)):
    question = {"question": "A @placeholder.", "option_0": "a", "option_1": "b"}
    return [{"id": str(row), "article": f"<{passages[row % len(passages)]}>", **question} for row in range(count)]


@st.composite
def shards(draw):
    """Draw a file's name and content, and the rows that it holds."""
    content = rows(draw(st.integers(0, 300)), draw(st.lists(AWKWARD, min_size=1, max_size=7)))
    kind = draw(st.sampled_from(["jsonl", "json", "csv", "tsv", "parquet"]))
    if kind == "parquet":
        return "a.parquet", parquet(content, draw(st.integers(7, 300))), content
    if kind == "jsonl":
        text = json_lines(content, draw(st.sampled_from(["\n", "\r\n", "\n\n", "\r\n \t\r\n"])))
    elif kind == "json":
        text = json_array(content, draw(st.sampled_from([None, 1])))
    else:
        delimiter = "\t" if kind == "tsv" else draw(st.sampled_from(",;"))
        text = delimited(content, delimiter, lineterminator=draw(st.sampled_from(["\r\n", "\r\n\r\n", "\n\r"])))
    text = draw(st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF8 + b"\r\n", b"\n"])) + text
    text = text if draw(st.booleans()) else text.rstrip()
    suffix = draw(st.sampled_from(list(CODECS)))
    return f"a.{kind}{suffix}", compressed(text, CODECS[suffix]) if suffix else text, content


def read_in_any_order(file, slice_size, random):
    """Return a file's rows as two workers read them, who share its slices and read some a second time."""
    with mock.patch.object(slices, "slice_rows", lambda _: slice_size):
        parts = cut(file)
    order = parts + random.sample(parts, len(parts) // 2)
    if random.random() < 0.5:
        random.shuffle(order)
    workers, read = [SliceReader(), SliceReader()], {}
    for part in order:
        found = read_slice_rows(part, random.choice(workers))
        assert read.setdefault(part.index, found) == found
    return [row for index in range(parts[0].count) for row in read[index]]


@pytest.mark.slow
@settings(max_examples=200)
@given(shards(), st.sampled_from([32, 64, 96, 4096]), st.integers(50, 999), st.randoms(use_true_random=False))
def test_any_cutting_of_any_file_yields_each_row_once(tmp_path_factory, shard, slice_size, chunk, random):
    name, content, expected = shard
    file = saved(tmp_path_factory.getbasetemp(), name, content)
    with mock.patch.object(json_text, "HEAD_BYTES", chunk):
        found = read_in_any_order(file, slice_size, random)
    assert [(row.row, row.id, row.passage) for row in found] == [
        (number, row["id"], row["article"]) for number, row in enumerate(expected)
    ]


@settings(max_examples=150)
@given(
    st.sampled_from([("a.jsonl", json_lines), ("a.json", json_array), ("a.csv", delimited)]),
    st.lists(st.tuples(st.floats(0.05, 1), st.sampled_from(b'"\n\r,{}[]\\\xff\0')), min_size=1, max_size=30),
    st.randoms(use_true_random=False),
)
def test_a_file_with_stray_bytes_has_the_same_rows_however_it_is_cut(tmp_path_factory, kind, strays, random):
    name, write = kind
    content = bytearray(write(rows(100, ["one", "two,\nlines"])))
    for place, stray in strays:
        content.insert(int(place * len(content)), stray)
    file = saved(tmp_path_factory.getbasetemp(), name, bytes(content))
    try:
        whole = list(read_shard(file, None))
    except ShardError:
        with pytest.raises(ShardError):
            cut(file)
    else:
        assert read_in_any_order(file, 32, random) == whole


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines),
        ("a.csv", delimited),
        ("a.jsonl.gz", lambda content: compressed(json_lines(content), "gzip")),
        ("a.parquet", lambda content: parquet(content, 1000)),
    ],
)
def test_a_worker_fetches_a_file_once_for_all_its_slices(folder, name, content, monkeypatch):
    parts = cut(saved(folder, name, content(rows(2000))))
    fetch = mock.Mock(wraps=files._read_range)
    monkeypatch.setattr(files, "_read_range", fetch)
    reader = SliceReader()
    assert len(parts) == 16 and sum(len(read_slice_rows(part, reader)) for part in parts) == 2000
    # Parquet's footer is read for each of the two row groups, and in so small a file is all of it.
    limit = 4 if name == "a.parquet" else 1
    assert sum(call.args[2] for call in fetch.call_args_list) <= limit * parts[0].shard.size


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_shard_that_changes_or_vanishes_under_a_run_is_not_mixed_in(folder, name):
    write = json_lines if name == "a.jsonl" else parquet
    [part] = cut(saved(folder, name, write(rows(1))))
    saved(folder, name, write(rows(2)))
    for _ in range(2):
        with pytest.raises(ShardError, match="changed or vanished"):
            read_slice_rows(part)
        files.delete(part.shard.uri)


@pytest.mark.parametrize(("count", "size"), [(0, 32), (837, 64), (10_000, 640), (100_000_000, 4096)])
def test_slices_grow_with_their_shard(count, size):
    assert slice_rows(count) == size
