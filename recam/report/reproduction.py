"""The papers' tables, with our figures beside theirs."""

from typing import Any

from recam.core.papers import OWN_TABLE
from recam.report.terminal import interval, new_table, percent, print_table, printable


def print_reproduction(reproduction: dict[str, Any]) -> None:
    for result in reproduction["tables"]:
        table = new_table("Row", "Subtask", "Ours", "95% interval", "The paper", "Calib. error")
        table.columns[0].no_wrap = True  # a row's name is what --only takes
        unchanged = set()
        for row in result["rows"]:
            for index, (column, figure) in enumerate(row["figures"].items()):
                spread = f" ± {100 * figure['deviation']:.2f}" if "deviation" in figure else ""
                ours = percent(figure.get("accuracy")) + spread, interval(figure.get("ci95"))
                error = "-" if figure.get("calibration_error") is None else f"{figure['calibration_error']:.3f}"
                table.add_row(row["name"] * (not index), column, *ours, percent(figure["paper"]), error)
                unchanged |= {f"{stage} for subtask {column[-1]}" for stage in figure.get("kept_starting_weights", [])}
        folds = ", in two folds" * (reproduction["folds"] and result["split"] == "dev")
        print(f"{result['title']}: {_scored_on(result, reproduction['trained_on'])}{folds}\n")
        notes = [f"Training did not help, and the starting weights were kept: {', '.join(sorted(unchanged))}.", ""]
        print_table(table, *notes * bool(unchanged))
    smaller = ", which are smaller and easier than the papers' train files" * (reproduction["trained_on"] == "trial")
    flags = {"preset": reproduction["preset"], **reproduction["overrides"]}
    given = printable(" ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags.items()))
    print(f"With {given}, trained on the {reproduction['trained_on']} files{smaller}.")
    if any(result["title"] == OWN_TABLE.title for result in reproduction["tables"]):
        print("The rows of best have their own recipe, in place of the preset's.")
    if reproduction["folds"]:
        print("Each half of dev was scored by systems that were also trained on the other half.")
    if seeds := reproduction["seeds"][1:]:
        print(f"A trained system's figure is the mean of {len(seeds) + 1} seeds, ± their standard deviation.")
    if altered := reproduction["altered_files"]:
        print(f"These differ from the official files: {', '.join(altered)}.")


def _scored_on(table: dict[str, Any], trained_on: str) -> str:
    if table["split"] is None:
        cause = "trained on" if trained_on == "trial" else "missing"
        return f"not run, since the {table['paper_split']} files are {cause}"
    if table["split"] != table["paper_split"]:
        return f"OURS IS ON {table['split'].upper()}, in place of {table['paper_split']}, which needs --labels"
    return f"on {table['split']}"
