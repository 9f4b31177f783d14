"""This module reaches into a row's nested fields, by names such as `data.article` and `choices.0.text`."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from recam.inputs.columns import Columns

Pairs = Iterable[tuple[str, Any]]


def with_nested(pairs: Pairs, columns: Columns) -> Pairs:
    """Return a row's (name, cell) pairs, adding the nested fields that --column or --keep-columns name."""
    return _flattened(pairs, columns) if columns.parents else pairs


def _flattened(pairs: Pairs, columns: Columns) -> Iterator[tuple[str, Any]]:
    for name, cell in pairs:
        yield name, cell
        if columns.is_parent(name):
            members = ((f"{name}.{key}", member) for key, member in _members(cell))
            yield from _flattened((pair for pair in members if columns.is_named(pair[0])), columns)


def _members(cell: Any) -> Pairs:
    """Return the names and values of what is nested directly in a cell.

    An object gives its fields. A list gives its items by their numbers, and for each field that its objects have, the
    list of that field's values.
    """
    if isinstance(cell, pa.Array):
        cell = cell.to_pylist(maps_as_pydicts="lossy")[0]
    if not isinstance(cell, list):
        return _fields(cell)
    objects = [dict(_fields(item)) for item in cell]
    keys = dict.fromkeys(key for fields in objects for key in fields)
    by_number = [(str(number), item) for number, item in enumerate(cell)]
    by_field = [(key, [fields.get(key) for fields in objects]) for key in keys]
    return [*by_field, *by_number]


def _fields(value: Any) -> Pairs:
    """Return an object's names and values. The JSON decoder gives one as a tuple of pairs, and Arrow as a dict."""
    if isinstance(value, dict):
        return value.items()
    return value if isinstance(value, tuple) else ()
