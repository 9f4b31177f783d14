"""Measure what the gaps of CLOTH's passages gain by sharing their passes, against the same passes for each gap alone.

python benchmarks/shared_passes.py CLOTH/valid
"""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from recam.core.formats import RowFormat
from recam.core.options import LoadOptions
from recam.core.records import Answer, Question, by_row
from recam.inference.predict import in_this_process
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shards

CLOTH = RowFormat(column={"question": ("article",), "article": (), "label": ("answers",)}, gap="_")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("--passages", type=int, default=4, help="in each round, drawn at random")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    predictor = in_this_process(LoadOptions())

    def timed(gaps: Sequence[Question]) -> tuple[float, list[Answer]]:
        started = time.perf_counter()
        answers = [answer for _, answer in predictor.answer_all(gaps)]
        return time.perf_counter() - started, answers

    read = read_shards(list_shards([flags.input]), None, CLOTH)
    passages = list(by_row(gap for gap in read if isinstance(gap, Question)))
    Random(0).shuffle(passages)
    timed(passages.pop()[:1])  # as a warm-up
    for _ in range(flags.rounds):
        gaps = [gap for _ in range(flags.passages) for gap in passages.pop()]
        shared_seconds, shared = timed(gaps)
        alone_seconds, alone = timed([replace(gap, row=number) for number, gap in enumerate(gaps)])
        same = sum(first.prediction == second.prediction for first, second in zip(shared, alone, strict=True))
        seconds = {"shared_seconds": round(shared_seconds, 2), "alone_seconds": round(alone_seconds, 2)}
        print(json.dumps({"gaps": len(gaps), "same_answers": same, **seconds}), flush=True)


if __name__ == "__main__":
    main()
