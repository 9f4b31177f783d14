"""Run `make gpu-check` at the size that needs no GPU."""

import subprocess
import tarfile

import pytest

from benchmarks.gpu_check.__main__ import MODELS, PARTS
from tests.helpers import ROOT, read_json


@pytest.mark.ray
@pytest.mark.long
def test_every_part_passes_and_leaves_its_results(tmp_path):
    run = subprocess.run(
        ["make", "gpu-check", "SIZE=tiny", f"OUT={tmp_path}"], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert read_json(tmp_path / "summary.json") == {part.name: "passed" for part in (MODELS, *PARTS)}
    assert "x recam without Ray" in run.stdout and "x a plain loop" in run.stdout
    assert read_json(tmp_path / "ray-data.json")["findings"]["trained"]
    assert "gradients in bf16" in read_json(tmp_path / "agreement.json")["findings"]
    assert "aten::" in (tmp_path / "profile.summaries.txt").read_text()
    with tarfile.open(tmp_path / "ray-train.ray-logs.tar.gz") as logs:
        assert "./raylet.out" in logs.getnames()
