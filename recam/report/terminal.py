"""These helpers format tables and percentages, and make users' text safe for a terminal."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

_UNLIMITED_WIDTH = 100_000


def printable(text: str) -> str:
    """Spell out the control characters in users' text, except line breaks, so that it cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    """Spell out the control characters and line breaks in users' text, so that it cannot pass for a line of recam's."""
    return printable(text).replace("\n", "\\n")


def with_overall(document: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return (name, figures) pairs for each subtask in a document of results, then any overall figures as "all"."""
    overall = [("all", document["overall"])] if "overall" in document else []
    return [*document["subtasks"].items(), *overall]


def new_table(first: str, *others: str) -> Table:
    """Return an empty table with these headers. All columns but the first are aligned to the right."""
    columns = [Column(first, overflow="fold"), *(Column(header, justify="right") for header in others)]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def print_table(table: Table, *lines: str) -> None:
    """Print a table, a blank line and then `lines`, with no markup interpreted."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a program or a log gets whole paths
        console.width = _UNLIMITED_WIDTH
    console.print(table)
    console.print("", *lines, sep="\n", soft_wrap=True)


def percent(share: float | None, decimals: int = 2) -> str:
    return "-" if share is None else f"{share:.{decimals}%}"


def interval(bounds: list[float] | None) -> str:
    return " to ".join(map(percent, bounds)) if bounds else "-"


def with_interval(figures: Mapping[str, Any]) -> str:
    """Format an `accuracy` with its `ci95`, as in "60.00% (95% interval 31.27% to 83.18%)"."""
    return f"{percent(figures['accuracy'])} (95% interval {interval(figures['ci95'])})"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
