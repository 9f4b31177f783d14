import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recam.core.significance import holm, mcnemar, paired_interval
from recam.storage import files
from tests.helpers import recam
from tests.stand_in import told


def test_rows_are_paired_and_those_without_a_partner_are_counted(folder, scored):
    first = [told(0)] * 40 + [told(1)] * 10 + [told(0), told(0, None), told(0, question="Old @placeholder"), told(0)]
    second = [told(0)] * 50 + [told(None), told(1, None), told(0, question="New @placeholder"), {}]
    a = scored(f"{folder}/a", {"Task_1.jsonl": first, "Task_2.jsonl": [told(0, None)]})
    b = scored(f"{folder}/b", {"Task_1.jsonl": second, "Task_2.jsonl": [told(0, None)], "Task_0.jsonl": [told()] * 2})
    result = recam("compare", a, b, "--show", 3, "--changes", f"{folder}/changed.jsonl", "--json").json
    assert result["unpaired"] == {"only_in_a": 1, "only_in_b": 2, "differing_input": 1}
    figures = result["subtasks"]["1"]
    assert [figures[name] for name in ("rows", "changed", "fixed", "broken")] == [52, 12, 10, 1]
    assert (figures["a"]["correct"], figures["b"]["correct"], figures["difference"]) == (41, 50, round(9 / 51, 4))
    assert figures["p_value"] == pytest.approx(24 / 2048) and figures["significant"] and 0 < figures["ci95"][0] < 9 / 51
    assert result["subtasks"]["2"]["difference"] is None
    changes = [json.loads(line) for line in files.read(f"{folder}/changed.jsonl").splitlines()]
    assert [row["row"] for row in changes] == list(range(40, 52)) and changes[:3] == result["changes"]
    assert "A is significantly better" in recam("compare", b, a).out
    assert "0 answers changed" in recam("compare", a, a).out
    assert "is an input" in recam("compare", a, b, "--changes", f"{folder}/a/in/Task_1.jsonl").err


def test_runs_on_other_rows_are_refused(tmp_path, scored):
    a, b = (scored(tmp_path / name, {"rows.jsonl": [told(question=f"{name} @placeholder")]}) for name in "ab")
    refused = recam("compare", a, b)
    assert refused.code == 2 and "no scored row in common" in refused.err


@given(st.integers(0, 300), st.integers(0, 300))
def test_the_p_value_is_the_binomial_one(fixed, broken):
    tail = sum(math.comb(fixed + broken, count) for count in range(min(fixed, broken) + 1)) / 2 ** (fixed + broken)
    assert mcnemar(fixed, broken) == pytest.approx(min(1, 2 * tail))


def test_millions_of_rows_give_the_normal_approximation():
    assert mcnemar(2_001_960, 1_998_040) == pytest.approx(0.05, abs=1e-3)
    assert paired_interval(2_001_960, 1_998_040, 10**7) == pytest.approx((0, 2 * 3920e-7), abs=1e-7)


@pytest.mark.parametrize("copies", [["other.jsonl"], ["may/rows.jsonl", "june/rows.jsonl"]])
def test_a_copy_pairs_up_though_it_was_renamed_or_has_grown_or_lacks_labels(tmp_path, scored, copies):
    a = scored(tmp_path / "a", {"may/rows.jsonl": [told(1)]})
    b = scored(tmp_path / "b", {name: [told(int("june" in name), None)] for name in copies})
    assert recam("compare", a, b, "--json").json["subtasks"]["unspecified"]["fixed"] == 1


def test_holms_correction_keeps_the_order_of_the_p_values():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
