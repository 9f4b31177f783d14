"""What all printing shares: tables, percentages, and users' text made safe for a terminal."""

from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

_UNLIMITED_WIDTH = 100_000


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    """Likewise, where a line break could pass for a line of ours."""
    return printable(text).replace("\n", "\\n")


def with_overall(document: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return a document's figures for each subtask by name, and those over all subtasks last, if it has them."""
    overall = [("all", document["overall"])] if "overall" in document else []
    return [*document["subtasks"].items(), *overall]


def new_table(first: str, *others: str) -> Table:
    columns = [Column(first, overflow="fold"), *(Column(header, justify="right") for header in others)]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def print_table(table: Table, *lines: str) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a program or a log gets whole paths
        console.width = _UNLIMITED_WIDTH
    console.print(table)
    console.print("", *lines, sep="\n", soft_wrap=True)


def percent(share: float | None, decimals: int = 2) -> str:
    return "-" if share is None else f"{share:.{decimals}%}"


def interval(bounds: list[float] | None) -> str:
    return " to ".join(map(percent, bounds)) if bounds else "-"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
