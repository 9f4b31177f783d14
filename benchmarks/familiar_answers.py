"""Show how far the dev accuracies of `recam reproduce` rest on right words that are also right in a training row.

python benchmarks/familiar_answers.py data 2 runs/papers/runs/mlp-2-on-dev
"""

import argparse
from collections import Counter
from collections.abc import Callable
from statistics import fmean

from recam.core.formats import Recipe
from recam.core.papers import Split
from recam.core.records import Question
from recam.experiments.reproduce_data import SUBTASKS, OfficialData
from recam.outputs.runs import FinishedRun
from recam.systems import DEFAULT_SYSTEM
from recam.training.config import FineTuneOptions
from recam.training.rows import read_training_rows
from recam.training.splits import split


def right_word(row: Question) -> str:
    assert row.label is not None
    return row.options[row.label]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of the official files")
    parser.add_argument("subtask", choices=SUBTASKS)
    parser.add_argument("runs", nargs="*", help="results that include the subtask's dev file")
    flags = parser.parse_args()
    data = OfficialData(flags.data, None)
    job = FineTuneOptions(
        system=DEFAULT_SYSTEM,
        train=[data.file(data.training, flags.subtask)],
        dev=data.files(Split.DEV),
        output="unused",
        recipe=Recipe(),
    )
    rows = read_training_rows(job)
    splits = split(rows.labelled, [row for row in rows.dev if row.subtask == flags.subtask], job.recipe)
    times_right = Counter(map(right_word, splits.train))
    times_offered = Counter(option for row in splits.train for option in row.options)
    parts = {
        "all": splits.dev,
        "familiar": [row for row in splits.dev if right_word(row) in times_right],
        "new": [row for row in splits.dev if right_word(row) not in times_right],
    }
    print(f"held-out rows with a familiar word: {fmean(right_word(row) in times_right for row in splits.held_out):.1%}")
    print("dev rows:", ", ".join(f"{part} {len(part_rows)}" for part, part_rows in parts.items()))

    def show(name: str, credit: Callable[[Question], float]) -> None:
        """Print the mean credit that a way of answering earns on all dev rows, on familiar ones and on new ones."""
        print(f"{name}:", ", ".join(f"{part} {fmean(map(credit, part_rows)):.1%}" for part, part_rows in parts.items()))

    def by_record(row: Question) -> float:
        """Return the chance of answering rightly with the option that had the best rate of being right in training.

        A tie counts as a guess among the tied options.
        """
        shares = {option: times_right[option] / (times_offered[option] or 1) for option in row.options}
        best = [option for option, share in shares.items() if share == max(shares.values())]
        return 1 / len(best) if right_word(row) in best else 0

    show("the option with the best record", by_record)
    for run in flags.runs:
        answers = {
            (stored["row"], stored["question"]): stored["answer"] for stored in FinishedRun.open(run).predictions()
        }
        right = {row: answers.get((row.row, row.text)) == right_word(row) for row in splits.dev}
        if any((row.row, row.text) not in answers for row in splits.dev):
            parser.error(f"{run} lacks rows of the dev file of subtask {flags.subtask}")
        show(run, right.__getitem__)


if __name__ == "__main__":
    main()
