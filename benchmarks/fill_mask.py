"""Rows a second of `recam score`, start-up included, against Transformers' fill-mask pipeline in the same run.

A shared machine's speed drifts by more than the two differ from one run to the next. So they take turns: every few
seconds all of recam's processes are paused while the pipeline answers one row, and each is timed on its own turns.

python benchmarks/fill_mask.py Task_1_dev.jsonl Task_2_dev.jsonl --output runs/benchmark
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from transformers import logging, pipeline

from recam.records import GAP, Question
from recam.settings import PRESETS, Preset
from recam.store import files, models
from recam.store.shards import list_shards
from recam.store.slices import read_shard

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Pipeline:
    """In fp32, one row at a time. Its loading is not counted."""

    def __init__(self, model: str, questions: list[Question]) -> None:
        logging.set_verbosity_error()  # it warns of every target
        self._fill_mask = pipeline("fill-mask", model, dtype="float32")
        tokenizer = self._fill_mask.tokenizer
        by_length = sorted(questions, key=lambda question: len(tokenizer(self._text(question)).input_ids))
        # However many turns there are, these steps spread them evenly over the rows' lengths.
        self._rows = (by_length[int((0.5 + turn * _GOLDEN_RATIO) % 1 * len(by_length))] for turn in itertools.count())

    def seconds_for_a_row(self) -> float:
        self._answer(Question("", GAP, ("a", "the")))  # wakes its threads and its weights, untimed
        started = time.perf_counter()
        self._answer(next(self._rows))
        return time.perf_counter() - started

    def _text(self, question: Question) -> str:
        return f"{question.text.replace(GAP, self._fill_mask.tokenizer.mask_token)} {question.passage}"

    def _answer(self, question: Question) -> None:
        targets = [f" {option}" for option in question.options]
        self._fill_mask(self._text(question), targets=targets, tokenizer_kwargs={"truncation": True})


@contextmanager
def paused(root: psutil.Process) -> Iterator[None]:
    family = [root, *root.children(recursive=True)]
    try:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def take_turns(command: list[str], peer: Pipeline, turn_seconds: float) -> tuple[float, list[float]]:
    """The seconds that `command` ran, and those of each of the peer's rows."""
    ours, theirs = 0.0, [peer.seconds_for_a_row()]
    process = subprocess.Popen(command, stdout=sys.stderr)
    while True:
        started = time.perf_counter()
        with suppress(subprocess.TimeoutExpired):
            process.wait(turn_seconds)
        ours += time.perf_counter() - started
        if process.returncode is not None:
            break
        with paused(psutil.Process(process.pid)):
            theirs.append(peer.seconds_for_a_row())
    if process.returncode:
        sys.exit(process.returncode)
    return ours, theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--output", required=True, help="a new folder for recam's results")
    parser.add_argument("--model", default=PRESETS[Preset.PAPER].model)
    parser.add_argument("--system", default="mlm", choices=["mlm", "top5"], help="either reads the passage")
    parser.add_argument("--turn", type=float, default=30, help="seconds for recam between the pipeline's rows")
    arguments = parser.parse_args()
    if files.walk(files.normalize(arguments.output)):
        parser.error("--output is not empty, and reused results would spoil the timing")
    folder = models.fetch(models.pin(arguments.model))  # neither side pays for the download
    rows = [row for shard in list_shards(arguments.inputs, arguments.output) for row in read_shard(shard, None)]
    peer = Pipeline(str(folder), [row for row in rows if isinstance(row, Question)])

    command = [sys.executable, "-m", "recam", "score", *arguments.inputs, "--output", arguments.output]
    command += ["--model", arguments.model, "--system", arguments.system, "--context", "passage"]
    seconds, peer_seconds = take_turns(command, peer, arguments.turn)
    metrics = json.loads(files.read(files.join(files.normalize(arguments.output), "metrics.json")))
    ours, theirs = metrics["rows"]["scored"] / seconds, len(peer_seconds) / sum(peer_seconds)
    figures = {
        "recam_seconds": seconds,
        "recam_rows_per_second": ours,
        "pipeline_rows": len(peer_seconds),
        "pipeline_rows_per_second": theirs,
        "ratio": ours / theirs,
    }
    print(json.dumps({**figures, "subtasks": metrics["subtasks"]}, indent=2))


if __name__ == "__main__":
    main()
