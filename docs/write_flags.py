"""Writes docs/flags.md from the declarations of the options: `make docs`."""

import re
from collections import Counter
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
_SHARED_BY = 4  # commands, from which a flag is described once


def reference() -> str:
    leaves = dict(_leaves(commands(), "recam"))
    counts = Counter(_row(flag) for command in leaves.values() for flag in command.params if not flag.required)
    shared = [row for row, count in counts.items() if count >= _SHARED_BY]
    pages = [_HEAD, f"## Common flags\n\nEach command says which of these it takes.\n\n{_table(shared)}\n"]
    for name, command in leaves.items():
        own = [_row(flag) for flag in command.params if _row(flag) not in shared]
        common = ", ".join(f"`{flag.opts[0]}`" for flag in command.params if _row(flag) in shared)
        pages.append(f"## {name}\n\n{command.help.splitlines()[0]}\n")
        pages += [f"{_table(own)}\n"] * bool(own) + [f"[Common flags](#common-flags): {common}.\n"] * bool(common)
    return "\n".join(pages)


def _table(rows: list[str]) -> str:
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows])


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
