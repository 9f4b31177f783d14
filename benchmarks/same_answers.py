"""Measure what bf16 and --reread-below do to the accuracy of `mlm`, on a CPU.

The precision that is faster on this CPU scores every row. The other scores only the close rows: those whose best two
options are within --close of each other in log-probability. No other can change its answer unless rounding moves a gap
that far, and the largest move is printed.

python benchmarks/same_answers.py 'Task_?_dev.jsonl' --output runs/same-answers.json
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path

from recam.core.formats import Precision
from recam.core.options import ModelChoices
from recam.core.records import Answer, Question
from recam.inference.choose import named_system
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shard
from recam.models.runtime import Runtime
from recam.storage import weights
from recam.systems.chain import Scorer
from recam.systems.processor import SKIM_TOKENS


def answers(rows: Sequence[Question], precision: Precision, max_tokens: int | None = None) -> dict[Question, Answer]:
    """Score the rows with `mlm` on the CPU, and return the answer to each row that was not rejected."""
    system = named_system("mlm", ModelChoices(max_tokens=max_tokens))
    outcomes = Scorer(weights.opened, Runtime.choose(False, precision)).answer(system, rows)
    return {row: outcome for row, outcome in zip(rows, outcomes, strict=True) if isinstance(outcome, Answer)}


def gap(answer: Answer, ranked_by: Answer) -> float:
    """Return how far apart in log-probability `answer` puts the two options that `ranked_by` finds likeliest."""
    first, second, *_ = sorted(range(len(answer.probabilities)), key=lambda option: -ranked_by.probabilities[option])
    return math.log(answer.probabilities[first] / answer.probabilities[second])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--output", required=True, type=Path, help="a file for each row's probabilities")
    parser.add_argument("--close", type=float, default=0.6)
    parser.add_argument("--reread-below", type=float, default=0.9)
    arguments = parser.parse_args()
    read = (row for shard in list_shards(arguments.inputs) for row in read_shard(shard, None))
    rows = [row for row in read if isinstance(row, Question)]

    fast = Runtime.choose(False, "auto").describe()["precision"]
    slow: Precision = "fp32" if fast == "bf16" else "bf16"
    whole = answers(rows, fast)
    close = answers([row for row in whole if gap(whole[row], whole[row]) < arguments.close], slow)
    skimmed = answers(rows, fast, SKIM_TOKENS)
    sure = {row: answer for row, answer in skimmed.items() if answer.confidence >= arguments.reread_below}
    variants = {fast: whole, slow: whole | close, "reread": whole | sure}
    probabilities = {name: [answer.probabilities for answer in variant.values()] for name, variant in variants.items()}
    arguments.output.write_text(json.dumps(probabilities))

    largest = max(abs(gap(close[row], whole[row]) - gap(whole[row], whole[row])) for row in close)
    print(f"{len(close)} close rows; the largest move of a gap is {largest:.3f}")
    for subtask in sorted({row.subtask for row in whole}):
        subtask_rows = [row for row in whole if row.subtask == subtask]
        reread = sum(row not in sure and skimmed[row].truncated for row in subtask_rows)
        print(f"subtask {subtask}: {len(subtask_rows)} rows, {reread / len(subtask_rows):.1%} reread")
        for name, variant in variants.items():
            right = sum(variant[row].prediction == row.label for row in subtask_rows)
            changed = sum(variant[row].prediction != whole[row].prediction for row in subtask_rows)
            print(f"  {name}: {right} right, {right / len(subtask_rows):.2%}; {changed} answers differ from {fast}'s")


if __name__ == "__main__":
    main()
