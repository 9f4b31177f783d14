"""Print a table of several systems' accuracies, for the terminal or as Markdown, CSV or LaTeX."""

import csv
import re
import sys
from collections.abc import Callable
from typing import Any, Literal

from recam.core.wording import counted
from recam.report.terminal import interval, new_table, one_line, percent, print_table, with_overall

TableFormat = Literal["text", "markdown", "csv", "latex"]

_FIGURES = ("rows", "seeds", "accuracy", "deviation", "difference", "p_value", "significant")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}"},  # the last two would belong to a \\
}


def print_systems(table: dict[str, Any], form: TableFormat) -> None:
    {"text": _as_text, "markdown": _as_markdown, "csv": _as_csv, "latex": _as_latex}[form](table)


def _as_text(table: dict[str, Any]) -> None:
    shown = new_table("System", "Subtask", "Accuracy", "95% interval", "Gain", "p")
    for system in table["systems"]:
        for subtask, figures in with_overall(system):
            accuracy, gain, p_value = percent(figures["accuracy"]), "", ""
            if figures["deviation"] is not None:
                accuracy += f" ± {100 * figures['deviation']:.2f}"
            if figures["p_value"] is not None:
                gain, p_value = f"{100 * figures['difference']:+.2f}", f"{figures['p_value']:.2g}"
            names = one_line(_name(system)), one_line(subtask)
            shown.add_row(*names, accuracy, interval(figures["ci95"]), gain, p_value)
    print_table(shown, f"Gain and p are against the first system{_correction(table)}.", _rows(table))


def _as_markdown(table: dict[str, Any]) -> None:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~!@:#])", r"\\\1", text)

    head, *rows = _wide(table, escaped, " ± ", r"\*")
    print(*(f"| {' | '.join(cells)} |" for cells in (head, ["---", *["---:"] * len(head[1:])], *rows)), sep="\n")
    print(f"\nAccuracy in percent, ± the standard deviation over seeds. \\* {_meaning_of_star(table)}")
    print(escaped(_rows(table)))


def _as_latex(table: dict[str, Any]) -> None:
    head, *rows = _wide(table, lambda text: text.translate(str.maketrans(_LATEX)), r" $\pm$ ", "$^{*}$")
    lines = [" & ".join(cells) + r" \\" for cells in (head, *rows)]
    print(f"% Accuracy in percent, and the standard deviation over seeds. * {_meaning_of_star(table)}")
    print(f"% {_rows(table)}")
    opening = rf"\begin{{tabular}}{{l{'r' * len(head[1:])}}}"
    print(opening, r"\hline", lines[0], r"\hline", *lines[1:], r"\hline", r"\end{tabular}", sep="\n")


def _as_csv(table: dict[str, Any]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(("system", "subtask", *_FIGURES, "ci95_low", "ci95_high"))
    for system in table["systems"]:
        for subtask, figures in system["subtasks"].items():
            # A spreadsheet would run a name that looks like a formula.
            names = (re.sub(r"^(?=\s*[=+@-])", "'", one_line(name)) for name in (system["name"], subtask))
            writer.writerow((*names, *map(figures.get, _FIGURES), *figures["ci95"]))


def _wide(table: dict[str, Any], escaped: Callable[[str], str], plus_minus: str, star: str) -> list[list[str]]:
    """Return the cells of a table with a header, a line for each system and a column for each subtask."""

    def cell(figures: dict[str, Any] | None) -> str:
        if not figures:
            return ""
        shares = (f"{100 * figures[name]:.2f}" for name in ("accuracy", "deviation") if figures[name] is not None)
        return plus_minus.join(shares) + (star if figures["significant"] else "")

    columns = sorted({subtask for system in table["systems"] for subtask in system["subtasks"]})
    lines = [["System", *(escaped(one_line(f"Subtask {column}")) for column in columns)]]
    for system in table["systems"]:
        lines.append([escaped(one_line(_name(system))), *(cell(system["subtasks"].get(column)) for column in columns)])
    if any("overall" in system for system in table["systems"]):
        overall = ["All", *(cell(system.get("overall")) for system in table["systems"])]
        return [[*line, last] for line, last in zip(lines, overall, strict=True)]
    return lines


def _name(system: dict[str, Any]) -> str:
    return system["name"] + (f" ({len(system['runs'])} seeds)" if len(system["runs"]) > 1 else "")


def _meaning_of_star(table: dict[str, Any]) -> str:
    return f"differs from the first system on the same rows (p < 0.05{_correction(table)})."


def _correction(table: dict[str, Any]) -> str:
    return f", with Holm's correction for {table['tests']} tests" if table["tests"] > 1 else ""


def _rows(table: dict[str, Any]) -> str:
    """Return the sentences that say how many rows a table of accuracies covers, and how many it leaves out."""
    counts = {name: figures["rows"] for system in table["systems"] for name, figures in system["subtasks"].items()}
    used = ", ".join(f"{rows:,} of subtask {one_line(name)}" for name, rows in sorted(counts.items()))
    if not table["left_out"]:
        return f"Rows: {used}."
    left_out = counted(table["left_out"], "row is", "rows are")
    return f"Rows: {used}. {left_out} left out, for lack of a label, or since a run lacks or was trained on the row."
