"""Files as Spark, Firehose, R, DuckDB, pandas and `datasets` write them, and corpora with names of their own."""

import gzip
import uuid
from decimal import Decimal

import duckdb
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recam.core.errors import NoInput, ShardError, UsageError
from recam.core.formats import RowFormat
from recam.core.records import Rejection
from recam.inputs.choices import as_list
from recam.inputs.columns import Columns
from recam.inputs.shards import list_shards
from recam.inputs.slices import cut
from recam.storage import files
from tests.formats import delimited, json_lines, parquet, saved
from tests.helpers import read_slice_rows, recam

ROW = {"article": "Rain.", "question": "It is @placeholder.", "options": ["wet", "dry", "hot"], "label": 0}
OTHER_NAMES_ROW = {
    "doc_id": "d1",
    "body": "Rain.",
    "cloze": "It is _____.",
    "choices": ["wet", "dry", "hot"],
    "gold": "dry",
}
NAMES = {"article": ("body",), "question": ("cloze",), "options": ("choices",), "label": ("gold",), "id": ("doc_id",)}
WRITERS = {"a.jsonl": json_lines, "a.csv": delimited, "a.parquet": parquet}
SAID = 'The mayor said: "It is open, and we are sorry."'


def read(folder, name, content, **form):
    parts = cut(saved(folder, name, content), Columns(RowFormat(**form)))
    return [row for part in parts for row in read_slice_rows(part)]


def labels(folder, values, options=("wet", "dry", "hot"), **form):
    rows = read(
        folder, "a.jsonl", json_lines([{**ROW, "options": options, "label": label} for label in values]), **form
    )
    return [row.reason if isinstance(row, Rejection) else row.label for row in rows]


def spark_csv(rows, delimiter):
    """Spark quotes a cell only where it must, and writes a backslash before a quote or backslash inside it."""

    def cell(text):
        must = set(text) & {'"', delimiter, "\n"}
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"' if must else text

    return "".join(delimiter.join(map(cell, row)) + "\n" for row in rows).encode()


@pytest.mark.parametrize("name", WRITERS)
def test_columns_of_other_names_are_named_once_and_can_be_mapped(tmp_path, name):
    content = WRITERS[name]([OTHER_NAMES_ROW | {"question": "Not this one."}] * 3)
    with pytest.raises(ShardError, match=r"'doc_id', 'body', .* none for article, options\. Pass --column article="):
        read(tmp_path, name, content)
    with pytest.raises(ShardError, match=r"none for article \('bdy'\)"):
        read(tmp_path, name, content, column=NAMES | {"article": ("bdy",)})
    assert "pass it as --gap" in read(tmp_path, name, content, column=NAMES)[0].reason
    row = read(tmp_path, name, content, column=NAMES, gap="___")[0]
    assert (row.passage, row.text, row.options, row.label, row.id) == (
        "Rain.",
        ROW["question"],
        ("wet", "dry", "hot"),
        1,
        "d1",
    )


def test_winogrande_and_cbt_are_read_as_they_are(tmp_path):
    wino = saved(
        tmp_path, "w.jsonl", json_lines([{"sentence": "_ won.", "option1": "Ann", "option2": "Bo", "answer": "2"}])
    )
    flags = "--column article= --column question=sentence --column options=option1,option2 --column label=answer"
    assert (
        recam(
            "data",
            "shard",
            wino.uri,
            "--output",
            tmp_path / "w",
            *flags.split(),
            "--gap",
            "_",
            "--label-format",
            "from-1",
        ).code
        == 0
    )
    cbt = {"sentences": ["One .", "Two ."], "question": "A XXXXX ran .", "answer": "fox", "options": ["cat", "fox"]}
    flags = "--column passage=sentences --column label=answer --gap XXXXX"
    assert (
        recam(
            "data",
            "shard",
            saved(tmp_path, "c.parquet", parquet([cbt])).uri,
            "--output",
            tmp_path / "c",
            *flags.split(),
        ).code
        == 0
    )
    rows = [pd.read_parquet(tmp_path / name).iloc[0] for name in "wc"]
    assert [(row.article, row.question, row.options[row.label]) for row in rows] == [
        ("", "@placeholder won.", "Bo"),
        ("One . Two .", "A @placeholder ran .", "fox"),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--column body", "Give FIELD=NAME"),
        ("--column text=body", "one of article, question"),
        ("--column id=a --column id=b", "one column for id"),
        ("--column question=", "a column for question"),
        ("--column label=glod", "No input has a column 'glod' in its first 1,000 rows. They have 'article', "),
    ],
)
def test_a_slip_in_a_flag_is_named(tmp_path, flags, message):
    refused = recam("data", "check", saved(tmp_path, "a.jsonl", json_lines([ROW])).uri, *flags.split())
    assert refused.code == 2 and message in refused.err


