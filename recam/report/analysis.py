"""A run's error analysis, on stdout."""

from typing import Any

from recam.core.records import row_name
from recam.report.terminal import interval, new_table, one_line, percent, print_table, printable, with_overall


def print_analysis(analysis: dict[str, Any]) -> None:
    table = new_table("Subtask", "Decided by", "Rows", "Accuracy", "95% interval", "Off by", "In the top five")
    for name, subtask in with_overall(analysis):
        for branch, rows in {"all": subtask, **subtask["branches"]}.items():
            figures = (
                f"{rows['rows']:,}",
                percent(rows["accuracy"]),
                interval(rows["ci95"]),
                percent(rows["calibration_error"]),
            )
            first = rows is subtask
            table.add_row(printable(name) * first, branch, *figures, percent(rows["top5_coverage"]) * first)
    lines = [
        "Off by: the expected calibration error, which is how far confidence is from accuracy.",
        "In the top five: the rows where one of the masked LM's five likeliest words is an option.",
    ]
    if analysis["mistakes"]:
        lines += ["", "The surest mistakes:"]
    for row in analysis["mistakes"]:
        options, chosen = row["options"], row["prediction"]
        answer = "none" if chosen is None else f"{options[chosen]} ({row['confidence']:.0%}, by {row['decided_by']})"
        preferred = f" The model preferred: {', '.join(row['top_words'])}." * bool(row["top_words"])
        lines += ["", f"Row {row_name(row)} of {row['source']}"]
        if row["passage"] is not None:
            lines.append(f"  Passage: {' '.join(row['passage'].split()) or '(none)'}")
        lines += [f"  Question: {row['question']}", f"  Options: {', '.join(options)}."]
        lines.append(f"  Right: {options[row['label']]}. Answered: {answer}.{preferred}")
    print_table(table, *map(one_line, lines))
