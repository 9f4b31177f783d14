"""Print how two runs differ on the rows that both have scored."""

from typing import Any

from recam.core.records import row_name
from recam.report.terminal import new_table, one_line, percent, print_table, with_overall

_UNPAIRED = {"only_in_a": "in A alone", "only_in_b": "in B alone", "differing_input": "with other text or labels"}


def print_comparison(comparison: dict[str, Any]) -> None:
    table = new_table("Subtask", "Rows", "A", "B", "B - A", "95% interval", "p")
    lines = [f"A: {comparison['a']}", f"B: {comparison['b']}"]
    for name, subtask in with_overall(comparison):
        test, verdict = ["-"] * 3, "No row has a label."
        if subtask["difference"] is not None:
            test = [
                _points(subtask["difference"]),
                " to ".join(map(_points, subtask["ci95"])),
                f"{subtask['p_value']:.2g}",
            ]
            better = "B" if subtask["fixed"] > subtask["broken"] else "A"
            verdict = "B fixes {fixed:,} and breaks {broken:,}. ".format(**subtask)
            verdict += f"{better} is significantly better." if subtask["significant"] else "That may be chance."
        table.add_row(
            one_line(name), f"{subtask['rows']:,}", *(percent(subtask[side]["accuracy"]) for side in "ab"), *test
        )
        title = "All subtasks" if subtask is comparison.get("overall") else f"Subtask {name}"
        lines.append(f"{title}: {subtask['changed']:,} answers changed. {verdict}")
    if unpaired := [f"{count:,} {_UNPAIRED[kind]}" for kind, count in comparison["unpaired"].items() if count]:
        lines.append(f"Rows left out: {', '.join(unpaired)}.")
    for row in comparison["changes"]:
        right = "" if row["label"] is None else f" Right: {row['options'][row['label']]}."
        lines += ["", f"Row {row_name(row)} of {row['source']}", f"  {row['question']}"]
        lines.append(f"  A: {_answer(row['a'])}. B: {_answer(row['b'])}.{right}")
    print_table(table, *map(one_line, lines))


def _points(share: float) -> str:
    """Format a difference of two shares as signed percentage points."""
    return f"{100 * share:+.2f}"


def _answer(side: dict[str, Any]) -> str:
    return "none" if side["answer"] is None else f"{side['answer']} ({side['confidence']:.0%})"
