import csv

import numpy as np
import pytest

from recam.core.significance import mcnemar, welch
from recam.evaluation.table import _Entry, _figures, _names, _Results
from tests.helpers import recam
from tests.stand_in import told


@pytest.fixture
def runs(tmp_path, scored):
    """Score three runs with 10, 30 and 13 of 30 labelled rows right. The first two have one more labelled row."""

    def run(name, right, *more):
        rows = [told(int(row >= right)) for row in range(30)]
        return scored(tmp_path / name, {"Task_1.jsonl": [*rows, told(0, None), *more]})

    return run("a", 10, told(0)), run("b", 30, told(0)), run("c", 13)


def test_each_run_is_tested_against_the_first_on_the_rows_of_all(runs):
    table = recam("compare", *runs, "--json").json
    a, b, c = (system["subtasks"]["1"] for system in table["systems"])
    assert [system["name"] for system in table["systems"]] == list(runs) and table["left_out"] == 2
    assert [(figures["rows"], figures["accuracy"], figures["difference"]) for figures in (a, b, c)] == [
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
    of_file, of_run = recam("compare", tmp_path / "theirs.csv", runs[2], *flags, "--json").json["systems"]
    assert (of_file["name"], of_file["subtasks"]["1"]["accuracy"]) == ("theirs.csv", 0.8)
    assert of_run["subtasks"]["1"]["difference"] == round(-11 / 30, 4)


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


def test_a_subtask_that_a_file_lacks_is_left_blank(tmp_path, scored):
    run = scored(tmp_path / "named.csv", {"Task_1.jsonl": [told()] * 2, "Task_2.jsonl": [told()]})
    (tmp_path / "subtask1.csv").write_text("0,0\n")
    compared = recam("compare", run, tmp_path / "subtask1.csv", "--json")
    assert list(compared.json["systems"][1]["subtasks"]) == ["1"] and "no prediction for 2 of 3 rows" in compared.err


@pytest.mark.parametrize(("degrees", "critical"), [(1, 12.706), (2, 4.303), (5, 2.571), (10**6, 1.962)])
def test_students_t_has_its_tables_values(degrees, critical):
    assert welch(2 * critical, [(4, degrees)]) == pytest.approx(0.05, abs=1e-4)


@pytest.mark.parametrize("seeds", [(2, 2), (3, 3), (3, 1)])
def test_systems_that_differ_only_by_their_seeds_luck_are_seldom_called_different(seeds):
    random = np.random.default_rng(0)

    def system(count):
        return _Results(np.linspace(0, 1, 800) < random.normal(0.7, 0.04, (count, 1)), True)

    assert np.mean([_figures(*map(system, seeds), np.arange(800))["p_value"] < 0.05 for _ in range(200)]) < 0.09


def test_groups_are_named_by_what_their_paths_share():
    groups = [[_Entry(f"runs/seed-{seed}/{name}", None) for seed in (1, 12)] for name in ("mlm", "cascade")]
    assert _names(groups) == ["mlm", "cascade"]


@pytest.mark.parametrize("form", ["text", "markdown", "latex"])
def test_a_table_says_which_rows_it_is_of_and_takes_names(tmp_path, scored, form):
    shared = {"Task_1.jsonl": [told(0)] * 3}
    runs = scored(tmp_path / "a", shared | {"Task_2.jsonl": [told(0)]}), scored(tmp_path / "b", shared)
    shown = recam("compare", *runs, "--format", form, "--names", "Plain,Tuned")
    assert "3 of subtask 1. 1 row is left out" in shown.out and "Subtask 2 is left out" in shown.err
    assert "Tuned" in shown.out and runs[1] not in shown.out
    assert "Give that many --names" in recam("compare", *runs, "--names", "Plain").err
