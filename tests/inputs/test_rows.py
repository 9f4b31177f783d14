import ast
import gc
import json
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recam.core.records import Question, Rejection
from recam.inputs import rows
from recam.inputs.choices import as_list
from recam.inputs.rows import parse_row, subtask_from_path

ROW = {"article": "Rain.", "question": "It is @placeholder.", "option_0": "wet", "option_1": "dry", "label": 1}
QUESTION = Question("Rain.", "It is @placeholder.", ("wet", "dry"), 1, "unspecified", "a.jsonl", 7, "7")


def parse(row, subtask=None, source="a.jsonl"):
    [parsed] = parse_row(row if isinstance(row, bytes) else json.dumps(row).encode(), source, 7, subtask)
    return parsed


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        {f" {name.upper().replace('_', ' ')} ": value for name, value in ROW.items()},
        {**ROW, "label": "1"},
        {**ROW, "options": []},
        {**ROW, "options": "['wet'\n 'dry']"},
        {**ROW, "label": 1.0},
        {**ROW, "option_0": " wet ", "option_2": None, "extra": [1], "Extra": 2, "id": None},
        {"passage": "Rain.", "question": ROW["question"], "options": ["wet", "dry"], "label": 1},
        b"\xef\xbb\xbf" + json.dumps(ROW).encode(),
    ],
)
def test_other_spellings_give_the_same_question(row):
    assert parse(row) == QUESTION


@pytest.mark.parametrize("label", [None, "", float("nan")])
def test_an_empty_label_is_no_label(label):
    assert parse({**ROW, "label": label}).label is None


@pytest.mark.parametrize(("written", "read"), [("007", "007"), ("1e3", "1e3"), (0, "0"), (12.0, "12")])
def test_ids_are_text(written, read):
    assert parse({**ROW, "id": written}).id == read


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (b'{"article": ', "not JSON"),
        pytest.param(b"[" * 100_000, "nested deeper", id="deep"),
        pytest.param(
            json.dumps(ROW)[:-1].encode() + b', "id": %b1%b}' % (b'{"a":' * 500, b"}" * 500), "nested", id="id"
        ),
        ({**ROW, "id": {"a": 1}}, "'id' is not text"),
        ({**ROW, "subtask": "x" * 5000}, "longer than the limit"),
        (b"[1]", "not a JSON object"),
        ('{"article": "£"}'.encode("latin-1"), "not UTF-8"),
        ({**ROW, "question": "No gap."}, "0 times"),
        ({**ROW, "question": "@placeholder @placeholder"}, "2 times"),
        ({**ROW, "article": [["a"]]}, "'article' is not text"),
        ({**ROW, "article": "\ud800"}, "surrogate"),
        ({**ROW, "passage": "Sun."}, "two fields"),
        (json.dumps(ROW)[:-1].encode() + b', "label": 0}', "two fields"),
        ({**ROW, "options": "wet, dry"}, "not a list"),
        ({**ROW, "option_3": "hot"}, "'option_2' is missing"),
        ({**ROW, "option_1": " "}, "option 1 is empty"),
        ({**ROW, "option_1": None}, "has 1 options"),
        ({**ROW, "options": ["a", "b"]}, "differ"),
        *[
            ({**ROW, "label": label}, "not an option's number")
            for label in (2, -2, 0.5, float("inf"), True, "damp", "C", "\ud800")
        ],
    ],
)
def test_a_bad_row_is_rejected_with_its_cause(row, reason):
    rejection = parse(row)
    assert isinstance(rejection, Rejection)
    assert reason in rejection.reason
    assert (rejection.source, rejection.row) == ("a.jsonl", 7) and rejection.key and not rejection.excerpt
    assert rejection.reason.encode()


@pytest.mark.parametrize(
    ("path", "subtask"),
    [
        ("/data/Task_1_dev.jsonl", "1"),
        ("s3://bucket/subtask=2/part-0.jsonl", "2"),
        ("subtask=news/part.jsonl", "news"),
        ("/task_1/TASK 2 dev.jsonl", "2"),
        ("/data/subtask1.jsonl", "1"),
        ("/data/task_12.jsonl", "unspecified"),
        ("/data/multitask_1.jsonl", "unspecified"),
    ],
)
def test_subtask_from_path(path, subtask):
    assert subtask_from_path(path) == subtask


def test_the_flag_beats_the_field_and_the_field_beats_the_path():
    assert parse({**ROW, "subtask": 2}, "x", "Task_1_a.jsonl").subtask == "x"
    assert parse({**ROW, "subtask": 2}, None, "Task_1_a.jsonl").subtask == "2"
    assert parse({**ROW, "subtask": "2.0"}).subtask == "2"
    assert parse(ROW, None, "Task_1_a.jsonl").subtask == "1"


def test_a_null_passage_is_an_empty_one():
    assert parse({**ROW, "article": None}).passage == ""


def test_a_printed_list_is_read_while_other_code_parses_python():
    """Python 3.11's `ast` fails if a thread comes between. A garbage collection is where one would."""
    interrupt, thresholds = lambda *_: ast.parse("1"), gc.get_threshold()
    gc.callbacks.append(interrupt)
    gc.set_threshold(1)
    try:
        read = [as_list("['white', 'black']") for _ in range(20)]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(interrupt)
    assert read == [["white", "black"]] * 20


@given(st.lists(st.text() | st.text("\\'\"\nxu0é中"), min_size=1))
def test_a_list_is_read_as_python_printed_it(items):
    assert as_list(repr(items)) == as_list(ascii(["'", *items]))[1:] == items


@pytest.mark.parametrize("error", [MemoryError, SystemError])
def test_a_failure_of_the_interpreter_rejects_no_row(monkeypatch, error):
    monkeypatch.setattr(rows, "option_number", Mock(side_effect=error))
    with pytest.raises(error):
        parse(ROW)


def test_numbers_in_a_printed_list_stay_as_they_are_written():
    assert as_list("[007, 1.50, -2, 'a, b']") == ["007", "1.50", "-2", "a, b"]
