"""Writes docs/flags.md from the declarations of the options: `make docs`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from recam.cli import commands

_HEAD = """# Flags

<!-- `make docs` writes this page from the options' declarations. -->

`recam COMMAND --help` shows the same, and `recam --version` the version.

| Placeholder | May be |
|---|---|
| INPUT | A file, folder or glob, local or `s3://`. Quote a glob. |
| DIR | A local folder or an `s3://` URI. |
| M | A Hugging Face name, a folder or an `s3://` URI. A model that cannot be had is an error, never replaced. |
| SHARE | A number from 0 to 1, or a percentage such as `5%`. |
| TIME | Such as `90s`, `30m` or `1h30m`. |
"""


def reference() -> str:
    pages, first_with = [_HEAD], dict[str, str]()
    for name, command in _leaves(commands(), "recam"):
        table = "\n".join(["| Flag | Meaning |", "|---|---|", *map(_row, command.params)])
        if (first := first_with.setdefault(table, name)) != name:
            table = f"It takes the flags of [`{first}`](#{first.replace(' ', '-')})."
        pages.append(f"## {name}\n\n{command.help.splitlines()[0]}\n\n{table}\n")
    return "\n".join(pages)


def _leaves(group: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        yield from _leaves(command, f"{path} {name}") if hasattr(command, "commands") else [(f"{path} {name}", command)]


def _row(flag: Any) -> str:
    names = [name for name in (*flag.opts, *flag.secondary_opts) if name.startswith("--")]
    value = flag.metavar or "|".join(get_args(flag.type_descriptor.annotation))
    spelt = f"{' / '.join(names)} {value}".strip()
    meaning = re.sub(r"(--[a-z-]+|s3://)", r"`\1`", flag.help) + " Required." * flag.required
    return "| `{}` | {} |".format(*(text.replace("|", r"\|") for text in (spelt, meaning)))


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(reference())
