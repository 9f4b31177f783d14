"""Test that a part of `make gpu-check` can fail, and then costs only itself."""

import subprocess
from contextlib import suppress

import psutil
import pytest
import torch

from benchmarks.gpu_check import agreement, speed, workspace
from benchmarks.gpu_check.__main__ import PARTS, plan
from benchmarks.gpu_check.results import Job
from benchmarks.gpu_check.supervisor import Part, run_parts
from recam.experiments.bench.timing import Contender, LoadedContender, Timing, benchmark
from tests.helpers import FP32, read_json


def part(name, **others):
    return Part(name, f"tests.experiments.parts:{name}", 600, **others)


def test_a_part_that_hangs_or_fails_says_where_and_the_others_go_on(tmp_path, monkeypatch):
    wait = subprocess.Popen.wait

    def out_of_time_once_it_hangs(process, timeout):
        while "hangs" in process.args and timeout >= 600:
            with suppress(subprocess.TimeoutExpired):
                return wait(process, 0.05)
            if read_json(tmp_path / "hangs.json")["findings"]:
                timeout = 0.1
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", out_of_time_once_it_hangs)
    parts = [*map(part, ("hangs", "crashes", "raises", "disagrees", "passes")), part("needs", packages=["no_ray"])]
    hung, crashed, raised, disagreed, passed, skipped = results = run_parts(parts, "tiny", tmp_path, tmp_path)
    statuses = [read_json(tmp_path / f"{result.part}.json")["status"] for result in results]
    assert statuses == ["timed out", "failed", "failed", "failed", "passed", "skipped"]
    assert "in hangs" in (tmp_path / "hangs.log").read_text()
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(hung.findings["daemon"]).status() == psutil.STATUS_ZOMBIE
    assert "code 7" in crashed.problems[0] and raised.problems == ["ValueError: no such kernel"]
    assert (disagreed.problems, passed.findings, skipped.notes) == (
        ["too far"],
        {"size": "tiny"},
        ["Not installed: no_ray."],
    )
    assert len(run_parts([part("raises", is_needed_by_all=True), part("passes")], "tiny", tmp_path, tmp_path)) == 1


@pytest.mark.parametrize("names", [[part.name for part in PARTS], ["ray-data"]])
def test_the_limits_add_up_to_less_than_eight_minutes(names):
    assert 7 * 60 < sum(part.seconds for part in plan(names, "real")) < 8 * 60


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_real_size_is_refused(tmp_path):
    [finding] = workspace.write_models(Job("real", tmp_path, tmp_path))
    assert "no GPU" in finding.problem and "SIZE=tiny" in finding.problem


def test_a_fallback_fails_a_timing():
    fallen = Contender("recam", lambda: LoadedContender("", lambda rows: Timing(1, rows, fallback="no kernel")))
    assert "no kernel" in speed.finding("scoring", benchmark([fallen], [[0]], FP32, None)).problem


def test_one_small_wrong_gradient_or_none_at_all_is_a_disagreement():
    exact = {"large": torch.full((9,), 100.0), "usual": torch.ones(9), "small": torch.full((9,), 0.05)}
    nothing = {name: torch.zeros(9) for name in exact}

    def problem(gradients, exact):
        return agreement.within("gradients", agreement.gradient_error(gradients, exact), 0.03).problem

    assert not problem(exact, exact)
    assert problem({**exact, "small": torch.zeros(9)}, exact) and problem(nothing, nothing)
