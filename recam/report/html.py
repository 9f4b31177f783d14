"""Fill the HTML templates. Users' text is escaped, and the filters `short` and `within` bound its length."""

import html
from functools import cache
from typing import Any

from recam.core.wording import counted
from recam.report.terminal import interval, percent, printable


def render(template: str, **content: Any) -> bytes:
    return _templates().get_template(template).render(**content).encode()


@cache
def _templates() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # imported late, so that --help starts fast

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": percent,
        "interval": interval,
        "short": _short,
        "within": _within,
        "count": "{:,}".format,
        "counted": counted,
    }
    return environment


def _short(text: str, length: int = 60) -> str:
    """Shorten text to one line of about `length` characters. The middle goes, since a path's end tells most."""
    if len(text) > length:
        text = f"{text[: length // 2]}…{text[-(length // 2) :]}"
    return printable(" ".join(text.split()))


def _within(text: str, size: int) -> str:
    """Return as much of the start of `text` as takes `size` bytes when escaped, with an ellipsis if it was cut."""
    text = shown = printable(text[: size + 1])
    while (taken := len(html.escape(shown).encode())) > size:
        shown = shown[: len(shown) * size // taken]
    return shown if shown == text else f"{shown}…"
