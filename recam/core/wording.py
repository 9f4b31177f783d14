"""Counts in messages."""


def counted(count: int, one: str, several: str | None = None) -> str:
    """Return "1 row" or "1,200 rows". Give `several` where it takes more than an s, as in "rows are"."""
    return f"{count:,} {one if count == 1 else several or f'{one}s'}"
