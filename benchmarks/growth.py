"""Measure how memory and time grow with each kind of input, by a small case and a large one of each.

python -m benchmarks.growth --output runs/growth
"""

import argparse
import csv
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import results_growth
from benchmarks.corpus_size import WORDS, measure, write_model
from recam.core.formats import ModelRef
from recam.core.records import Summary
from recam.inputs.slices import read_shard
from recam.storage import files
from recam.storage.cache_files import Caches, merge_small_files
from recam.storage.caches import SummaryCache

Figures = Iterator[tuple[str, dict[str, float]]]
MEGABYTE = 200_000  # words
RANDOM = Random(0)


def words(count: int) -> str:
    return " ".join(RANDOM.choices(WORDS, k=count))


def row(passage: int = 330, question: int = 20, options: int = 5, option: int = 1) -> dict[str, Any]:
    """Return a random row whose passage, question and options have the given numbers of words."""
    choices = [f"{words(option - 1)} {last}".strip() for last in RANDOM.sample(WORDS, options)]
    return {"article": words(passage), "question": f"{words(question)} @placeholder", "options": choices, "label": 0}


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w") as lines:
        lines.writelines(f"{json.dumps(fields)}\n" for fields in rows)
    return path


def recam(*arguments: object) -> dict[str, float]:
    """Run a recam command on one worker, and return its seconds and peak memory."""
    return measure([sys.executable, "-m", "recam", *map(str, arguments), "--workers", "1"])


def one_row(folder: Path, _model: Path) -> Figures:
    """Measure scoring one ordinary row, alone and beside rows of a megabyte.

    The model is RoBERTa-base, since the tokenizer matters.
    """
    cases = {
        "an ordinary row": [],
        "a 1 MB question, 26 long options, a 1 MB passage": [
            row(0, MEGABYTE, 26),
            row(0, 20, 26, MEGABYTE // 26),
            row(MEGABYTE, 20, 26),
        ],
    }
    for number, (name, rows) in enumerate(cases.items()):
        shard = write_rows(folder / f"{number}.jsonl", [row(), *rows])
        yield name, recam("score", shard, "--preset", "small", "--output", folder / str(number))


def long_passages(folder: Path, model: Path) -> Figures:
    """Measure scoring a few, and then many, passages of a megabyte."""
    for count in (32, 1024):
        shard = write_rows(folder / f"{count}.jsonl", [row(MEGABYTE)] * count)
        yield f"{count} passages of 1 MB", recam("score", shard, "--model", model, "--output", folder / str(count))


def training_rows(folder: Path, model: Path) -> Figures:
    """Measure training on 20,000 rows and on 200,000."""
    for count in (20_000, 200_000):
        shard = write_rows(folder / f"{count}.jsonl", (row() for _ in range(count)))
        flags = ["--model", model, "--batch-size", 256, "--max-tokens", 128, "--no-dropout"]
        yield f"{count} training rows", recam("train", "mlm", "--train", shard, *flags, "--output", folder / str(count))


def summary_cache(folder: Path, _model: Path) -> Figures:
    """Count the reads that one look-up in the summary cache takes, after 100 nights and after 1,000."""
    model = ModelRef(name="summarizer", revision="0", on_hub=True)
    for night in range(1, 1001):
        cache = SummaryCache(str(folder), model)
        cache.add({RANDOM.randbytes(32): Summary(words(25), False) for _ in range(200)})
        cache.save()
        merge_small_files(Caches(str(folder)))
        if night in (100, 1000):
            with patch.object(files, "_read_range", wraps=files._read_range) as read:
                SummaryCache(str(folder), model).find([bytes(32)])
            yield f"{night} nights of 200 summaries", {"reads": read.call_count}


def readers(folder: Path, _model: Path) -> Figures:
    """Measure how many times as much CPU time each file format takes to read when the input is ten times as large."""
    fields = row()

    def table(path: Path, size: int) -> None:
        with path.open("w") as file:
            csv.writer(file).writerows([list(fields), *[list(fields.values())] * size])

    writers: dict[str, Callable[[Path, int], object]] = {
        "rows.jsonl": lambda path, size: write_rows(path, [fields] * size),
        "array.json": lambda path, size: path.write_text(json.dumps([fields] * size)),
        "rows.csv": table,
        "rows.parquet": lambda path, size: pq.write_table(pa.Table.from_pylist([fields] * size), path),
        "spaces.json": lambda path, size: path.write_text(
            json.dumps([fields | {"article": "}" + " " * 40 * size}] * 50)
        ),
        "quotes.csv": lambda path, size: path.write_text("article,question,options\n" + 'a","b\n' * size),
    }
    for name, write in writers.items():
        seconds = []
        for size in (2000, 20_000):
            write(folder / name, size)
            shard, started = files.stat(str(folder / name)), time.process_time()
            assert shard and sum(1 for _ in read_shard(shard, None))
            seconds.append(time.process_time() - started)
        yield name, {"times_as_long": round(seconds[1] / seconds[0], 1)}


CASES = {
    measurement.__name__: measurement
    for measurement in (one_row, long_passages, training_rows, summary_cache, readers, *results_growth.CASES)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=CASES)
    parser.add_argument("--output", required=True, type=Path, help="a new folder; it gets about 4 GB")
    parser.add_argument("--bucket", help="a new s3:// folder, for the cases that also count requests")
    arguments = parser.parse_args()
    results_growth.BUCKET = arguments.bucket
    arguments.output.mkdir(parents=True)
    write_model(model := arguments.output / "model")
    for name in arguments.only or CASES:
        (arguments.output / name).mkdir()
        for description, figures in CASES[name](arguments.output / name, model):
            print(json.dumps({"case": description, **figures}), flush=True)


if __name__ == "__main__":
    main()
