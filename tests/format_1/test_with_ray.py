"""New work builds on the caches and slices that the first release wrote."""

import shutil
from copy import deepcopy

import duckdb
import pyarrow.parquet as pq
import pytest

from recam.storage import files
from tests.format_1 import release
from tests.format_1.release import BUCKET, S3, assert_holds
from tests.helpers import colour_rows, read_json, read_predictions, read_rejections, recam, write_rows

pytestmark = pytest.mark.usefixtures("local_ray", "worker_in_process")


def test_a_missing_slice_is_scored_as_it_was_and_needs_no_new_summary(stored, s3, unpacked):
    then, results = unpacked / "results/cascade", f"{S3}/results/cascade"
    [last] = then.glob("predictions/*-00001-of-00002.parquet")
    key = str(last.relative_to(unpacked))
    s3.delete_object(Bucket=BUCKET, Key=key)
    rows = release.run("results/cascade").json["rows"]
    # Three of the slice's rows are reused, since they are in dev.jsonl too.
    assert (rows["read"], rows["scored"], rows["rejected"], rows["reused"]) == (56, 55, 1, 51)
    assert_holds(read_predictions(results), read_predictions(then))
    [now], [before] = read_rejections(results), read_rejections(then)
    assert now.pop("reason").startswith(before.pop("reason")) and now == before | {"excerpt": ""}
    assert [changed for changed in stored.changes() if "/summaries/" in changed] == []


@pytest.mark.parametrize("flags", [(), ("--keep-columns", "subtask"), ("--retry-rejected",)])
def test_old_and_new_rows_read_as_one_table(stored, unpacked, tmp_path, flags):
    then, results = read_predictions(unpacked / "results/cascade"), f"{S3}/results/cascade"
    night = release.run("results/cascade", write_rows(f"{S3}/in/new.jsonl", colour_rows(2)), *flags).json["night"]
    assert (night["rows"]["reused"], night["new"]["scored"]) == (55, 2)
    now = read_predictions(results)
    assert_holds(now[:55], then)
    assert [row["run"] for row in now] == [None] * 55 + [night["run"]] * 2
    for file in files.walk(f"{results}/predictions"):
        files.copy(file.uri, str(tmp_path / files.basename(file.uri)))
    assert len({str(pq.read_schema(path)) for path in tmp_path.iterdir()}) == 1
    assert duckdb.sql(f"SELECT count(*), count(run) FROM '{tmp_path}/*.parquet'").fetchall() == [(57, 2)]
    assert recam("evaluate", results, "--json").json["rows"]["scored"] == 57


def test_summaries_of_a_passages_thirds_come_from_the_cache(stored, unpacked, tmp_path):
    assert release.run("results/flags", "--summary-cache", f"{S3}/results/flags/summaries", output=tmp_path).code == 0
    assert_holds(read_predictions(tmp_path), read_predictions(unpacked / "results/flags"))
    assert stored.changes() == set()


@pytest.mark.usefixtures("stored")
def test_a_summarizer_on_a_disk_finds_its_summaries(unpacked, tmp_path):
    cache = shutil.copytree(unpacked / "summaries-from-disk", tmp_path / "cache")
    [file] = cache.rglob("*.parquet")
    table = pq.read_table(file)
    pq.write_table(table.set_column(1, "summary", [["Planted."] * len(table)]), file)
    assert release.score_with_summarizer_on_disk(unpacked, tmp_path / "out", cache).code == 0
    assert [row["summary"] for row in read_predictions(tmp_path / "out")] == ["Planted."] * 16


def test_vectors_come_from_the_cache(stored, unpacked, tmp_path):
    flags = ("--system", f"{S3}/trained/mlp", "--embedding-cache", f"{S3}/trained/mlp/embeddings")
    assert recam("score", f"{S3}/in/dev.jsonl", "--output", tmp_path, *flags, "--precision", "fp32").code == 0
    assert_holds(read_predictions(tmp_path), read_json(unpacked / "answers.json")["answers"]["mlp"][:16])
    assert stored.changes() == set()


def test_reproducing_again_trains_and_scores_nothing(stored, printed):
    tables = deepcopy(printed["papers"]["tables"])
    figures = list(tables[0]["rows"][0]["figures"].values())
    runs = [figure.pop("run") for figure in figures]
    for figure, run in zip(figures, runs, strict=True):
        figure["runs"] = [run]
    assert_holds(release.run("papers").json["tables"], tables)
    assert [key for key in stored.changes() if "/systems/" in key or "/embeddings/" in key] == []
    assert [read_json(f"{run}/metrics.json")["rows"]["reused"] for run in runs] == [8, 8]
