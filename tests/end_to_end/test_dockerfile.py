"""The Dockerfile's steps, without Docker: its files are copied into a folder, and its install is run from there."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.long
def test_its_files_suffice_and_its_install_resolves_to_the_tested_versions(tmp_path):
    lines = (ROOT / "Dockerfile").read_text().replace("/tmp/", f"{tmp_path}/").splitlines()
    steps = [shlex.split(line) for line in lines if line.startswith(("COPY", "RUN"))]
    *copies, (_, *install) = steps
    for _, _, *sources, target in copies:
        assert {f"!{source}" for source in sources} <= set((ROOT / ".dockerignore").read_text().split())
        for source in map(ROOT.joinpath, sources):
            if source.is_dir():
                shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                (tmp_path / "recam").mkdir(exist_ok=True)
                shutil.copy(source, target)

    def pip(*flags):
        return subprocess.run([sys.executable, "-m", *install, "--quiet", *flags], capture_output=True, check=True)

    # All else is installed here already, at the versions that the constraints name.
    planned = json.loads(pip("--dry-run", "--report", "-").stdout)["install"]
    assert [package["metadata"]["name"] for package in planned] == ["recam"]
    pip("--no-deps", "--target", tmp_path / "site")
    assert (tmp_path / "site/recam/report/templates/report.html").exists()
