"""Results as tables on stdout."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_metrics(metrics: dict[str, Any]) -> None:
    table = _table("Subtask", "Scored", "Labelled", "Correct", "Accuracy", "95% interval")
    for name, subtask in metrics["subtasks"].items():
        interval = " to ".join(map(_percent, subtask["ci95"] or [None]))
        counts = (f"{subtask[column]:,}" for column in ("scored", "labelled", "correct"))
        table.add_row(printable(name), *counts, _percent(subtask["accuracy"]), interval)
    _print(
        table,
        "Rows: {read:,} read, {scored:,} scored ({reused:,} reused), {rejected:,} rejected.".format(**metrics["rows"]),
    )


def print_training(description: dict[str, Any]) -> None:
    table = _table("Stage", "Step", "Loss", "Held-out accuracy", "Dev accuracy", "")
    for stage in description["stages"]:
        for evaluation in stage["evaluations"]:
            table.add_row(
                stage["name"],
                str(evaluation["step"]),
                "-" if evaluation["loss"] is None else f"{evaluation['loss']:.3f}",
                _percent(evaluation["held_out"]),
                _percent(evaluation["dev"]),
                "kept" if evaluation["step"] == stage["kept_step"] else "",
            )
    rows = (
        "Rows: {train:,} trained on, {held_out:,} held out, {also_in_dev:,} dropped as also in dev, "
        "{rejected:,} rejected; {dev:,} dev rows reported."
    )
    _print(table, rows.format(**description["rows"]), *map(_verdict, description["stages"]))


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def _verdict(stage: dict[str, Any]) -> str:
    start = stage["evaluations"][0]
    kept = next(evaluation for evaluation in stage["evaluations"] if evaluation["step"] == stage["kept_step"])
    if stage["helped"] is None:
        verdict = "no rows were held out, so the last step is kept, whether or not training helped."
    elif kept is start:
        verdict = "training did not help, so the starting weights are kept."
    else:
        change = f"{_percent(start['held_out'])} to {_percent(kept['held_out'])}"
        verdict = f"training {'helped' if stage['helped'] else 'did not help'}: held-out accuracy went from {change}."
    if start["dev"] is not None and kept["dev"] < start["dev"]:
        verdict += f" Dev accuracy fell from {_percent(start['dev'])} to {_percent(kept['dev'])}."
    return f"{stage['name']}: {verdict}"


def _table(first: str, *others: str) -> Table:
    columns = [Column(first, overflow="fold"), *(Column(header, justify="right") for header in others)]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _print(table: Table, *lines: str) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    console.print("", *lines, sep="\n", soft_wrap=True)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"
