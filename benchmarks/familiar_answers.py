"""How far accuracy on dev rests on right words that are also right somewhere in the training file.

python benchmarks/familiar_answers.py Task_1_Imperceptibility.jsonl Task_1_dev.jsonl runs/papers/runs/mlp-1-on-dev
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import fmean

from recam.engine.training_rows import read_training_rows
from recam.records import Question
from recam.settings import TrainJob
from recam.store.predictions import each_prediction
from recam.systems import DEFAULT_SYSTEM


def right_word(row: Question) -> str:
    assert row.label is not None
    return row.options[row.label]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("dev")
    parser.add_argument("runs", nargs="*", help="results that include the dev file")
    flags = parser.parse_args()
    rows = read_training_rows(TrainJob(DEFAULT_SYSTEM, [flags.train], "", [flags.dev]))
    times_right = Counter(map(right_word, rows.labelled))
    familiar = [row for row in rows.dev if right_word(row) in times_right]
    new = [row for row in rows.dev if right_word(row) not in times_right]
    repeated = fmean(times_right[right_word(row)] > 1 for row in rows.labelled)
    print(f"training rows whose word is right in another: {repeated:.1%}")
    print(f"dev rows with a familiar word: {len(familiar)} of {len(rows.dev)}, {len(familiar) / len(rows.dev):.1%}")

    def show(name: str, answers: Mapping[int, str | None]) -> None:
        parts = {"all": rows.dev, "familiar": familiar, "new": new}
        shares = {part: fmean(answers.get(row.row) == right_word(row) for row in own) for part, own in parts.items()}
        print(f"{name}:", ", ".join(f"{part} {share:.1%}" for part, share in shares.items()))

    times_offered = Counter(option for row in rows.labelled for option in row.options)
    record = defaultdict(float, {word: times / times_offered[word] for word, times in times_right.items()})
    show("the option with the best record", {row.row: max(row.options, key=record.__getitem__) for row in rows.dev})
    for run in flags.runs:
        show(run, {one["row"]: one["answer"] for one in each_prediction(run) if one["source"] == rows.dev[0].source})


if __name__ == "__main__":
    main()