def test_a_label_is_a_number_a_letter_or_a_text_or_marks_none(tmp_path):
    assert labels(tmp_path, [0, "1", "C", "b", "(A)", " dry"]) == [0, 1, 2, 1, 0, 1]
    assert labels(tmp_path, [-1, -1.0, "-1", -100, "NA", "\\N", "NULL", "<NA>", "None"]) == [None] * 9
    assert labels(tmp_path, [1, "3", -1], label_format="from-1") == [0, 2, None]
    assert "1 to 3" in labels(tmp_path, [0], label_format="from-1")[0]
    assert labels(tmp_path, ["1999", "None", 1], ("2", "1999", "None")) == [1, 2, 1]


def test_labels_of_a_decimal_column_or_from_numpy_are_numbers(tmp_path):
    rows = [{**ROW, "label": Decimal(number).quantize(Decimal("1e-10"))} for number in (0, 2, -1)]
    for name in ("a.parquet", "a.csv"):
        assert [row.label for row in read(tmp_path, name, WRITERS[name](rows))] == [0, 2, None]
    assert labels(tmp_path, [f"{number:.18e}" for number in (0, 2, -100)] + ["1.0E0"]) == [0, 2, None, 1]
    assert all("is not an option's number" in reason for reason in labels(tmp_path, ["1.5", "5e-01", "1e+99", "-2"]))


def test_a_label_that_could_mean_two_options_names_the_flag(tmp_path):
    assert "--label-format letter or text" in labels(tmp_path, ["a"], ("the", "a"))[0]
    assert "--label-format from-0 or text" in labels(tmp_path, ["1"], ("1", "0"))[0]
    assert [labels(tmp_path, ["a"], ("the", "a"), label_format=form) for form in ("letter", "text")] == [[0], [1]]


@pytest.mark.parametrize("name", WRITERS)
def test_labels_that_seem_to_count_from_one_are_asked_about(tmp_path, name):
    content = WRITERS[name]([{**ROW, "label": label} for label in [1, 2] * 40 + [3]])
    with pytest.raises(ShardError, match=r"Do they count from 1\? Then pass --label-format from-1"):
        read(tmp_path, name, content)
    assert [row.label for row in read(tmp_path, name, content, label_format="from-1")[-2:]] == [1, 2]
    assert "not an option's number" in read(tmp_path, name, content, label_format="from-0")[-1].reason
    assert labels(tmp_path, [3, 0])[1] == 0


@pytest.mark.parametrize("delimiter", ",\t")
def test_sparks_backslashes_are_escapes(tmp_path, delimiter):
    passages = [SAID, 'Two\n"lines", and C:\\', "C:\\Users", 'A 5" disk']
    rows = [[passage, 'A "long" @placeholder.', "a", "b"] for passage in passages]
    content = spark_csv([["article", "question", "option_0", "option_1"], *rows], delimiter)
    assert [[row.passage, row.text, *row.options] for row in read(tmp_path, "a.csv", content)] == rows


@given(st.lists(st.text('a ,"\\\n', min_size=1).map(lambda text: f"x{text}"), min_size=1, max_size=4))
def test_a_csv_with_backslashes_is_read_rightly_or_refused(tmp_path_factory, passages):
    folder, rows = tmp_path_factory.getbasetemp(), [{**ROW, "article": passage} for passage in passages]
    for row, passage in zip(read(folder, "a.csv", delimited(rows)), passages, strict=True):
        assert "--csv-escape" in row.reason if isinstance(row, Rejection) else row.passage == passage.strip()
    exact = read(folder, "a.csv", delimited(rows), csv_escape="quote")
    assert [row.passage for row in exact] == [passage.strip() for passage in passages]


