"""Measure how the cost of a folder of results grows with its shards, nights and rows. `benchmarks.growth` runs this.

A stand-in answers the rows that only set a case up. What is measured is the command itself, with its Ray and its model.
"""

import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import pyarrow.parquet as pq

import recam
from benchmarks.corpus_size import WORDS, measure, write_corpus
from recam.core.records import Answer
from recam.inputs.slices import SliceReader
from recam.scoring.maintenance import report_quietly
from recam.scoring.slice_tasks import open_slice, plan_shard
from recam.storage import files

Figures = Iterator[tuple[str, dict[str, float]]]
BUCKET: str | None = None


def set_up(corpus: Path | str, results: Path | str, model: Path, with_report: bool = True) -> None:
    """Score the corpus into `results` quickly, with a stand-in in this process in place of Ray and the model."""

    def score_shards(_options: Any, folder: Any, shared: Any, *_: Any) -> tuple[list[Any], list[Any]]:
        reusable, random = folder.reusable(), Random(shared.run_id)
        for task in (task for work in folder.work() for task in plan_shard(work, (reusable, shared))):
            opened = open_slice(task, SliceReader(), shared)
            sureness = (random.uniform(0.5, 1) for _ in opened.questions)
            opened.settle([Answer(0, (sure, 1 - sure), "stand-in", False) for sure in sureness], shared)
            opened.commit(shared)
        return [], []

    logging.getLogger("recam").setLevel(logging.ERROR)
    with (
        patch("recam.scoring.pool.score_shards", score_shards),
        patch.multiple("recam.scoring.workers", DRIVER_FILES=sys.maxsize, DRIVER_BYTES=sys.maxsize),
        patch("recam.scoring.job.report_quietly", report_quietly if with_report else lambda *_: None),
    ):
        recam.score(corpus, results, model=model, nightly=True)


def night(corpus: Path | str, results: Path | str, model: Path, scratch: Path) -> dict[str, float]:
    """Measure `recam nightly`, and count its driver's requests, apart from those that keep the lease alive."""
    counts = scratch / "requests.json"
    arguments = ["nightly", corpus, "--output", results, "--model", model, "--workers", 1]
    figures = measure([sys.executable, "-m", "benchmarks.count_requests", str(counts), *map(str, arguments)])
    return figures | json.loads(counts.read_text())


def outputs(folder: Path, name: str) -> dict[str, str]:
    """Return where a case's results go, by the name of the storage: on a disk, and in S3 if there is a bucket."""
    return {"a disk": str(folder / name), **({"S3": f"{BUCKET}/{folder.name}-{name}"} if BUCKET else {})}


def require_rows(results: Path | str, rows: int) -> None:
    """End the program unless the results hold exactly `rows` predictions, each for another row."""
    stored = recam.read_predictions(results, columns=["source", "row"])
    if not len(stored) == len(stored.group_by(["source", "row"]).aggregate([])) == rows:
        sys.exit(f"{results} does not hold each row once.")


def shards(folder: Path, model: Path) -> Figures:
    """Measure a night with nothing new, on results of 100 shards and of 1,000."""
    for count in (100, 1000):
        corpus, results = folder / f"{count}-in", folder / f"{count}-out"
        write_corpus(corpus, 100 * count, count)
        set_up(corpus, results, model)
        figures = night(corpus, results, model, folder)
        require_rows(results, 100 * count)
        yield f"{count} shards of 100 rows, nothing new", figures | {"files": len(list(results.glob("predictions/*")))}


def publishing(folder: Path, model: Path) -> Figures:
    """Measure a night that scores 10 new shards into S3, and one that scores 40. It needs a bucket."""
    if not BUCKET:
        return
    for count in (10, 40):
        corpus, results = folder / f"{count}-in", f"{BUCKET}/publishing-{count}"
        write_corpus(corpus, 512 * count, count)
        yield f"{count} new shards of 16 slices, in S3", night(corpus, results, model, folder)
        require_rows(results, 512 * count)


def nights(folder: Path, model: Path) -> Figures:
    """Measure one night after 9 earlier nights, and one after 1,001.

    Each night brings one shard of 100 rows, and the shard before it expires.
    """
    corpus, history = folder / "in", folder / "history"

    def arrive(number: int) -> None:
        files.delete_matching(str(corpus), ".*")
        random = Random(number)
        texts = (" ".join(random.choices(WORDS, k=20)) for _ in range(100))
        rows = (
            {"article": text, "question": "@placeholder", "options": WORDS[:2], "label": row % 2}
            for row, text in enumerate(texts)
        )
        files.write(f"{corpus}/{number:04}.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows).encode())

    for number in range(1, 1001):
        arrive(number)
        set_up(corpus, history, model, with_report=False)
        if number not in (8, 1000):
            continue
        for place, results in outputs(folder, str(number)).items():
            stored = files.walk(str(history))
            files.in_parallel(
                files.copy,
                (file.uri for file in stored),
                (f"{results}/{files.relative(file.uri, str(history))}" for file in stored),
            )
            arrive(number + 1)
            set_up(corpus, results, model)  # which checks the copied files, and writes a report
            arrive(number + 2)
            yield f"night {number + 2}, on {place}", night(corpus, results, model, folder)
            require_rows(results, 100 * (number + 2))


def compaction(folder: Path, model: Path) -> Figures:
    """Measure the night after the input's shards were joined into one file, and check that no row is scored again."""
    for rows in (100_000, 1_000_000):
        corpus, results = folder / f"{rows}-in", folder / f"{rows}-out"
        write_corpus(corpus, rows, rows // 10_000)
        set_up(corpus, results, model)
        originals = sorted(corpus.iterdir())
        with (corpus / "all.jsonl").open("wb") as compacted:
            for original in originals:
                compacted.write(original.read_bytes())
                original.unlink()
        yield f"{rows} rows are compacted", night(corpus, results, model, folder)
        require_rows(results, rows)
        if set(pq.read_table(results / "predictions", columns=["decided_by"])[0].unique().to_pylist()) != {"stand-in"}:
            sys.exit(f"Rows of {results} were scored again.")


CASES = (shards, publishing, nights, compaction)
