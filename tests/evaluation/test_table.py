import csv

import pytest

from recam.core.significance import mcnemar
from tests.helpers import recam
from tests.stand_in import told


@pytest.fixture
def runs(tmp_path, scored):
    """Of 30 labelled rows they have 10, 30 and 13 right. The last lacks one more row."""

    def run(name, right, *more):
        rows = [told(int(row >= right)) for row in range(30)]
        return scored(tmp_path / name, {"Task_1.jsonl": [*rows, told(0, None), *more]})

    return run("a", 10, told(0)), run("b", 30, told(0)), run("c", 13)


def test_each_run_is_tested_against_the_first_on_the_rows_of_all(runs):
    table = recam("compare", *runs, "--json").json
    a, b, c = (system["subtasks"]["1"] for system in table["systems"])
    assert [system["name"] for system in table["systems"]] == list(runs) and table["left_out"] == 2
    assert [(own["rows"], own["accuracy"], own["difference"]) for own in (a, b, c)] == [
        (30, 0.3333, None),
        (30, 1, 0.6667),
        (30, 0.4333, 0.1),
    ]
    assert (b["p_value"], c["p_value"]) == pytest.approx((2 * mcnemar(20, 0), 0.25))
    assert (b["significant"], c["significant"]) == (True, False)
    assert "Holm's correction for 2 tests" in recam("compare", *runs).out
    assert "are for two outputs" in recam("compare", *runs, "--fail-if-worse").err


@pytest.mark.parametrize(
    ("head", "cell", "flags"),
    [
        ("row,prediction,label\n", "{},0,1", ()),
        ("", "{},0", ()),
        ("Row;Pick\n", "{};A", ("--column", "label=pick", "--label-format", "letter")),
    ],
)
def test_another_programs_predictions_are_a_system_and_a_missing_one_is_wrong(runs, tmp_path, head, cell, flags):
    (tmp_path / "theirs.csv").write_text(head + "".join(cell.format(row) + "\n" for row in range(24)))
    theirs, ours = recam("compare", tmp_path / "theirs.csv", runs[2], *flags, "--json").json["systems"]
    assert (theirs["name"], theirs["subtasks"]["1"]["accuracy"]) == ("theirs.csv", 0.8)
    assert ours["subtasks"]["1"]["difference"] == round(-11 / 30, 4)


def test_a_name_stays_text_in_each_form(runs, tmp_path):
    name = "=a_b|50%&.csv"
    (tmp_path / name).write_text("".join(f"{row},0\n" for row in range(30)))
    markdown, latex, cells = (
        recam("compare", runs[0], tmp_path / name, "--format", form).out.splitlines()
        for form in ("markdown", "latex", "csv")
    )
    assert markdown[:4] == [
        "| System | Subtask 1 |",
        "| --- | ---: |",
        "| out | 35.48 |",
        r"| =a\_b\|50%\&.csv | 96.77\* |",
    ]
    assert r"=a\_b\textbar{}50\%\&.csv & 96.77$^{*}$ \\" in latex
    assert [(row["system"], row["accuracy"]) for row in csv.DictReader(cells)] == [
        ("out", "0.3548"),
        (f"'{name}", "0.9677"),
    ]
