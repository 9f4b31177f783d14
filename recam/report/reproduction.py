"""Print the papers' tables, with recam's figures beside the published ones."""

from shlex import quote
from typing import Any

from recam.core.papers import OWN_TABLE
from recam.core.presets import PRESETS
from recam.report.terminal import interval, new_table, one_line, percent, print_table, printable


def print_reproduction(reproduction: dict[str, Any]) -> None:
    for result in reproduction["tables"]:
        folds = ", in two folds" if reproduction["folds"] and result["split"] == "dev" else ""
        print(f"{result['title']}: {_scored_on(result, reproduction['trained_on'])}{folds}\n")
        _print_rows(result["rows"])
    smaller = ""
    if reproduction["trained_on"] == "trial":
        smaller = ", which are smaller and easier than the papers' train files"
    flags = {"preset": reproduction["preset"], **reproduction["overrides"]}
    given = one_line(" ".join(f"--{name.replace('_', '-')} {quote(str(value))}" for name, value in flags.items()))
    print(f"With {given}, trained on the {reproduction['trained_on']} files{smaller}.")
    print(_models_sentence(reproduction))
    if any(result["title"] == OWN_TABLE.title for result in reproduction["tables"]):
        print("The rows of best have their own recipe, in place of the preset's.")
    if reproduction["folds"]:
        print("Each half of dev was scored by systems that were also trained on the other half.")
    if (seeds := len(reproduction["seeds"])) > 1:
        print(f"A trained system's figure is the mean of {seeds} seeds, ± their standard deviation.")
    if altered := reproduction["altered_files"]:
        print(f"These differ from the official files: {', '.join(altered)}.")


def _print_rows(rows: list[dict[str, Any]]) -> None:
    """Print recam's accuracies beside those of a paper's table, and name any stage that training did not help."""
    table = new_table("Row", "Subtask", "Ours", "95% interval", "The paper", "Calib. error")
    table.columns[0].no_wrap = True  # a row's name is what --only takes
    unchanged = set()
    for row in rows:
        for index, (column, figure) in enumerate(row["figures"].items()):
            table.add_row(row["name"] if index == 0 else "", column, *_cells(figure))
            unchanged |= {f"{stage} for subtask {column[-1]}" for stage in figure.get("kept_starting_weights", [])}
        if "overall" in row:
            table.add_row("", "1 and 2", *_cells(row["overall"]))
    notes = []
    if unchanged:
        notes = [f"Training did not help, and the starting weights were kept: {', '.join(sorted(unchanged))}.", ""]
    print_table(table, *notes)


def _cells(figure: dict[str, Any]) -> tuple[str, ...]:
    """Return the texts of a figure's accuracy, its interval, the paper's accuracy and the calibration error."""
    spread = f" ± {100 * figure['deviation']:.2f}" if "deviation" in figure else ""
    error = "-" if figure.get("calibration_error") is None else f"{figure['calibration_error']:.3f}"
    return percent(figure.get("accuracy")) + spread, interval(figure.get("ci95")), percent(figure.get("paper")), error


def _models_sentence(reproduction: dict[str, Any]) -> str:
    preset, overrides = PRESETS[reproduction["preset"]], reproduction["overrides"]
    models = {
        "RoBERTa": overrides.get("model", preset.model),
        "BERT": overrides.get("bert_model", preset.bert),
        "T5": overrides.get("t5_model", preset.t5),
        "summaries": overrides.get("summarizer", preset.summarizer),
    }
    return printable(f"The models: {', '.join(f'{name} for {role}' for role, name in models.items())}.")


def _scored_on(table: dict[str, Any], trained_on: str) -> str:
    """Return the words that say which split a table was scored on, or why it was not run."""
    if table["split"] is None:
        cause = "trained on" if trained_on == "trial" else "missing"
        return f"not run, since the {table['paper_split']} files are {cause}"
    if table["split"] != table["paper_split"]:
        return f"OURS IS ON {table['split'].upper()}, in place of {table['paper_split']}, which needs --labels"
    return f"on {table['split']}"
