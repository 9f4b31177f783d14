import codecs
import csv
import json
import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pytest

from recam.core.errors import ShardError
from recam.core.records import Question, Rejection
from recam.inputs.rows import MAX_ROW_BYTES
from recam.inputs.slices import cut
from tests.formats import compressed, delimited, json_array, json_lines, parquet, saved
from tests.helpers import read_slice_rows

QUESTIONS = [
    Question('She said: "no";\r\nthen, £5\u2028{left}]\\', "It is @placeholder.", ("NA", "null"), 1, row=0, id="007"),
    Question("", "@placeholder, they say.", ("1e3", "b", "it's"), None, row=1, id="1e3"),
    Question("Plain.", "A @placeholder.", ("a", "b", "c"), 2, row=2, id="x"),
]
LISTED = [
    {
        "id": question.id,
        "article": question.passage,
        "question": question.text,
        "options": list(question.options),
        "label": question.label,
    }
    for question in QUESTIONS
]
ROWS = [
    {name: value for name, value in row.items() if name != "options"}
    | {f"option_{index}": [*row["options"], None][index] for index in range(3)}
    for row in LISTED
]
RENAMED = [
    {f" {name.replace('article', 'passage').replace('_', ' ').title()} ": value for name, value in row.items()}
    | {"Notes": "extra", "": "index"}
    for row in ROWS
]
FLOAT_LABELS = [{**row, "label": float("nan" if row["label"] is None else row["label"])} for row in ROWS]
HEADER = b"id,article,question,option_0,option_1\n"
GOOD = b"%d,Rain.,It is @placeholder.,wet,dry\n"

SAME = {
    "a.jsonl": json_lines(ROWS),
    "A .NDJSON ": codecs.BOM_UTF8 + json_lines(RENAMED, "\r\n\r\n").rstrip(),
    "mac.jsonl": json_lines(ROWS, "\r"),
    "listed.json": json_lines(LISTED),
    "array.json": json_array(FLOAT_LABELS),
    "indented.jsonl": codecs.BOM_UTF8 + json_array(LISTED, 2),
    "objects.json": b"\n".join(json_array(row, 2) for row in ROWS),
    "a.JSONL.GZ": compressed(json_lines(ROWS), "gzip"),
    "members.jsonl.gz": b"".join(compressed(json_lines([row]), "gzip") for row in ROWS),
    "frames.jsonl.zst": b"".join(compressed(json_lines([row]), "zstd") for row in ROWS),
    "array.json.zstd": compressed(json_array(ROWS), "zstd"),
    "a.csv": delimited(ROWS),
    "excel.CSV": codecs.BOM_UTF8 + delimited(RENAMED, ";", quoting=csv.QUOTE_ALL) + b";;;;;;;;\r\n",
    "titled.csv": b"sep=;\r\nQuestions for May\r\n\r\n" + delimited(ROWS, ";"),
    "mac.csv": delimited(ROWS, lineterminator="\r"),
    "pandas.csv": delimited([{**row, "label": row["label"] and float(row["label"])} for row in LISTED]),
    "json-lists.csv": delimited([{**row, "options": json.dumps(row["options"])} for row in LISTED]),
    "a.tsv.gz": compressed(delimited(ROWS, "\t"), "gzip"),
    "a.parquet": parquet(FLOAT_LABELS),
    "a.snappy.PARQUET": parquet(RENAMED, 1),
    "listed.parquet.gzip": parquet([{**row, "article": row["article"].encode()} for row in LISTED]),
}


def read(folder, name, content):
    return [row for part in cut(saved(folder, name, content)) for row in read_slice_rows(part)]


def verdicts(rows):
    return [row.reason if isinstance(row, Rejection) else row.id for row in rows]


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_questions(folder, name):
    assert [replace(row, source="") for row in read(folder, name, SAME[name])] == QUESTIONS


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.jsonl.gz"])
def test_an_empty_file_has_no_rows(folder, name):
    assert read(folder, name, b"") == []


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'1,"Rain.,It is @placeholder.,wet,dry\n', "quoted cell does not end"),
        (b'1,"Rain" fell.,It is @placeholder.,wet,dry\n', "quoted cell does not end"),
        (b"1,Rain, then sun.,It is @placeholder.,wet,dry\n", "has 6 cells and the header 5"),
        (b"1,Rain.,It is @placeholder.,wet\n", "has 4 cells"),
        (b"1,Rain.,It is @placeholder.,,dry\n", "'option_0' is missing"),
        (b"1,\xa35,It is @placeholder.,wet,dry\n", "not UTF-8"),
    ],
)
def test_a_bad_line_of_a_csv_takes_no_neighbour_with_it(tmp_path, line, reason):
    quoted = b'3,"Rain.","It is @placeholder.",wet,dry\n'
    first, bad, *rest = read(tmp_path, "a.csv", HEADER + GOOD % 0 + line + GOOD % 2 + quoted)
    assert verdicts([first, *rest]) == ["0", "2", "3"]
    assert reason in bad.reason and bad.row == 1 and bad.key and not bad.excerpt


def test_a_tsv_that_was_written_without_quoting_keeps_its_quotes(tmp_path):
    lines = (HEADER + GOOD % 0 + GOOD % 1).replace(b",", b"\t").replace(b"Rain.", b'"Rain" fell.')
    assert [row.passage for row in read(tmp_path, "a.tsv", lines)] == ['"Rain" fell.'] * 2