def test_a_row_that_both_escapes_fit_names_the_flag(tmp_path):
    content = b'note,article,question,option_0,option_1\nsay \\"x\\","Rain.",@placeholder,a,b\n'
    assert "pass --csv-escape" in read(tmp_path, "a.csv", content)[0].reason
    assert read(tmp_path, "a.csv", content, csv_escape="quote")[0].passage == "Rain."


def test_rs_and_hives_marks_for_a_missing_cell(tmp_path):
    header = '"","article","question","option_0","option_1","option_2","label"\n'
    rows = '"1",NA,"@placeholder","NA","b",NA,NA\n"2","a,NA,b","@placeholder","a","b","NA",0\n'
    first, second = read(tmp_path, "a.csv", (header + rows).encode())
    assert (first.passage, first.options, first.label) == ("", ("NA", "b"), None)
    assert (second.passage, second.options) == ("a,NA,b", ("a", "b", "NA"))
    bare = header.replace('"', "").encode() + b"1,\\N,@placeholder,a,b,NA,0\n"
    assert "pass --csv-null NA" in read(tmp_path, "a.csv", bare)[0].reason
    assert [read(tmp_path, "a.csv", bare, csv_null=null)[0].options for null in ("NA", "")] == [
        ("a", "b"),
        ("a", "b", "NA"),
    ]
    assert read(tmp_path, "a.csv", bare, csv_null="")[0].passage == ""


@pytest.mark.parametrize(
    "text",
    [
        """["it's", "a, b", "c d"]""",
        """["it's", 'a, b', 'c d']""",
        """["it's" 'a, b'\n 'c d']""",
        """[np.str_("it's"), np.str_('a, b'), np.str_('c d')]""",
        """array(["it's", 'a, b', 'c d'], dtype=object)""",
        """c("it's", "a, b", "c d")""",
        r"""['it\'s', 'a, b', c d]""",
        """{it's,"a, b","c d"}""",
    ],
)
def test_a_list_in_a_cell(text):
    assert as_list(text) == ["it's", "a, b", "c d"]


@pytest.mark.parametrize(
    "text",
    ['["a", "b]', "['a', 'b]", "a, b", "[['a'], ['b']", "[['a'], b, ['c']]", "{'a': 1, 'b': 2}", "['a''b', 'c']"],
)
def test_a_damaged_list_is_not_guessed_at(text):
    with pytest.raises(ValueError, match="not a list"):
        as_list(text)


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_what_duckdb_and_pandas_export(tmp_path, kind):
    rows = [{**ROW, "article": SAID, "options": ["it's", "a, b", "c"], "label": None}, ROW]
    source = saved(tmp_path, "source.parquet", parquet(rows)).uri
    duckdb.sql(f"COPY (FROM '{source}') TO '{tmp_path}/duck.{kind}'")
    getattr(pd.read_parquet(source), f"to_{kind}")(
        tmp_path / f"pandas.{kind}", **{"orient": "records"} if kind == "json" else {}
    )
    for name in ("duck", "pandas"):
        got = read(tmp_path, f"a.{kind}", (tmp_path / f"{name}.{kind}").read_bytes())
        assert [(row.passage, list(row.options), row.label) for row in got] == [
            (row["article"], row["options"], row["label"]) for row in rows
        ]


def test_a_null_that_spark_left_out_is_a_null(tmp_path):
    without = {name: value for name, value in ROW.items() if name != "article"}
    assert [row.passage for row in read(tmp_path, "a.json", json_lines([without] * 99 + [ROW]))] == [""] * 99 + [
        "Rain."
    ]


@pytest.mark.parametrize(("count", "words"), [(3, 1), (100, 1), (100, 4000)])
def test_objects_without_line_breaks_are_rows(tmp_path, count, words):
    rows = [{**ROW, "id": number, "article": 'a}{"b": ' * words, "more": {"x": [{}, {}]}} for number in range(count)]
    assert [row.id for row in read(tmp_path, "a.json", json_lines(rows, ""))] == list(map(str, range(count)))
    joined = json_lines(rows[:2]).rstrip() + json_lines(rows[2:])
    assert [row.id for row in read(tmp_path, "a.jsonl", joined)] == list(map(str, range(count)))


