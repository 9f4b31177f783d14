"""Print what a scoring run did or would do, and the results of the commands that maintain its folder."""

from typing import Any

from recam.core.rouge import ROUGE_TYPES
from recam.core.wording import counted
from recam.report.fast import fast_sentences
from recam.report.terminal import duration, interval, new_table, one_line, percent, print_table, printable, with_overall

_SHOWN_SHARDS = 20
_SAMPLE = "This is only a sample, by --limit. No result of a full run was changed."


def print_metrics(metrics: dict[str, Any]) -> None:
    table = new_table("Subtask", "Scored", "Labelled", "Correct", "Accuracy", "95% interval")
    for name, subtask in with_overall(metrics):
        counts = (f"{subtask[column]:,}" for column in ("scored", "labelled", "correct"))
        table.add_row(printable(name), *counts, percent(subtask["accuracy"]), interval(subtask["ci95"]))
    print_table(
        table,
        "Rows: {read:,} read, {scored:,} scored ({reused:,} reused), {rejected:,} rejected.".format(**metrics["rows"]),
    )
    if "sample" in metrics:
        print(_SAMPLE)
    if seen := metrics["rows"].get("seen"):
        print(f"The system was trained on {seen:,} of them, which are left out of the accuracy.")
    if "fast" in metrics:
        print(*fast_sentences(metrics["fast"]), sep="\n")
    for hold in metrics.get("held", []):
        print(_held_line(hold))
    answered = {name: subtask["answered"] for name, subtask in metrics["subtasks"].items() if "answered" in subtask}
    if answered:
        _print_answered(answered)
    for column, groups in metrics.get("by", {}).items():
        _print_groups(column, groups)
    if "night" in metrics:
        _print_night(metrics["night"])


def print_summaries(metrics: dict[str, Any], folder: str) -> None:
    counts = "Passages: {read:,} read, {scored:,} summarized ({reused:,} reused), {rejected:,} rejected."
    print(counts.format(**metrics["rows"]))
    if "rouge" in metrics:
        print(rouge_sentence(metrics["rouge"]))
    if "sample" in metrics:
        print(_SAMPLE)
    for hold in metrics.get("held", []):
        print(_held_line(hold))
    print(f"Summaries: {printable(folder)}/predictions")


def rouge_sentence(rouge: dict[str, Any]) -> str:
    first, second, longest = (f"{100 * rouge[name]:.2f}" for name in ROUGE_TYPES)
    return f"Against {rouge['rows']:,} references, ROUGE-1 is {first}, ROUGE-2 {second} and ROUGE-L {longest}."


def _print_groups(column: str, groups: dict[str, Any]) -> None:
    table = new_table(one_line(column), "Rows", "Labelled", "Accuracy", "95% interval", "Confidence")
    for value, rows in groups.items():
        shares = percent(rows["accuracy"]), interval(rows["ci95"]), percent(rows["confidence"])
        table.add_row(one_line(value or "(none)"), f"{rows['rows']:,}", f"{rows['labelled']:,}", *shares)
    print()
    print_table(table)


def _held_line(hold: dict[str, Any]) -> str:
    lost = f", and the loss of {counted(hold['lost'], 'published row')}" if hold.get("lost") else ""
    rows = counted(hold["rows"], "row")
    return f"Held back since {hold['since']}: {rows} of {counted(len(hold['shards']), 'shard')}{lost}."


def print_rollback(result: dict[str, Any]) -> None:
    verb = "would be" if result["dry_run"] else "is"
    print(f"What was published in {printable(result['output'])} from {result['undone']} on {verb} undone.")
    if "metrics" in result:
        table = new_table("Shard", "Rows before", "Rows after")
        for uri, rows in list(result["shards"].items())[:_SHOWN_SHARDS]:
            table.add_row(one_line(uri), f"{rows['before']:,}", f"{rows['after']:,}")
        more = [f"--json lists all {len(result['shards']):,} shards."] if len(result["shards"]) > _SHOWN_SHARDS else []
        print_table(table, *more, "Rows: {withdrawn:,} withdrawn, {restored:,} restored.".format(**result["rows"]))
        print("What is withdrawn stays out until a run with --accept.\n")
        print_metrics(result["metrics"])
    if result["dry_run"]:
        print("Nothing was changed.")


