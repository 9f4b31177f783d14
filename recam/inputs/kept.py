"""The cells that are carried from the input to the results.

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
    """From what a reader gives. Raises UnicodeError for what is no text."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, tuple) or (isinstance(value, list) and any(isinstance(one, tuple | list) for one in value)):
        value = json.dumps(_with_dicts(value), ensure_ascii=False)  # rows may nest as they like, and a column may not
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str):
            text.encode()
    return value


def _with_dicts(value: Any) -> Any:
    """The JSON decoder gives an object as a tuple of pairs."""
    if isinstance(value, tuple):
        return {name: _with_dicts(own) for name, own in value}
    return list(map(_with_dicts, value)) if isinstance(value, list) else value


def as_json(cell: Any) -> Any:
    """What JSON has no type for, such as a date, is text."""
    try:
        value = cell[0].as_py() if isinstance(cell, pa.Array) else cell
    except _NOT_CONVERTIBLE:  # such as a date past the year 9999
        value = cell.to_string(skip_new_lines=True).strip("[ ]")
    if value is None or type(value) in (str, int, bool):
        return value
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def as_text(cell: Any) -> str | None:
    value = as_json(cell)
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def free_name(name: str, taken: Collection[str]) -> str:
    """`taken` is in lower case, since SQL does not tell the cases apart."""
    return free_name(f"input_{name}", taken) if name.lower() in taken else name


def is_kept(name: str, keep_columns: Collection[str]) -> bool:
    """Return whether --keep-columns asks for the column of results that is called `name`."""
    wanted = "|".join(re.escape(plain_name(column)) for column in keep_columns)
    return ALL_COLUMNS in keep_columns or bool(wanted and re.fullmatch(f"(input_)*({wanted})", plain_name(name)))


def kept_columns(rows: Sequence[Cells | None], taken: Collection[str]) -> dict[str, pa.Array]:
    names = dict.fromkeys(name for cells in rows for name in cells or ())
    columns: dict[str, pa.Array] = {}
    for name in sorted(names, key=lambda name: name.lower() in taken):
        free = free_name(name, {*taken, *map(str.lower, columns)})
        columns[free] = _column([(cells or {}).get(name) for cells in rows])
    return columns


def _column(cells: list[Any]) -> pa.Array:
    """Cells that share no type become text."""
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


def without_views(kind: pa.DataType) -> pa.DataType:
    """Return the type with plain texts and bytes. Some writers switch to views at will, and few kernels take those."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(without_views(field.type)) for field in kind])
    if pa.types.is_map(kind):
        keys, items = (field.with_type(without_views(field.type)) for field in (kind.key_field, kind.item_field))
        return pa.map_(keys, items, kind.keys_sorted)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        items = kind.value_field.with_type(without_views(kind.value_type))
        return pa.list_(items) if pa.types.is_list(kind) else pa.large_list(items)
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def common_type(types: Iterable[pa.DataType]) -> pa.DataType:
    kinds = set(map(without_views, types)) - {pa.null()}
    try:
        schemas = [pa.schema({"": kind}) for kind in kinds or [pa.null()]]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except _NOT_CONVERTIBLE:
        return pa.string()


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    types: dict[str, set[pa.DataType]] = {}
    for schema in schemas:
        for own in schema:
            types.setdefault(own.name, set()).add(own.type)
    return pa.schema({name: common_type(own) for name, own in types.items()})


class InexactColumn(RecamError):
    """The column that it names has a value that the common type cannot hold."""


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """With nulls for the columns that it lacks."""
    columns = []
    for own in schema:
        present = table[own.name].combine_chunks() if own.name in table.column_names else pa.nulls(len(table))
        try:
            columns.append(_cast(present, own.type))
        except _NOT_CONVERTIBLE as error:
            raise InexactColumn(own.name) from error
    return pa.table(columns, schema=schema)


def with_text(schema: pa.Schema, name: str) -> pa.Schema:
    return schema.set(schema.get_field_index(name), pa.field(name, pa.string()))


def _cast(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    if array.type == wanted or array.null_count == len(array):
        return array if array.type == wanted else pa.nulls(len(array), wanted)
    if wanted == pa.string():
        return pa.array((as_text(array.slice(row, 1)) for row in range(len(array))), wanted)
    return array.cast(wanted)
