"""The folders of both releases open whole, and become format 2 without any scoring, whatever dies."""

import itertools
import json
import shutil
import tarfile

import pytest

import recam as library
from recam.storage import files
from tests.format_1 import extended, release
from tests.format_1.conftest import Bucket
from tests.format_1.extended import BAD, GATE, SCENARIOS, A, B, StoredCorpus
from tests.format_1.release import S3, assert_holds
from tests.helpers import read_json, read_predictions, read_rejections, recam, write_rows
from tests.outputs.test_privacy import places_of
from tests.stand_in import Corpus, dying, ids, rows

EXIT_CODES = {"hold": 3}


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    with tarfile.open(extended.ARCHIVE) as packed:
        packed.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def shown(archive):
    return json.loads((archive / "printed.json").read_text())


@pytest.fixture(scope="session")
def _extended_bucket(moto, s3, archive):
    return Bucket(s3, archive, extended.BUCKET)


@pytest.fixture
def bucket(_extended_bucket):
    _extended_bucket.restore()
    return _extended_bucket


def model_of(scenario):
    return "other" if scenario == "overwritten" else "good"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_commands_that_read_show_what_they_showed_and_change_nothing(bucket, shown, scenario):
    corpus = StoredCorpus(scenario)
    for command in ("evaluate", "analyze", "status"):
        assert_holds(recam(command, corpus.output, "--json").json, shown[scenario][command])
    assert_holds(library.read_predictions(corpus.output).to_pylist(), shown[scenario]["predictions"])
    assert corpus.run("--dry-run", "--json", model=model_of(scenario)).json["to_read"]["shards"] == (
        scenario == "died-scoring"
    )
    assert corpus.rollback("--dry-run", code=None).code == (0 if "rolled_back" in shown[scenario] else 2)
    assert bucket.changes() == set() or scenario == "died-publishing"  # which any command has always finished


@pytest.mark.usefixtures("bucket")
@pytest.mark.parametrize("scenario", [scenario for scenario in SCENARIOS if scenario != "died-scoring"])
def test_a_rerun_scores_nothing_keeps_every_row_and_can_still_take_the_step_back(shown, scenario):
    corpus = StoredCorpus(scenario)
    corpus.run(model=model_of(scenario), code=EXIT_CODES.get(scenario, 0))
    assert (corpus.asked, corpus.record()["new"]["scored"]) == ([], 0)
    assert_holds(corpus.predictions(), shown[scenario]["predictions"])
    assert read_rejections(corpus.output) == shown[scenario]["rejections"]
    assert_holds(corpus.metrics().get("held", []), shown[scenario]["evaluate"].get("held", []))
    assert not files.matching(corpus.output, r"(ledger|held|staging|\.previous).*|.*-of-.*(?<!\.parquet)")
    if "rolled_back" in shown[scenario]:
        for _ in range(2 if scenario == "changed" else 1):  # its later shard is a step of its own
            corpus.rollback()
        assert_holds(
            corpus.predictions(), [row for row in shown[scenario]["rolled_back"] if "later.jsonl" not in row["source"]]
        )


@pytest.mark.usefixtures("bucket")
def test_a_rollback_after_the_upgrade_takes_the_last_shard_first_and_no_append_brings_it_back():
    corpus = StoredCorpus("changed")
    assert corpus.rollback("--json").json["shards"] == {f"{corpus.input}/later.jsonl": {"before": 2, "after": 0}}
    before = corpus.published()
    corpus.write("later.jsonl", rows("later", 3))
    corpus.run(code=3)
    assert corpus.published() == before


@pytest.mark.usefixtures("bucket")
def test_held_refused_and_unfinished_work_goes_on_without_scoring_it_again():
    held, refused, unfinished = map(StoredCorpus, ("hold", "refused", "died-scoring"))
    held.write("held.jsonl", rows("held", 3, label=-1))
    assert "lost their labels" in held.run(code=3).err
    held.run("--accept")
    assert held.asked == [] and set(ids(BAD, rows("held", 3))) <= set(held.published())
    refused.run("--overwrite", model="poor", code=3)
    refused.run("--overwrite", "--accept", *GATE, model="poor")
    assert (refused.asked, refused.answered_by()) == ([], {"poor"})
    unfinished.run()
    assert sorted(unfinished.asked) == ids(rows("c", 40)[32:])


