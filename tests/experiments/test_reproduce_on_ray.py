import re

import pytest

from recam.core.options import ModelChoices
from recam.core.records import GAP
from recam.inference.choose import choose_system
from recam.inputs import official
from recam.report.reproduction import print_reproduction
from recam.storage import files
from recam.training import job
from tests.helpers import colour_rows, read_json, read_predictions, recam, write_rows

pytestmark = pytest.mark.usefixtures("local_ray")


def write_official(folder):
    for number, file in enumerate(official.FILES):
        if file.split in ("trial", "dev"):
            write_rows(f"{folder}/{file.name}", colour_rows(40 if file.split == "trial" else 10, number))


@pytest.mark.long
def test_a_head_is_embedded_trained_on_two_workers_and_scored_on_s3_and_a_rerun_repeats_nothing(
    bert, bucket, monkeypatch
):
    write_official(f"{bucket}/data")
    monkeypatch.setattr("recam.report.progress._LINE_SECONDS", 0)
    cached, fit = [], job.run_on_workers

    def cache_files():
        return sum(file.uri.endswith(".parquet") for file in files.walk(f"{bucket}/out/embeddings"))

    monkeypatch.setattr(job, "run_on_workers", lambda *given: cached.append(cache_files()) or fit(*given))
    flags = ("--only", "bert-s-cosine", "--bert-model", bert, "--epochs", 10, "--workers", 2, "--json")
    command = ("reproduce", "--data", f"{bucket}/data", "--output", f"{bucket}/out", *flags)
    first = recam(*command)
    result = first.json
    assert re.search(r"embedding (\d+) rows.*\n\1 of \1 rows, .* left", first.err)
    [table] = result["tables"]
    figures = table["rows"][0]["figures"]
    assert [(figure["labelled"], figure["accuracy"] >= 0.9, figure["paper"]) for figure in figures.values()] == [
        (10, True, 0.34),
        (10, True, 0.31),
    ]
    assert read_json(f"{figures['1']['runs'][0]}/metrics.json")["subtasks"]["1"]["correct"] == figures["1"]["correct"]
    by_name = choose_system("bert-s", ModelChoices(model=f"{bucket}/out/systems/bert-s-cosine-2"), [])
    assert by_name.stages[0].similarity == "cosine"
    # A file from each Ray Data job and each scoring run, and none from training.
    assert [*cached, cache_files()] == [1, 3, 4]
    assert recam(*command).json == result == read_json(f"{bucket}/out/reproduce.json") and len(cached) == 2


@pytest.mark.usefixtures("worker_in_process")
def test_the_variants_of_best_learn_from_both_subtasks_and_share_their_members(roberta, tmp_path, monkeypatch, capsys):
    write_official(tmp_path / "data")
    flags = ("--only", "best,best-no-in-passage", "--model", roberta, "--folds", "--json")
    finished = recam("reproduce", "--data", tmp_path / "data", "--output", tmp_path / "out", *flags)
    [table] = finished.json["tables"]
    assert [figure["labelled"] for row in table["rows"] for figure in row["figures"].values()] == [10] * 4
    assert finished.err.count("Training mlm on") == 2 and finished.err.count("Scoring 14 rows") == 4
    whole, without = (
        read_json(tmp_path / f"out/fold-1/systems/{row['name']}-both/system.json") for row in table["rows"]
    )
    assert whole["system"]["trained_on"] == ["1", "2"]
    assert (whole["in_passage"], without["in_passage"]) == (True, False)
    monkeypatch.setenv("COLUMNS", "80")
    print_reproduction(finished.json)
    printed = capsys.readouterr().out
    assert "best-no-in-passage" in printed and "have their own recipe" in printed and "…" not in printed


@pytest.mark.usefixtures("worker_in_process")
def test_a_trained_summarizer_serves_as_a_summarizer_and_not_as_a_system(roberta, t5, tmp_path):
    rows, folder = write_rows(tmp_path / "rows.jsonl", colour_rows(20)), tmp_path / "summarizer"
    flags = ("--model", t5, "--epochs", 8, "--learning-rate", 5e-3, "--holdout", 0, "--evaluations-per-epoch", 1)
    pairs = [
        {"article": row["article"], "summary": row["question"].replace(GAP, "green")} for row in colour_rows(20, 1)
    ]
    flags += ("--train", write_rows(tmp_path / "pairs.jsonl", pairs))
    assert recam("train", "summarizer", "--train", rows, "--output", folder, *flags).code == 0
    assert "Give it as --summarizer" in recam("score", rows, "--output", tmp_path / "out", "--system", folder).err
    flags = ("--model", roberta, "--summarizer", folder, "--context", "summary")
    assert recam("score", rows, "--output", tmp_path / "out", *flags).code == 0
    assert all(row["summary"].startswith("The ferry") for row in read_predictions(tmp_path / "out"))
