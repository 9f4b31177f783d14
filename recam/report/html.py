"""Filling a page's template. Users' text is escaped, and `short` bounds its length."""

import html
from functools import cache
from typing import Any

from recam.report.terminal import interval, percent, printable


def render(template: str, **content: Any) -> bytes:
    return _templates().get_template(template).render(**content).encode()


@cache
def _templates() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # --help does without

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
    }
    return environment


def _short(text: str, length: int = 60) -> str:
    """Both ends stay, since a path's last part tells most."""
    if len(text) > length:
        text = f"{text[: length // 2]}…{text[-(length // 2) :]}"
    return printable(" ".join(text.split()))


def _within(text: str, size: int) -> str:
    """Its start, as far as that takes `size` bytes of the page."""
    text = shown = printable(text[: size + 1])
    while (taken := len(html.escape(shown).encode())) > size:
        shown = shown[: len(shown) * size // taken]
    return shown + "…" * (shown != text)