def test_a_column_in_the_path_is_one_like_any_other(tmp_path):
    form = {"column": {"label": ("gold",), "subtask": ("lang",)}, "keep_columns": ("dt", "site")}
    [row] = read(
        tmp_path,
        "dt=2026-03-01 10%3A00/site=__HIVE_DEFAULT_PARTITION__/lang=en/gold=2/a.jsonl",
        json_lines([ROW]),
        **form,
    )
    assert (row.label, row.subtask, row.kept) == (2, "en", {"dt": "2026-03-01 10:00", "site": None})
    assert read(tmp_path, "dt=1/a.jsonl", json_lines([ROW | {"dt": 2}]), keep_columns=("dt",))[0].kept == {"dt": 2}


def test_what_spark_passes_over_is_passed_over(folder):
    read = ["_lang=en/part-0.json", "part-0.json"]
    for name in (
        *read,
        "_temporary/0/attempt_0/part-0.json",
        "_committed_7",
        "part-1.json._COPYING_",
        "_mine.json",
        "_2026/a.json",
    ):
        saved(folder, name, json_lines([ROW]))
    assert [files.relative(file.uri, folder) for file in list_shards([folder])] == read
    assert len(list_shards([f"{folder}/_mine.json"])) == 1
    assert recam("data", "check", folder).err.count("Not read") == 2


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("snapshot/snapshot-1", "Paimon"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_a_table_with_a_log_is_refused_wherever_it_is_entered(folder, log, kind):
    saved(folder, f"table/{log}", b"{}")
    live = saved(folder, "table/data/dt=1/part-0.parquet", parquet([ROW]))
    saved(folder, "other/a.parquet", parquet([ROW]))
    for location in ("", "/table", "/table/data/dt=1", "/table/data/*/*.parquet"):
        with pytest.raises(UsageError, match=f"table is .*{kind}.* files that it has removed"):
            list_shards([folder + location])
    assert list_shards([live.uri]) == [live] and len(list_shards([f"{folder}/o*"])) == 1


def test_no_input_is_told_from_a_wrong_path(folder):
    saved(folder, "done/_SUCCESS", b"")
    saved(folder, "in/year=2026/month=1/a.jsonl", json_lines([ROW]))
    for location in ("done", "in/year=2026/month=2", "in/year=2027/month=1", "in/year=2026/month=1/b*.jsonl"):
        with pytest.raises(NoInput):
            list_shards([f"{folder}/{location}"])
    for location in (
        "dome",
        "in/year=2026/mnth=2",
        "in/year=20266/month=1",
        "in/year=2026/month=%m",
        "im/year=2026",
        "im/*.jsonl",
    ):
        with pytest.raises(UsageError, match="check the path"):
            list_shards([f"{folder}/{location}"])


@pytest.mark.parametrize("cell", ["[a, NULL, c]", "{a,b,NULL}", "['a', 'b', None]", "[None, 'a', 'b']", "['a', nan]"])
def test_a_null_in_a_printed_list_is_no_option(tmp_path, cell):
    assert "'options' is not text" in read(tmp_path, "a.csv", delimited([ROW | {"options": cell}]))[0].reason


def test_other_items_of_a_printed_list_stay_as_they_are_spelt(tmp_path):
    cells = ["[1.50, 2.0]", "[true, false]", "[all, 'NULL']", "[None, all]"]
    rows = read(
        tmp_path, "a.csv", delimited([ROW | {"options": cell, "article": "['One.', 'Two.']"} for cell in cells])
    )
    assert [row.options for row in rows] == [("1.50", "2.0"), ("true", "false"), ("all", "NULL"), ("None", "all")]
    assert rows[0].passage == "One. Two."


def test_a_folder_is_no_id_and_an_exact_name_goes_first(tmp_path):
    rows = [ROW | {"doc-id": 1, "doc_id": 2}, ROW | {"doc_id": 2, "doc-id": 1}]
    got = read(tmp_path, "id=42/a.jsonl", json_lines(rows), keep_columns=("doc_id",))
    assert [(row.id, row.kept) for row in got] == [("0", {"doc_id": 2}), ("1", {"doc_id": 2})]


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_firehoses_own_names_are_json(tmp_path, suffix, pack):
    name = f"2026/03/01/00/my.stream-1-2026-03-01-00-00-00-{uuid.UUID(int=7)}{suffix}"
    assert [row.passage for row in read(tmp_path, name, pack(json_lines([ROW] * 2, "")))] == ["Rain."] * 2
    assert len(list_shards([str(tmp_path)])) == 1
