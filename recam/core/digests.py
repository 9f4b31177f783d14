"""Hash JSON values and texts, and describe how two JSON values differ."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

DIGEST = "[0-9a-f]{16}"  # what `digest` gives, as a regular expression


def digest(value: Any) -> str:
    """Return a hash of a JSON value as 16 hex digits, which is the same on every machine."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def key_of(*texts: object) -> int:
    """Return a 64-bit hash of `texts`, which is the same on every machine."""
    return int.from_bytes(hashlib.sha256("\0".join(map(str, texts)).encode(errors="replace")).digest()[:8], "little")


def differences(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Describe the first three settings that differ between two documents, each as `name was A, is B`."""
    old, new = dict(_leaves(before, "")), dict(_leaves(after, ""))
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return "; ".join(f"{name} was {old.get(name)}, is {new.get(name)}" for name in changed[:3])


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each scalar of a nested JSON value, with its dotted path."""
    if isinstance(value, dict | list | tuple):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, child in children:
            yield from _leaves(child, f"{path}.{key}")
    else:
        yield path.removeprefix("."), value
