"""Put counts into words for messages."""


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """Return a count with its noun, such as "1 row" or "1,200 rows". Give `plural` if adding an s will not do."""
    if count == 1:
        return f"{count:,} {singular}"
    return f"{count:,} {plural or singular + 's'}"
