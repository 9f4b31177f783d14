"""What the first release wrote still opens, gives the same answers, and is not made again."""

import dataclasses
import hashlib
import json
import re
import shutil

import pytest

import recam as library
from tests.format_1 import release
from tests.format_1.release import S3, assert_holds
from tests.helpers import read_json, read_predictions, recam


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    """Fail the test if Ray is started, as it would be by any scoring, training or generating."""
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started, so stored work was not reused"))


@pytest.mark.usefixtures("stored")  # a trained folder names its summarizer, which is in the bucket
@pytest.mark.parametrize("name", release.SYSTEMS)
def test_a_trained_folder_that_was_moved_gives_the_same_answers(name, unpacked):
    then = read_json(unpacked / "answers.json")
    now = library.load(**release.load_arguments(name, unpacked)).predict(then["questions"])
    assert_holds([dataclasses.asdict(prediction) for prediction in now], then["answers"][name])


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("command", release.READINGS)
def test_a_command_that_reads_prints_the_same(command, printed):
    assert_holds(recam(*command.split(), "--json").json, printed[command])


@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_a_copy_of_the_results_is_reported_on_from_its_ledger_or_its_slices(ledger, unpacked, printed, tmp_path):
    results = shutil.copytree(unpacked / "results/cascade", tmp_path / "results")
    (results / "report.html").unlink()
    if ledger == "lost":
        (results / "ledger.json").unlink()
    assert recam("report", results).code == 0
    page, [rejected] = (results / "report.html").read_text(), results.glob("rejected/*")
    assert "63.33%" in page and "58.33%" in page and read_json(rejected)["reason"] in page
    assert_holds(recam("analyze", results, "--json").json, printed[f"analyze {S3}/results/cascade"])


@pytest.mark.parametrize("folder", release.RESULTS)
def test_scoring_again_reuses_every_row(folder, stored, printed, unpacked):
    then, now = printed[folder], release.run(folder).json
    then = {**then, "rows": {**then["rows"], "reused": then["rows"]["scored"]}}
    night = then.pop("night", None)
    assert_holds(now, then)
    if night:
        assert_holds(now["night"], {"fingerprint": night["fingerprint"], "before": night["new"], "new": {"scored": 0}})
    assert_holds(read_predictions(f"{S3}/{folder}"), read_predictions(unpacked / folder))
    may_change = rf"{folder}/(?!summaries/).*"
    assert [key for key in stored.changes() if not re.fullmatch(may_change, key)] == []


@pytest.mark.parametrize("folder", [*release.TRAINED, "generated"])
def test_training_or_generating_again_changes_nothing(folder, stored, printed):
    assert_holds(release.run(folder).json, printed[folder])
    assert stored.changes() == set()


@pytest.mark.parametrize(
    ("folder", "flags", "cause"),
    [
        ("results/flags", "--reread-below 0.8", "reread_below was 0.9"),
        ("trained/mlm", "--top-layers 2", "top_layers was 1"),
        ("trained/best", "--temperature 2", "temperature was 1.5"),
        ("generated", "--seed 4", "other inputs or settings"),
    ],
)
def test_other_settings_are_refused_and_replace_nothing(folder, flags, cause, stored):
    refused = release.run(folder, *flags.split())
    assert refused.code == 2 and cause in refused.err
    assert stored.changes() == set()


@pytest.mark.usefixtures("stored")
def test_a_shard_on_a_disk_is_known_by_its_path_size_and_time(unpacked, tmp_path):
    """No archive can hold a path and a time, so a stored slice is renamed as the release would have named it."""

    def digest(text):
        return hashlib.sha256(json.dumps(text).encode()).hexdigest()[:16]

    shard, results = unpacked / "in/dev.jsonl", shutil.copytree(unpacked / "results/hub", tmp_path / "results")
    [part], version = results.glob("predictions/*"), f"{shard.stat().st_size}-{shard.stat().st_mtime_ns}"
    part.rename(part.with_name(f"{digest(str(shard))}-{digest(version)}-{part.name.split('-', 2)[2]}"))
    flags = ("--model", release.HUB_MODEL, "--precision", "fp32", "--dry-run", "--json")
    assert recam("score", shard, "--output", results, *flags).json["shards"]["finished"] == [str(shard)]
