"""This module holds what the readers of Parquet and Arrow share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from recam.inputs.columns import Columns
from recam.inputs.kept import without_views
from recam.inputs.readers.base import Reader, Span
from recam.inputs.rows import RawRow, field_names


class ColumnarReader(Reader):
    @abstractmethod
    def column_names(self) -> Sequence[str]:
        """Return the names of the file's columns, or none if it has no rows."""

    def names(self) -> Iterator[Sequence[str]]:
        if names := self.column_names():
            yield names
        if any(map(self.columns.is_parent, names)):
            yield from (field_names(row, self.columns) for row in self.rows(Span()))


def table_rows(batch: pa.RecordBatch, columns: Columns) -> Iterator[RawRow]:
    """Return an iterator over an Arrow record batch's rows, each as (column name, cell) pairs.

    They are converted lazily, so that one that is passed over costs next to nothing.
    """
    cells: list[list[Any]] = []

    def row(number: int) -> Iterator[tuple[str, Any]]:
        if not cells:
            cells.extend(_cells(column, name, columns) for name, column in zip(names, batch.columns, strict=True))
        yield from zip(names, [column_cells[number] for column_cells in cells], strict=True)

    names = batch.schema.names
    return map(row, range(batch.num_rows))


def _cells(column: pa.Array, name: str, columns: Columns) -> list[Any]:
    """Return an Arrow column's cells as a list of Python values, or of Arrow arrays of one value each.

    A column that is copied into the results gives arrays, which keep their type. They also stand in if Python cannot
    hold some value, which then costs only its own row.
    """
    use = columns.use(name)
    if not (use and use.kept_as):
        with suppress(ValueError, OverflowError):
            return column.to_pylist(maps_as_pydicts="lossy")
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    column = column.cast(without_views(column.type))
    return [column.slice(row, 1) for row in range(len(column))]
