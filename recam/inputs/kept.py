"""This module converts the cells that --keep-columns carries from the input to the results.

A Parquet cell is an Arrow array of one value, which keeps its type. A cell of a text file is a plain value.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from recam.core.errors import RecamError
from recam.inputs.columns import ALL_COLUMNS, plain_name

Cells = Mapping[str, Any]

# Not all of Arrow's errors: a lack of memory must not turn a column into text.
_NOT_CONVERTIBLE = (OverflowError, ValueError, TypeError, LookupError, NotImplementedError, pa.ArrowCapacityError)


def kept_value(value: Any) -> Any:
    """Convert an input cell to the value that --keep-columns copies into the results.

    Bytes become text, and a nested value becomes JSON. Raises UnicodeError for text that UTF-8 cannot hold.
    """
    if isinstance(value, bytes):
        return value.decode()
    is_object = isinstance(value, tuple)
    is_nested_list = isinstance(value, list) and any(isinstance(item, tuple | list) for item in value)
    if is_object or is_nested_list:
        value = json.dumps(_with_dicts(value), ensure_ascii=False)  # rows may nest as they like, and a column may not
    items = value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, str):
            item.encode()  # raises for half of a surrogate pair
    return value


def _with_dicts(value: Any) -> Any:
    """Return a decoded JSON value with a dict for each object, which our decoder gives as a tuple of pairs."""
    if isinstance(value, tuple):
        return {name: _with_dicts(member) for name, member in value}
    return list(map(_with_dicts, value)) if isinstance(value, list) else value


def as_json(cell: Any) -> Any:
    """Convert a cell copied from the input to a value that JSON can hold.

    What JSON has no type for, such as a date, becomes text.
    """
    try:
        value = cell[0].as_py() if isinstance(cell, pa.Array) else cell
    except _NOT_CONVERTIBLE:  # such as a date past the year 9999
        value = cell.to_string(skip_new_lines=True).strip("[ ]")
    if value is None or type(value) in (str, int, bool):
        return value
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def as_text(cell: Any) -> str | None:
    """Convert a cell copied from the input to text, which is JSON for anything but a string. A null stays None."""
    value = as_json(cell)
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def free_name(name: str, taken: Collection[str]) -> str:
    """Return a column's name, with `input_` put in front until it is none of `taken`.

    `taken` is in lower case, since SQL does not tell the cases apart.
    """
    while name.lower() in taken:
        name = f"input_{name}"
    return name


def is_kept(name: str, keep_columns: Collection[str]) -> bool:
    """Return whether --keep-columns asks for the column of results that is called `name`."""
    if ALL_COLUMNS in keep_columns:
        return True
    wanted = "|".join(re.escape(plain_name(column)) for column in keep_columns)
    return bool(wanted and re.fullmatch(f"(input_)*({wanted})", plain_name(name)))


def kept_columns(rows: Sequence[Cells | None], taken: Collection[str]) -> dict[str, pa.Array]:
    """Turn the cells that many rows copy from the input into Arrow columns, under names not among `taken`."""
    names = dict.fromkeys(name for cells in rows for name in cells or ())
    columns: dict[str, pa.Array] = {}
    for name in sorted(names, key=lambda name: name.lower() in taken):  # names that need no prefix choose first
        free = free_name(name, {*taken, *map(str.lower, columns)})
        columns[free] = _column([(cells or {}).get(name) for cells in rows])
    return columns


def _column(cells: list[Any]) -> pa.Array:
    """Build one Arrow array from a column's cells, which may be plain values or Arrow arrays of one value.

    Cells that share no type become text.
    """
    try:
        arrays = [cell for cell in cells if isinstance(cell, pa.Array)]
        if not arrays:
            return pa.array(cells)
        if len(arrays) < len(cells) or len({array.type for array in arrays}) > 1:
            arrays = [cell if isinstance(cell, pa.Array) else pa.array([cell]) for cell in cells]
            common = common_type(array.type for array in arrays)
            arrays = [_cast(array, common) for array in arrays]
        return pa.concat_arrays(arrays)
    except _NOT_CONVERTIBLE:
        return pa.array(map(as_text, cells), pa.string())


def without_views(data_type: pa.DataType) -> pa.DataType:
    """Return an Arrow type with plain strings and bytes in place of their view types, at any depth.

    Some writers switch to views at will, and few of Arrow's kernels take those.
    """
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(without_views(field.type)) for field in data_type])
    if pa.types.is_map(data_type):
        keys, items = (
            field.with_type(without_views(field.type)) for field in (data_type.key_field, data_type.item_field)
        )
        return pa.map_(keys, items, data_type.keys_sorted)
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        items = data_type.value_field.with_type(without_views(data_type.value_type))
        return pa.list_(items) if pa.types.is_list(data_type) else pa.large_list(items)
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(data_type, data_type)


def common_type(types: Iterable[pa.DataType]) -> pa.DataType:
    """Return the Arrow type that all of `types` can be promoted to, or string if there is none."""
    distinct = set(map(without_views, types)) - {pa.null()}
    try:
        schemas = [pa.schema({"": data_type}) for data_type in distinct or [pa.null()]]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except _NOT_CONVERTIBLE:
        return pa.string()


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return a schema with every column of `schemas`, each in a type that holds all the types that it has there."""
    types_by_name: dict[str, set[pa.DataType]] = {}
    for schema in schemas:
        for field in schema:
            types_by_name.setdefault(field.name, set()).add(field.type)
    return pa.schema({name: common_type(types) for name, types in types_by_name.items()})


class InexactColumn(RecamError):
    """A column has a value that its common type cannot hold. The error's argument is the column's name."""


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast a table to `schema`, with nulls for the columns that it lacks. A failed cast raises InexactColumn."""
    columns = []
    for field in schema:
        present = table[field.name].combine_chunks() if field.name in table.column_names else pa.nulls(len(table))
        try:
            columns.append(_cast(present, field.type))
        except _NOT_CONVERTIBLE as error:
            raise InexactColumn(field.name) from error
    return pa.table(columns, schema=schema)


def with_text(schema: pa.Schema, name: str) -> pa.Schema:
    """Return the schema with the type of the column `name` changed to string."""
    return schema.set(schema.get_field_index(name), pa.field(name, pa.string()))


def _cast(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    if array.type == wanted:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), wanted)
    if wanted == pa.string():
        return pa.array((as_text(array.slice(row, 1)) for row in range(len(array))), wanted)
    return array.cast(wanted)
