"""Print a run's error analysis."""

from typing import Any

from recam.core.records import row_name
from recam.report.terminal import interval, new_table, one_line, percent, print_table, printable, with_overall


def print_analysis(analysis: dict[str, Any]) -> None:
    table = new_table("Subtask", "Decided by", "Rows", "Accuracy", "95% interval", "Off by", "In the top five")
    for name, subtask in with_overall(analysis):
        table.add_row(printable(name), "all", *_cells(subtask), percent(subtask["top5_coverage"]))
        for branch, figures in subtask["branches"].items():
            table.add_row("", branch, *_cells(figures), "")
    lines = [
        "Off by: the expected calibration error, which is how far confidence is from accuracy.",
        "In the top five: the rows where one of the masked LM's five likeliest words is an option.",
    ]
    if analysis["mistakes"]:
        lines += ["", "The surest mistakes:"]
    for row in analysis["mistakes"]:
        options, chosen = row["options"], row["prediction"]
        answer = "none" if chosen is None else f"{options[chosen]} ({row['confidence']:.0%}, by {row['decided_by']})"
        preferred = f" The model preferred: {', '.join(row['top_words'])}." if row["top_words"] else ""
        lines += ["", f"Row {row_name(row)} of {row['source']}"]
        if row["passage"] is not None:
            lines.append(f"  Passage: {' '.join(row['passage'].split()) or '(none)'}")
        lines += [f"  Question: {row['question']}", f"  Options: {', '.join(options)}."]
        lines.append(f"  Right: {options[row['label']]}. Answered: {answer}.{preferred}")
    print_table(table, *map(one_line, lines))


def _cells(figures: dict[str, Any]) -> list[str]:
    accuracy, error = percent(figures["accuracy"]), percent(figures["calibration_error"])
    return [f"{figures['rows']:,}", accuracy, interval(figures["ci95"]), error]
