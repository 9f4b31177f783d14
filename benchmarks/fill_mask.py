"""Rows a second of `recam score`, start-up included, against Transformers' fill-mask pipeline in the same run.

python benchmarks/fill_mask.py Task_1_dev.jsonl Task_2_dev.jsonl --output runs/benchmark
"""

import argparse
import json
import subprocess
import sys
import time

from transformers import logging, pipeline

from recam.records import GAP, Question
from recam.settings import PRESETS, Preset
from recam.store import files, models
from recam.store.shards import list_shards
from recam.store.slices import read_shard


def pipeline_rate(model: str, questions: list[Question], sample_size: int) -> float:
    """In fp32, one row at a time. Loading and one warm-up row are not counted."""
    logging.set_verbosity_error()  # it warns of every target
    fill_mask = pipeline("fill-mask", model, dtype="float32")
    tokenizer = fill_mask.tokenizer

    def text(question: Question) -> str:
        return f"{question.text.replace(GAP, tokenizer.mask_token)} {question.passage}"

    def answer(question: Question) -> None:
        targets = [f" {option}" for option in question.options]
        fill_mask(text(question), targets=targets, tokenizer_kwargs={"truncation": True})

    # The pipeline is too slow for every row, so it gets evenly spaced quantiles of their lengths.
    by_length = sorted(questions, key=lambda question: len(tokenizer(text(question)).input_ids))
    sample = [by_length[(2 * index + 1) * len(by_length) // (2 * sample_size)] for index in range(sample_size)]
    answer(sample[0])
    started = time.perf_counter()
    for question in sample:
        answer(question)
    return sample_size / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--output", required=True, help="a new folder for recam's results")
    parser.add_argument("--model", default=PRESETS[Preset.PAPER].model)
    parser.add_argument("--system", default="mlm", choices=["mlm", "top5"], help="either reads the passage")
    parser.add_argument("--sample", type=int, default=60, help="rows for the pipeline")
    arguments = parser.parse_args()
    if files.walk(files.normalize(arguments.output)):
        parser.error("--output is not empty, and reused results would spoil the timing")
    folder = models.fetch(models.pin(arguments.model))  # neither side pays for the download

    command = ["score", *arguments.inputs, "--output", arguments.output, "--model", arguments.model, "--json"]
    command += ["--system", arguments.system, "--context", "passage"]
    started = time.perf_counter()
    finished = subprocess.run([sys.executable, "-m", "recam", *command], stdout=subprocess.PIPE, check=True)
    seconds = time.perf_counter() - started
    metrics = json.loads(finished.stdout)
    ours = metrics["rows"]["scored"] / seconds

    rows = [row for shard in list_shards(arguments.inputs, arguments.output) for row in read_shard(shard, None)]
    theirs = pipeline_rate(str(folder), [row for row in rows if isinstance(row, Question)], arguments.sample)
    rates = {"recam_rows_per_second": ours, "pipeline_rows_per_second": theirs, "ratio": ours / theirs}
    print(json.dumps({"recam_seconds": seconds, **rates, "subtasks": metrics["subtasks"]}, indent=2))


if __name__ == "__main__":
    main()
