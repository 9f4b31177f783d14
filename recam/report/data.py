"""Print the results of the `recam data` commands."""

from operator import itemgetter
from typing import Any

from recam.core.records import group_by, row_name
from recam.core.wording import counted
from recam.report.terminal import new_table, one_line, print_table, printable


def print_fetch(result: dict[str, Any]) -> None:
    counts = f"{len(result['downloaded'])} downloaded, {len(result['present'])} there already"
    print(f"The official files are in {printable(result['output'])}, and checked: {counts}.")


def print_check(report: dict[str, Any]) -> None:
    table = new_table("File", "Usable", "Labelled", "Rejected", "Subtasks")
    for file in report["files"]:
        if file["unreadable"]:
            continue
        counts = (f"{file[column]:,}" for column in ("usable", "labelled", "rejected"))
        table.add_row(printable(file["source"]), *counts, printable(", ".join(sorted(file["subtasks"]))))
    problems = []
    unreadable = (file for file in report["files"] if file["unreadable"])
    for reason, (first, *others) in group_by(unreadable, itemgetter("unreadable")).items():
        more = f" So it is for {len(others):,} more, which --json lists." if others else ""
        problems.append(f"{first['source']} cannot be read: {reason}.{more}")
    problems += [f"Row {row_name(row)} of {row['source']}: {row['reason']}." for row in report["rejections"]]
    total = "Rows: {read:,} read, {usable:,} usable ({labelled:,} labelled), {rejected:,} rejected."
    print_table(table, *map(printable, problems), total.format(**report["rows"]))


def print_sharding(result: dict[str, Any]) -> None:
    rows = "Rows: {read:,} read, {written:,} written, {rejected:,} rejected.".format(**result["rows"])
    print(f"{counted(result['shards'], 'shard')} in {printable(result['output'])}. {rows}")


def print_generation(result: dict[str, Any]) -> None:
    passages = "Passages: {read:,} read, {used:,} used, {unused:,} not.".format(**result["passages"])
    print(f"{counted(result['questions'], 'generated question')} in {printable(result['output'])}. {passages}")
    for row in result["examples"]:
        options = (f"[{option}]" if nth == row["label"] else option for nth, option in enumerate(row["options"]))
        print(f"\n{one_line(row['question'])}\n  {one_line(', '.join(options))}")
