"""A partitioned corpus with its own names, summarized and scored from S3 as it is."""

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest
import ray
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import recam as library
from recam.storage import files
from tests.formats import parquet, saved
from tests.helpers import arrow_location, colour_rows, read_json, read_predictions, read_rejections, recam, write_rows
from tests.tiny import SAMPLE

pytestmark = pytest.mark.usefixtures("local_ray")

CORPUS = [
    {
        "doc_id": 1000 + number,
        "url": f"https://example.com/{number}",
        "body": row["article"] if number else None,
        "cloze": row["question"].replace("@placeholder", "___"),
        "choices": row["options"],
        "gold": row["options"][row["label"]],
    }
    for number, row in enumerate(colour_rows(40))
]
FIELDS = {"article": "body", "question": "cloze", "options": "choices", "label": "gold"}


def table(uri):
    filesystem, path = arrow_location(uri)
    return pq.read_table(path, filesystem=filesystem)


def test_it_is_summarized_and_scored_in_one_command_each_and_joins_on_its_id(bucket, roberta, pegasus):
    for day, rows in ((1, CORPUS[:35]), (2, CORPUS[35:])):
        saved(bucket, f"corpus/dt=2026-03-0{day}/part-0.parquet", parquet(rows))
    flags = [
        "--summarizer",
        pegasus,
        "--summary-cache",
        f"{bucket}/cache",
        "--keep-columns",
        "doc_id,dt",
        "--workers",
        1,
    ]
    flags += [f"--column={field}={name}" for field, name in FIELDS.items()]
    summarize = ["summarize", f"{bucket}/corpus", "--output", f"{bucket}/short", *flags]
    finished = recam(*summarize)
    assert "40 read, 39 summarized (0 reused), 1 rejected" in finished.out, finished.err
    assert "Summarizing 40 rows" in finished.err
    assert [(row["doc_id"], row["reason"]) for row in read_rejections(f"{bucket}/short")] == [
        (1000, "the passage is empty")
    ]
    cached = files.walk(f"{bucket}/cache")

    score = ["score", f"{bucket}/corpus", "--output", f"{bucket}/answers", "--model", roberta, "--context", "summary"]
    metrics = recam(*score, *flags, "--gap", "___", "--json").json
    assert metrics["subtasks"]["unspecified"]["labelled"] == 40 and files.walk(f"{bucket}/cache") == cached
    assert all(metrics["seconds"][step] > 0 for step in ("reading", "tokenizing", "summarizing", "scoring", "writing"))

    database = duckdb.connect()
    for name, folder in {"corpus": "corpus", "short": "short/predictions", "answers": "answers/predictions"}.items():
        database.register(name, table(f"{bucket}/{folder}"))
    joined = """SELECT count(*) FROM corpus c JOIN short s USING (doc_id) JOIN answers a USING (doc_id)
                WHERE a.options = c.choices AND a.summary = s.summary AND s.summary <> '' AND a.dt = c.dt"""
    assert database.sql(joined).fetchall() == [(39,)]
    assert table(f"{bucket}/short/predictions").column_names == [
        *("source", "row", "id", "subtask", "summary", "truncated", "passage_words", "run"),
        *("rouge_scores", "published_by", "dt", "doc_id"),
    ]
    assert "(39 reused)" in recam(*summarize, "--keep-columns", "url").out
    assert read_json(files.walk(f"{bucket}/short/history")[-1].uri).get("work", {"rows": 0})["rows"] == 0
    assert "holds summaries" in recam("evaluate", f"{bucket}/short").err
    assert "summarizer (" in recam("status", f"{bucket}/short").out and files.stat(f"{bucket}/short/report.html")


@pytest.mark.usefixtures("worker_in_process")
def test_length_and_beams_are_generates_and_have_a_cache_of_their_own(pegasus, tmp_path):
    passages = [row["article"] for row in colour_rows(5)]
    rows = write_rows(tmp_path / "a.jsonl", [{"passage": text, "label": "mine"} for text in passages])
    options = {"summarizer": pegasus, "precision": "fp32", "summary_cache": tmp_path / "cache", "keep_columns": "label"}
    library.summarize(rows, tmp_path / "out", **options)
    with pytest.raises(library.UsageError, match=r"summaries\.min_length was None, is 3"):
        library.summarize(rows, tmp_path / "out", min_length=3, **options)
    library.summarize(rows, tmp_path / "out", min_length=3, max_length=5, beams=3, overwrite=True, **options)
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(pegasus), AutoTokenizer.from_pretrained(pegasus)
    for row, passage in zip(read_predictions(tmp_path / "out"), passages, strict=True):
        with torch.no_grad():
            tokens = model.generate(
                **tokenizer(passage, return_tensors="pt"), min_new_tokens=3, max_new_tokens=5, num_beams=3
            )
        assert (row["summary"], row["label"]) == (
            " ".join(tokenizer.decode(tokens[0], skip_special_tokens=True).split()),
            "mine",
        )
    assert len(list((tmp_path / "cache/v1").iterdir())) == 2
    with pytest.raises(library.UsageError, match="writes at most"):
        library.summarize(rows, tmp_path / "long", max_length=100_000, **options)


def test_a_dataset_from_pandas_may_have_list_columns(roberta, tmp_path):
    frame = pd.read_parquet(saved(tmp_path, "a.parquet", parquet(CORPUS)).uri)
    options = {"model": roberta, "precision": "fp32", "column": FIELDS, "gap": "___"}
    got = library.score_dataset(ray.data.from_pandas(frame), workers=1, **options).take_all()
    assert [(row["answer"], list(row["choices"])) for row in sorted(got, key=lambda row: row["doc_id"])] == [
        (row.answer, list(row.choices)) for row in library.load(**options).predict(frame).itertuples()
    ]


@pytest.mark.usefixtures("worker_in_process")
def test_training_and_generating_read_the_same_flags(roberta, tmp_path):
    flags = [*(f"--column={field}={name}" for field, name in FIELDS.items()), "--model", roberta, "--json"]
    rows = saved(tmp_path, "a.parquet", parquet(CORPUS)).uri
    trained = recam("train", "mlm", "--train", rows, "--output", tmp_path / "mlm", "--gap", "___", *flags).json
    assert trained["rows"]["train"] + trained["rows"]["held_out"] == 40
    assert "System: mlm" in recam("status", tmp_path / "mlm").out
    assert recam("predict", rows, "--row", 1, "--gap", "___", *flags).json["label"] == CORPUS[1]["choices"].index(
        "green"
    )
    stories = write_rows(tmp_path / "stories.jsonl", [{"body": row["article"]} for row in SAMPLE[:8]])
    made = recam("data", "generate", stories, "--output", tmp_path / "made", "--column", "article=body", *flags[-3:])
    assert made.json["passages"]["read"] == 8
