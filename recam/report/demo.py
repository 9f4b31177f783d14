"""Print what the demo did, step by step."""

from textwrap import fill
from typing import Any

from recam.core.agreement import INT8, SHORT, SHORT_TOKENS, fewest_corpus_rows
from recam.core.presets import AGREEMENT
from recam.core.records import GAP
from recam.report.explanation import options_table
from recam.report.fast import fast_sentences
from recam.report.scores import print_report
from recam.report.terminal import new_table, print_table, printable, with_interval
from recam.report.training import print_system

_WIDTH = 100
_STEPS = {SHORT: f"the first {SHORT_TOKENS} tokens", INT8: "all of the passage, in int8"}


def print_demo(demo: dict[str, Any]) -> None:
    [stage] = demo["training"]["system"]["stages"]
    print(f"1. Training fine-tunes {printable(stage['model']['name'])}\n")
    print_system(demo["training"])

    print("\n2. The first night scores one shard\n")
    print(f"  recam nightly CORPUS --fast --agreement {demo['agreement']:.0%} --max-drop {demo['max_drop']:.0%} ...\n")
    _print_night(demo["first_night"])

    print("\n3. This is its first question, with the answer\n")
    _print_question(demo["answer"])

    print("4. The second night's shard has every label off by one\n")
    _print_night(demo["bad_night"])

    print("\n5. Somebody publishes it all the same, with --accept\n")
    _print_night(demo["accepted"])

    print("\n6. `recam rollback` undoes that\n")
    print("Rows: {withdrawn:,} withdrawn, {restored:,} restored.".format(**demo["rollback"]["rows"]))
    _print_night(demo["rollback"]["metrics"])

    print("\n7. The labels are mended, and --accept publishes the withdrawn rows again\n")
    print("Rows: {read:,} read, of which {reused:,} needed no model.".format(**demo["mended_night"]["rows"]))
    _print_night(demo["mended_night"])

    print("\n8. With --fast, a row of the second night stopped at the first step that was sure enough\n")
    _print_fast(demo["bad_night"]["fast"], demo["decided_by"])

    if demo["mistake"]:
        print("\n9. This is the mistake that the model was surest of\n")
        _print_question(demo["mistake"])
    else:
        print("\n9. The model made no mistake\n")

    print("The sample is small, model-written and model-labelled, so these accuracies are no benchmark.")
    print_report(demo)


def _print_night(metrics: dict[str, Any]) -> None:
    """Print the outcome of a nightly run in the demo: any failed quality check, and the published rows' accuracy."""
    if metrics.get("gate_error"):
        print(f"Exit code 3: {printable(metrics['gate_error'])}")
    [subtask] = metrics["subtasks"].values()
    print(f"Published in all: {subtask['scored']:,} rows, with an accuracy of {with_interval(subtask)}.")


def _print_question(row: dict[str, Any]) -> None:
    print(fill(row["passage"], _WIDTH), row["question"].replace(GAP, "_____"), "", sep="\n\n", end="")
    print_table(options_table(row), f"Decided by {row['decided_by']}, which reads {_reading(row['decided_by'])}.", "")


def _reading(branch: str) -> str:
    """Return the words for what the branch named in `decided_by` reads."""
    _, _, step = branch.partition(":")
    return _STEPS.get(step, "all of the passage")


def _print_fast(fast: dict[str, Any], rows_by_branch: dict[str, int]) -> None:
    table = new_table("Decided by", "Rows", "That step reads")
    for branch, rows in sorted(rows_by_branch.items(), reverse=True):
        table.add_row(branch, f"{rows:,}", _reading(branch))
    caveat = (
        f"Learning the thresholds pays only on a larger corpus. The default promise of {AGREEMENT:.0%} "
        f"takes {fewest_corpus_rows(AGREEMENT):,} rows or more."
    )
    print_table(table, *(fill(sentence, _WIDTH) for sentence in [*fast_sentences(fast), caveat]))
