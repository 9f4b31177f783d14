"""Each kept column gets one type, so that plain readers take the published files for one table."""

from collections.abc import Collection, Iterable

import pyarrow as pa

from recam.inputs.kept import common_schema, is_kept, with_text


class KeptTypes:
    def __init__(self, keep_columns: Collection[str]) -> None:
        self._keep_columns = keep_columns
        self.inexact: set[str] = set()  # columns with a value that their common type has turned out not to hold

    def common(self, schemas: Iterable[pa.Schema]) -> pa.Schema:
        """Merge Arrow schemas into one that has only the input columns which --keep-columns still asks for.

        Each column gets a type that holds all its values, which is text if no other does.
        """
        distinct = list(dict.fromkeys(schemas))
        common = pa.schema([field for field in common_schema(distinct) if is_kept(field.name, self._keep_columns)])
        for name in self.inexact & set(common.names):
            if len({schema.field(name).type for schema in distinct if name in schema.names} - {pa.null()}) > 1:
                common = with_text(common, name)
        return common

    def turned_to_text(self, before: pa.Schema, arriving: Iterable[pa.Schema]) -> str | None:
        """Return the name of a column of `before` that a merge with the `arriving` schemas would turn into text."""
        after = self.common([before, *arriving])
        typed = (field.name for field in before if field.type not in (pa.string(), pa.null()))
        return next((name for name in typed if name in after.names and after.field(name).type == pa.string()), None)