@pytest.mark.parametrize(("delimiter", "second"), [(b"\t", Question), (b",", Rejection)])
def test_two_stray_quotes_do_not_merge_the_rows_between_them(tmp_path, delimiter, second):
    lines = [GOOD % number for number in range(5)]
    lines[1], lines[3] = lines[1].replace(b"Rain.", b'"Rain.'), lines[3].replace(b"Rain.", b'Rain."')
    rows = read(tmp_path, "a.csv", (HEADER + b"".join(lines)).replace(b",", delimiter))
    assert [type(row) for row in rows] == [Question, second, Question, Question, Question]


def test_a_parquet_cell_that_python_cannot_hold_rejects_its_row_alone(tmp_path):
    table = pa.Table.from_pylist(LISTED).set_column(0, "id", pa.array([0, 1 << 60, 0], pa.timestamp("ms")))
    pa.parquet.write_table(table, tmp_path / "made")
    rows = read(tmp_path, "a.parquet", (tmp_path / "made").read_bytes())
    assert [type(row) for row in rows] == [Question, Rejection, Question]


def test_a_comment_above_json_lines_is_one_bad_row(tmp_path):
    comment, *rows = read(tmp_path, "a.jsonl", b"// Exported in May\n" + json_lines(ROWS))
    assert "not JSON" in comment.reason and verdicts(rows) == ["007", "1e3", "x"]


def test_a_bad_value_in_an_array_takes_no_neighbour_with_it(tmp_path):
    good = json_array(LISTED[2])
    rows = read(tmp_path, "a.json", b"[" + b",".join([good, b'{"a": nope}', b"7", b'"text"', good]) + b"]")
    assert [type(row) for row in rows] == [Question, Rejection, Rejection, Rejection, Question]


def test_a_parquet_cell_that_is_not_utf8_rejects_its_row_alone(tmp_path):
    table = pa.Table.from_pylist(LISTED).set_column(1, "article", pa.array([b"a", b"\xa3", b"b"]).view(pa.string()))
    pa.parquet.write_table(table, tmp_path / "made")
    rows = read(tmp_path, "a.parquet", (tmp_path / "made").read_bytes())
    assert verdicts(rows) == ["007", "the row is not UTF-8; save the file as UTF-8", "x"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write"), [("a.jsonl", json_lines), ("a.json", json_array), ("a.csv", delimited), ("a.parquet", parquet)]
)
def test_a_row_past_the_limit_is_rejected_without_being_held(tmp_path, name, write):
    sizes = [1, (2 if name == "a.parquet" else 30) * MAX_ROW_BYTES, MAX_ROW_BYTES - 200, MAX_ROW_BYTES + 1, 1]
    file = saved(tmp_path, name, write([{**ROWS[2], "article": "x" * size} for size in sizes]))
    peaks = []
    for _ in range(3):  # imports, and the growth of Python's table of interned strings, count too, but not each time
        tracemalloc.start()
        rows = read_slice_rows(cut(file)[0])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    too_long = "the row is longer than the limit of 1 MiB"
    assert verdicts(rows) == ["x", too_long, "x", too_long, "x"]
    assert min(peaks) < 15 * MAX_ROW_BYTES


def test_a_line_of_exactly_the_limit_is_read(tmp_path):
    padding = MAX_ROW_BYTES - len(json_lines([{**ROWS[2], "article": ""}], ""))
    fitting = json_lines([{**ROWS[2], "article": "x" * padding}], "")
    assert [type(row) for row in read(tmp_path, "a.jsonl", fitting + b"\r\n" + fitting + b" ")] == [Question, Rejection]


UNREADABLE = {
    "cut.jsonl.gz": (compressed(json_lines(ROWS * 99), "gzip")[:-30], "damaged, or is no gzip file"),
    "cut.jsonl.zst": (compressed(json_lines(ROWS * 99), "zstd")[:-9], "damaged, or is no zstd file"),
    "plain.jsonl.gz": (json_lines(ROWS), "is no gzip file"),
    "cut.parquet": (parquet(ROWS)[:-9], "is no Parquet file"),
    "page.parquet": (b"PAR1" + b"\xff" * 20 + parquet(ROWS)[24:], "damaged"),
    "cut.json": (json_array(ROWS)[:-20], "a quote or bracket is missing"),
    "unclosed.json": (json_array(ROWS)[:-1], "a quote or bracket is missing"),
    "brace.json": (json_array(ROWS).replace(b"}, {", b", {", 1), "a quote or bracket is missing"),
    "quotes.json": (json_array(ROWS[2:] * 9).replace(b"Plain.", b'5" disk', 2), "a quote or bracket is missing"),
    "comment.json": (b"// Exported in May\r\n" + json_array(ROWS), "not JSON above its array"),
    "fenced.json": (b"```json\n" + json_array(ROWS, 2) + b"\n```\n", "not JSON above its array"),
    "wrapped.json": (json_array({"version": 1, "data": ROWS}), "inside one object"),
    "columns.json": (json_array({name: {"0": ROWS[0][name]} for name in ROWS[0]}, 2), "inside one object"),
    "wide.jsonl": (json_lines(ROWS).decode().encode("utf-16"), "not UTF-8"),
    "packed.jsonl": (compressed(json_lines(ROWS), "gzip"), "add .gz"),
    "headless.csv": (GOOD % 0, "no line near its start names the columns article, question, options; add a header"),
    "wide.csv": (delimited(ROWS).decode().encode("utf-16"), "not UTF-8"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(folder, name):
    content, cause = UNREADABLE[name]
    with pytest.raises(ShardError, match=f"{name} cannot be read: .*{cause}"):
        read(folder, name, content)