@pytest.mark.usefixtures("bucket")
def test_a_compaction_on_the_night_of_the_upgrade_scores_nothing():
    corpus = StoredCorpus("vanished")
    files.delete(f"{corpus.input}/a.jsonl")
    corpus.write("all.jsonl", A + B)
    corpus.run()
    assert (corpus.asked, corpus.published()) == ([], ids(A, B, rows("wrong", 1)))


@pytest.mark.usefixtures("bucket")
def test_stored_excerpts_stay_until_their_owner_drops_them():
    corpus = StoredCorpus("columns")
    corpus.write("b.jsonl", [*B, {"article": "A row without a question."}, *rows("wrong", 1, label=1), *rows("c", 1)])
    corpus.run()
    assert recam("vacuum", corpus.output).code == 0
    assert [row["passage_excerpt"] for row in corpus.predictions() if row["id"] == "wrong0"] == ["wrong0"]
    corpus = StoredCorpus("vanished")
    assert recam("vacuum", corpus.output).code == 0 and places_of("A row without a question", corpus.output)
    assert recam("vacuum", corpus.output, "--drop-excerpts").code == 0
    assert places_of("A row without a question", corpus.output) == []
    assert {row["passage_excerpt"] for row in corpus.predictions()} == {None} and len(corpus.predictions()) == 46


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["hold", "died-publishing"])
def test_the_upgrade_survives_a_kill_at_any_write(archive, shown, tmp_path, scenario):
    # This works on a copy on a disk. A rollback that has nothing to go back to is the shortest way to upgrade.
    corpus = Corpus(str(tmp_path), None)
    for changes in itertools.count():
        shutil.rmtree(corpus.output, ignore_errors=True)
        shutil.copytree(archive / scenario / "out", corpus.output)
        with dying(changes) as process:
            corpus.rollback("--to", "none", code=None)
        assert_holds(library.read_predictions(corpus.output).to_pylist(), shown[scenario]["predictions"])
        corpus.rollback("--to", "none", code=2)
        assert_holds(corpus.predictions(), shown[scenario]["predictions"])
        assert corpus.held() == sum(hold["rows"] for hold in shown[scenario]["status"]["held"])
        corpus.rollback()
        assert_holds(corpus.predictions(), shown[scenario]["rolled_back"])
        if not process.died:
            break
    assert changes > 15


def test_a_new_folder_has_the_documents_by_which_both_releases_refuse_it(local_corpus):
    local_corpus.write("a.jsonl", A)
    local_corpus.run(stop_after=0)
    for name in ("run.json", ".publishing/plan.json"):
        assert read_json(f"{local_corpus.output}/{name}")["format_version"] == 2


@pytest.mark.usefixtures("stored", "local_ray", "worker_in_process")
def test_rows_of_the_first_release_get_their_keys_from_the_input(unpacked):
    results, lines = f"{S3}/results/hub", files.read(f"{S3}/in/dev.jsonl").splitlines()
    assert release.run("results/hub").code == 0
    files.delete(f"{S3}/in/dev.jsonl")
    moved = write_rows(f"{S3}/in/moved.jsonl", map(json.loads, reversed(lines)))
    flags = ("--model", release.HUB_MODEL, "--precision", "fp32", "--json")
    assert recam("score", moved, "--output", results, *flags).json["rows"]["reused"] == 16
    assert [row["source"] for row in read_predictions(results)] == [moved] * 16


@pytest.mark.usefixtures("stored", "local_ray", "worker_in_process")
def test_a_shard_that_has_grown_since_the_first_release_scored_it_has_only_its_added_rows_judged():
    files.write(
        uri := f"{S3}/in/dev.jsonl", files.read(f"{S3}/in/train.jsonl").splitlines()[0] + b"\n" + files.read(uri)
    )
    night = release.run("results/cascade").json["night"]
    assert (night["new"]["scored"], night["lost"], night["rows"]["scored"]) == (1, {}, 56)
