import json

import pytest

from recam.core.errors import ShardError
from recam.core.records import Passage
from recam.inputs.columns import Columns
from recam.inputs.slices import SliceReader, cut
from tests.formats import delimited, json_array, json_lines, parquet, saved

TEXTS = ["The council, led by Ann; met.", "It rained."]
ROWS = [
    {"Passage": TEXTS[0], "summary": "They met.", "question": 7},
    {"Passage": TEXTS[1], "summary": None, "question": 8},
]


def read(tmp_path, name, content):
    parts = cut(saved(tmp_path, name, content), Columns(kind="passages and summaries"))
    return [row for part in parts for piece in SliceReader().read_passages(part) for row in piece]


@pytest.mark.parametrize(
    ("name", "write"), [("a.jsonl", json_lines), ("a.json", json_array), ("a.csv", delimited), ("a.parquet", parquet)]
)
def test_every_format_gives_the_passages_and_their_summaries(tmp_path, name, write):
    rows = read(tmp_path, name, write(ROWS))
    assert [(row.text, row.summary, row.id) for row in rows] == [(TEXTS[0], "They met.", "0"), (TEXTS[1], "", "1")]


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_lone_column_keeps_its_commas_and_semicolons(tmp_path, name, quote):
    content = "article\r\n" + "".join(f"{quote}{text}{quote}\r\n" for text in TEXTS)
    assert [row.text for row in read(tmp_path, name, content.encode("utf-8-sig"))] == TEXTS


def test_stray_quotes_join_no_rows_and_a_quoted_line_break_splits_none(tmp_path):
    rows = read(tmp_path, "a.tsv", b'id\tarticle\n1\t"No, he said.\n2\tSecond.\n3\tShe said no."\n')
    assert [row.id for row in rows] == ["1", "2", "3"]
    assert [row.text for row in read(tmp_path, "a.csv", b'id,article\n1,"One\ntwo, three"\n')] == ["One\ntwo, three"]


def test_a_bad_row_is_rejected_and_rows_inside_one_object_are_refused(tmp_path):
    empty, missing, good = read(tmp_path, "a.jsonl", json_lines([{"article": " "}, {"text": "a"}, ROWS[0]]))
    assert "is empty" in empty.reason and "is empty" in missing.reason and isinstance(good, Passage)
    with pytest.raises(ShardError, match="inside one object"):
        read(tmp_path, "a.json", json.dumps({"data": ROWS}).encode())