def print_vacuum(result: dict[str, Any]) -> None:
    deleted = f"{counted(result['files'], 'file')}, with {result['bytes']:,} bytes"
    print(f"Deleted from {printable(result['output'])}: {deleted}.")


def _print_answered(subtasks: dict[str, Any]) -> None:
    """Print each subtask's accuracy on the rows that the system did not abstain on."""
    table = new_table("Subtask", "Answered", "Coverage", "Accuracy on those", "95% interval")
    for name, rows in subtasks.items():
        shares = percent(rows["coverage"]), percent(rows["accuracy"]), interval(rows["ci95"])
        table.add_row(printable(name), f"{rows['rows']:,}", *shares)
    print()
    print_table(table, "The first table counts an abstention as wrong.")


def _print_night(record: dict[str, Any]) -> None:
    """Print the accuracy and confidence of a run's new rows beside those of the rows published before."""
    table = new_table("Subtask", "New rows", "Accuracy", "Before", "Confidence", "Before")
    for name, new in record["new"]["subtasks"].items():
        before = record["before"]["subtasks"].get(name, {})
        shares = (percent(rows.get(measure)) for measure in ("accuracy", "confidence") for rows in (new, before))
        table.add_row(printable(name), f"{new['scored']:,}", *shares)
    print()
    print_table(table, "New rows: {scored:,} scored, {rejected:,} rejected.".format(**record["new"]))


def print_plan(plan: dict[str, Any], command: str) -> None:
    """Print what a scoring run would do, for --dry-run: the state of its input files, and its estimated time and cost.

    `command` names the recam command that can try such a job with --limit.
    """
    shards, vanished = plan["shards"], plan["vanished"]
    named = {state: shards[state] for state in ("new", "changed", "unfinished")}
    named |= {f"vanished, results {fate}": sources for fate, sources in vanished.items()}
    lines = [f"{state}: {printable(source)}" for state, sources in named.items() for source in sources]
    lines += [f"moved: {printable(old)} to {printable(new)}" for old, new in plan["moved"].items()]
    lines += [
        f"would lose at least {counted(rows, 'row')}: {printable(source)}" for source, rows in plan["lost"].items()
    ]
    lines += map(_held_line, plan["held"])
    lines.append("Shards: " + ", ".join(f"{len(sources):,} {state}" for state, sources in shards.items()) + ".")
    if plan["overwrites"]:
        lines.append("The earlier results have other settings, and would all be replaced.")
    lines.append(
        f"A run would read {counted(plan['to_read']['shards'], 'shard')} of {plan['to_read']['bytes']:,} bytes. "
        "Nothing was changed."
    )
    print(*lines, _estimate_line(command, **plan["estimate"]), sep="\n")


def _estimate_line(
    command: str, rows: int | None, seconds: float | None, workers: int | None, cost: float | None
) -> str:
    if rows is None:
        return "The shards are too large to count their rows now."
    new = f"About {counted(rows, 'row is', 'rows are')} new."
    if seconds is None:
        return f"{new} For the time, try `recam {command}` with --limit 500 first." if rows else new
    price = "" if cost is None else f", and cost {cost:,.{2 if cost >= 0.1 else 4}f}"
    time = f"{duration(seconds)} on {counted(workers or 0, 'worker')}"
    return f"{new} At the earlier runs' pace they would take {time}{price}."


def print_report(result: dict[str, Any]) -> None:
    print(f"Report: {printable(result['report'])}")


def print_submission(result: dict[str, Any]) -> None:
    contents = ", ".join(f"{name} with {counted(rows, 'row')}" for name, rows in result["files"].items())
    print(f"{printable(result['output'])} holds {contents}.")
