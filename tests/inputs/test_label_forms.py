"""Labels and lists that would silently name the wrong option."""

import pickle

import pytest

from recam.core.errors import ShardError
from recam.core.formats import RowFormat
from recam.inputs.choices import as_list
from recam.inputs.columns import QUESTIONS
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shards
from recam.inputs.survey import open_checked, with_doubted_siblings
from tests.formats import parquet, saved
from tests.helpers import write_rows

ROW = {"article": "Rain.", "question": "A @placeholder.", "options": ["w", "x", "y", "z"]}


def labels_in(uri, **form):
    return [row.label for row in read_shards(list_shards([str(uri)]), None, RowFormat(**form))]


def test_letters_beside_numbers_from_1_are_refused_until_the_flag_says_so(tmp_path):
    uri = write_rows(tmp_path / "rows.jsonl", [ROW | {"label": label} for label in "AC124"])
    with pytest.raises(ShardError, match="--label-format from-1"):
        labels_in(uri)
    assert labels_in(uri, label_format="from-1") == [0, 2, 0, 1, 3]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize(("unlabelled", "none"), [(33, None), (1500, None), (1500, -1)])
def test_labels_from_1_are_doubted_after_any_run_of_rows_without_one(tmp_path, kind, unlabelled, none):
    rows = [ROW | {"label": label} for label in [none] * unlabelled + [1, 2, 4]]
    if kind == "jsonl":
        write_rows(tmp_path / "rows.jsonl", rows)
    else:
        saved(str(tmp_path), "rows.parquet", parquet(rows))
    with pytest.raises(ShardError, match="Do they count from 1"):
        labels_in(tmp_path)


def test_files_without_a_0_are_doubted_by_the_type_of_a_siblings_error_and_not_by_its_words(tmp_path):
    for name, labels in (("high", [1, 4]), ("no-zero", [1, 2]), ("zero", [1, 0])):
        write_rows(tmp_path / f"{name}.jsonl", [ROW | {"label": label} for label in labels])
    high, no_zero, _ = shards = list_shards([str(tmp_path)])
    with pytest.raises(ShardError) as raised:
        open_checked(high, QUESTIONS)
    from_worker = pickle.loads(pickle.dumps(raised.value))
    doubted = with_doubted_siblings([from_worker], shards, QUESTIONS)
    assert [error.source for error in doubted] == [high.uri, no_zero.uri]
    same_words = ShardError(high.uri, from_worker.reason)
    assert with_doubted_siblings([same_words], shards, QUESTIONS) == [same_words]


def test_one_gaps_label_that_is_one_too_high_is_asked_about(tmp_path):
    row = {"article": "Rain.", "question": "@placeholder @placeholder.", "options": [["w", "x"]] * 2, "label": [1, 2]}
    with pytest.raises(ShardError, match="Do they count from 1"):
        labels_in(write_rows(tmp_path / "rows.jsonl", [row]))


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("[1,000 pounds, little, nothing]", ["1,000 pounds", "little", "nothing"]),
        ("[1,000, 2,000]", ["1,000", "2,000"]),
        ("[10,20, 30,40]", [10, 20, 30, 40]),
        ("[a,b, c]", ["a", "b", "c"]),
        ("[few,many]", ["few", "many"]),
        ("['1,000 pounds', little]", ["1,000 pounds", "little"]),
    ],
)
def test_a_comma_inside_an_unquoted_item_divides_nothing(cell, options):
    assert as_list(cell) == options
