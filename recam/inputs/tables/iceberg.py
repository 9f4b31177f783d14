"""This module finds the live files of an Iceberg table, with `pyiceberg`."""

from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import RowFormat
from recam.inputs.columns import Columns
from recam.inputs.tables.snapshot import Snapshot, as_uri, reading_log, refuse
from recam.storage import files, s3

_IN_CATALOG = "iceberg://"
METADATA = ".metadata.json"


def is_iceberg_name(location: str) -> bool:
    """Return whether a location names a table in a catalog, as iceberg://CATALOG/NAMESPACE.TABLE."""
    return location.startswith(_IN_CATALOG)


def read_iceberg(location: str, form: RowFormat) -> Snapshot:
    """Return an Iceberg table's present snapshot, or raise UsageError if recam would misread the table.

    `location` is its name in a catalog, a metadata file, or a folder with a version hint.
    """
    with reading_log(location, "iceberg"):
        table = _load(location)
        folder, tasks = as_uri(table.location()), list(table.scan().plan_files())
        if any(task.delete_files for task in tasks):
            refuse(location, "delete files", "Run rewrite_data_files first, or write it copy-on-write")
        if others := {task.file.file_format.name for task in tasks} - {"PARQUET"}:
            refuse(location, f"{min(others)} files", "Rewrite them as Parquet")
        if column := _changed_column(table, form):
            refuse(location, f"renamed or dropped the column {column!r}", "Copy its rows into a new table")
        if not is_iceberg_name(location) and not f"{as_uri(location)}/".startswith(f"{folder}/"):
            refuse(location, f"its data files in {folder}", "Give the table there")
        snapshot = table.current_snapshot()
        return Snapshot.of(
            folder, "iceberg", snapshot and snapshot.snapshot_id, (task.file.file_path for task in tasks)
        )


def _load(location: str) -> Any:
    from pyiceberg.catalog import load_catalog
    from pyiceberg.exceptions import NoSuchTableError
    from pyiceberg.table import StaticTable

    if is_iceberg_name(location):
        catalog, _, name = location.removeprefix(_IN_CATALOG).partition("/")
        try:
            return load_catalog(catalog).load_table(name)
        except (NoSuchTableError, ValueError) as error:
            remedy = f"Write {_IN_CATALOG}CATALOG/NAMESPACE.TABLE, for a catalog in .pyiceberg.yaml"
            raise UsageError(f"There is no table {location}. {remedy}.") from error
    # A commit that failed leaves its metadata file too, so the highest number may not be the table's.
    if not location.endswith(METADATA) and not files.stat(files.join(location, "metadata/version-hint.text")):
        raise UsageError(
            f"{location} is an Iceberg table, and only its catalog knows which of its files count. "
            f"Give it as {_IN_CATALOG}CATALOG/NAMESPACE.TABLE, or give its present *{METADATA} file."
        )
    return StaticTable.from_metadata(as_uri(location), _properties(location) if files.is_s3(location) else {})


def _changed_column(table: Any, form: RowFormat) -> str | None:
    """Return the old name of a column that recam reads and an Iceberg table has renamed or dropped, or None.

    Older data files still have the old name.
    """
    readers = Columns(form), Columns(form, "passages and summaries")
    present = table.schema()
    for schema in table.schemas().values():
        for field_id in schema.field_ids:
            old, new = schema.find_column_name(field_id), present.find_column_name(field_id)
            names = [name for name in (old, new) if name]
            if old != new and any(columns.reads(name) for columns in readers for name in names):
                return old
    return None


def _properties(uri: str) -> dict[str, str]:
    access = s3.access(uri)
    properties = {
        "s3.endpoint": access.endpoint,
        "s3.region": access.region,
        "s3.access-key-id": access.key_id,
        "s3.secret-access-key": access.secret,
        "s3.session-token": access.token,
    }
    return {name: value for name, value in properties.items() if value}
