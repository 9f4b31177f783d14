"""Show one question's answer and the words that mattered to it, on stdout or as an HTML page."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from recam.report.html import render
from recam.report.terminal import new_table, one_line, percent, print_table, printable

_TOP_WORDS = 10


def options_table(prediction: dict[str, Any]) -> Table:
    """Return a table of each option's probability, which marks the system's answer and the right one."""
    table = new_table("Option", "Probability", "")
    for option in _options(prediction):
        table.add_row(one_line(option["text"]), percent(option["probability"]), option["note"])
    return table


def print_prediction(prediction: dict[str, Any], *more_lines: str) -> None:
    print_table(options_table(prediction), *map(one_line, [*_remarks(prediction), *more_lines]))


def print_explanation(explanation: dict[str, Any]) -> None:
    print_prediction(explanation, _legend(explanation), "")
    text = Text()
    for word in _shaded(explanation):
        paleness = round(255 * (1 - word["strength"]))
        style = f"black on rgb(255,{(255 + paleness) // 2},{paleness})" if word["strength"] > 0.15 else ""
        text.append(word["space"]).append(printable(word["text"]), style)
    Console().print(text)
    words = sorted(explanation["words"], key=lambda word: -word["salience"])[:_TOP_WORDS]
    listed = ", ".join(f"{printable(word['text'].strip())} {word['salience']:.0%}" for word in words)
    print(f"\nMattered most: {listed}.")


def explanation_page(explanation: dict[str, Any], system: str) -> bytes:
    parts = {
        "options": _options(explanation),
        "remarks": [*_remarks(explanation), _legend(explanation)],
        "words": _shaded(explanation),
    }
    return render("explanation.html", question=explanation["question"], system=system, **parts)


def _options(explanation: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each option's text and probability, with a note if it is the system's answer or the right one."""
    marked = {"answer": explanation["prediction"], "right": explanation["label"]}
    options = []
    for index, (text, share) in enumerate(zip(explanation["options"], explanation["probabilities"], strict=True)):
        notes = [note for note, marked_index in marked.items() if marked_index == index]
        options.append({"text": text, "probability": share, "note": ", ".join(notes)})
    return options


def _remarks(prediction: dict[str, Any]) -> list[str]:
    branch = prediction["decided_by"]
    remarks = [f"Decided by {branch}." if branch else "The system abstains."]
    if prediction["top_words"]:
        remarks.append(f"The model's top five words: {', '.join(prediction['top_words'])}.")
    if prediction["truncated"]:
        remarks.append("The passage was cut.")
    return remarks


def _legend(explanation: dict[str, Any]) -> str:
    explained = explanation["options"][explanation["explained"]]
    return f"Below is what it read. The darker a word, the more it mattered to '{explained}'."


def _shaded(explanation: dict[str, Any]) -> list[dict[str, Any]]:
    """Return an explanation's words ready for shading, each with its importance as a share of the highest.

    Each word also has the space that goes before it.
    """
    words = explanation["words"]
    strongest = max(word["salience"] for word in words) or 1
    return [
        {
            **word,
            "space": " " if index > 0 and word["text"][0].isspace() else "",
            "text": word["text"].strip(),
            "strength": word["salience"] / strongest,
        }
        for index, word in enumerate(words)
    ]
