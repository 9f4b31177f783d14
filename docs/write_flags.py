"""Write docs/flags.md from the declarations of the options. `make docs` runs this."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from recam.cli import commands

_HEAD = """# Flags

<!-- `make docs` writes this page from the options' declarations. -->

`recam COMMAND --help` shows the same, and `recam --version` the version. Shared flags come first, in groups.
A switch that a default, a preset or `--config` can turn on has an opposite, such as `--no-tuned-gpu`.

| Placeholder | May be |
|---|---|
| INPUT | A file, folder or quoted glob, local or `s3://`. |
| DIR | A local folder or an `s3://` URI. |
| M | A Hugging Face name, a folder or an `s3://` URI. An unavailable model is an error, never replaced. |
| SHARE | A number from 0 to 1, or a percentage such as `5%`. |
| TIME | Such as `90s`, `30m` or `1h30m`. |
"""
# These flags are described once. A command that gives one of the names another meaning describes it again.
_GROUPS = {
    "general": "--json --config --overwrite",
    "input": "--column --csv-escape --csv-null --file-type --gap --label-format",
    "model": "--preset --model --context --summarizer --prompt --vectors --max-tokens",
    "answer": "--system --subtask --reread-below --min-confidence",
    "device": "--device --precision --tuned-gpu --verbose",
    "cluster": "--workers --max-wait --deadline",
    "run": "--keep-columns --prune --retry-rejected --accept --limit --dry-run --hourly-price --max-rejected "
    "--max-lost --summary-cache",
    "scoring": "--fast --agreement --min-accuracy --max-drop --embedding-cache",
    "question": "[FILE] --row --gap-number --passage --question --option",
    "training": "--epochs --top-layers --holdout --seed",
}
# The table of placeholders says all about these, so a command that requires them only names them.
_PLAIN_LOCATIONS = {
    "| `INPUT...` | Files, folders or globs, local or `s3://`. Required. |": "`INPUT...`",
    "| `--output DIR` | A local folder or an `s3://` URI. Required. |": "`--output DIR`",
}

Rows = dict[str, str]  # the table row of each flag, by the flag's name


def reference() -> str:
    """Return the text of the page that lists every command's flags."""
    leaves = dict(_leaves(commands(), "recam"))
    rows = {name: {_name(flag): _row(flag) for flag in command.params} for name, command in leaves.items()}
    groups = {title: _usual_rows(names.split(), list(rows.values())) for title, names in _GROUPS.items()}
    shared = {row for group in groups.values() for row in group.values()}

    blocks = [_HEAD]
    for title, group in groups.items():
        blocks.append(f"## {title.capitalize()} flags\n\n{_table(list(group.values()))}\n")
    for name, command in leaves.items():
        description = command.help.splitlines()[0]
        if locations := [_PLAIN_LOCATIONS[row] for row in rows[name].values() if row in _PLAIN_LOCATIONS]:
            description += f" Requires {' and '.join(locations)}."
        blocks.append(f"## {name}\n\n{description}\n")
        if unshared := [row for row in rows[name].values() if row not in shared and row not in _PLAIN_LOCATIONS]:
            blocks.append(f"{_table(unshared)}\n")
        if mentions := [text for title, group in groups.items() for text in _mentions(title, group, rows[name])]:
            blocks.append(f"Shared flags: {', '.join(mentions)}.\n")
    return "\n".join(blocks)


def _usual_rows(names: list[str], of_commands: list[Rows]) -> Rows:
    """Return, for each flag in `names`, the table row that the most commands have for it."""
    return {name: Counter(rows[name] for rows in of_commands if name in rows).most_common(1)[0][0] for name in names}


def _mentions(title: str, group: Rows, command: Rows) -> list[str]:
    """Say which of a group's flags a command takes: the group with its exceptions, or else each flag by name."""
    link = f"#{title}-flags"
    taken = [name for name, row in group.items() if command.get(name) == row]
    missing = [f"`{name}`" for name in group if name not in taken]
    if not missing:
        return [f"[{title}]({link})"]
    if len(missing) + 1 < len(taken):
        return [f"[{title}]({link}) (except {', '.join(missing)})"]
    return [f"[`{name}`]({link})" for name in taken]


def _table(rows: list[str]) -> str:
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows])


def _leaves(group: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield every command below `group` with its full name, such as "recam data fetch"."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _leaves(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def _name(flag: Any) -> str:
    return flag.opts[0] if flag.opts[0].startswith("--") else flag.metavar


def _row(flag: Any) -> str:
    usage = _name(flag)
    if usage.startswith("--"):
        value = flag.metavar or "|".join(get_args(flag.type_descriptor.annotation))
        usage = f"{usage} {value}".strip()
    meaning = re.sub(r"(--[a-z-]+|s3://)", r"`\1`", flag.help)
    if flag.required:
        meaning += " Required."
    return "| `{}` | {} |".format(*(text.replace("|", r"\|") for text in (usage, meaning)))


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(reference())
