import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recam.errors import RecamError
from recam.records import Rejection
from recam.store import files
from recam.store.rows import MAX_ROW_BYTES
from recam.store.slices import cut, read_shard, read_slice, slice_rows


def line(number, passage="One\u2028two\x85é"):
    row = {"id": number, "article": passage, "question": "A @placeholder.", "options": ["a", "b"]}
    return json.dumps(row, ensure_ascii=False).encode()


def shard(folder, content):
    files.write(f"{folder}/shard.jsonl", content)
    return files.stat(f"{folder}/shard.jsonl")


def sliced(file):
    return [row for part in cut(file) for row in read_slice(part, None)]


@given(
    count=st.integers(0, 600),
    endings=st.lists(st.sampled_from([b"\n", b"\r\n", b"\n\n", b"\r\n \t\r\n"]), min_size=1, max_size=7),
    opening=st.sampled_from([b"", b"\xef\xbb\xbf", b"\xef\xbb\xbf\r\n", b"\n"]),
    final_newline=st.booleans(),
)
def test_slices_yield_each_row_once(tmp_path_factory, count, endings, opening, final_newline):
    content = opening + b"".join(line(number) + endings[number % len(endings)] for number in range(count))
    file = shard(tmp_path_factory.getbasetemp(), content if final_newline else content.rstrip())
    rows = sliced(file)
    assert [(row.row, row.id) for row in rows] == [(number, str(number)) for number in range(count)]
    assert rows == read_shard(file, None)


def test_a_row_past_the_limit_spares_its_neighbours(folder):
    fitting = line(2, "x" * (MAX_ROW_BYTES - len(line(2, ""))))
    rows = sliced(shard(folder, b"\r\n".join([line(0), line(1, "x" * 9 * MAX_ROW_BYTES), fitting, fitting + b" "])))
    assert [isinstance(row, Rejection) for row in rows] == [False, True, False, True]
    assert "1 MiB" in rows[1].reason


def test_a_shard_that_changes_under_a_run_is_an_error(folder):
    [part] = cut(shard(folder, line(0)))
    shard(folder, line(1000))
    with pytest.raises(RecamError, match="changed while"):
        read_slice(part, None)


@pytest.mark.parametrize(("rows", "size"), [(0, 32), (837, 64), (10_000, 640), (100_000_000, 4096)])
def test_slices_grow_with_their_shard(rows, size):
    assert slice_rows(rows) == size
