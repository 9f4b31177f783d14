"""This package finds the tables among the inputs: folders whose own log says which of their data files count.

Such a folder also holds files with removed rows, so a plain listing would misread it.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from recam.core.errors import UsageError
from recam.core.formats import RowFormat
from recam.inputs.tables.delta import read_delta
from recam.inputs.tables.iceberg import read_iceberg
from recam.inputs.tables.saved_dataset import read_saved_dataset
from recam.inputs.tables.snapshot import Snapshot
from recam.storage import files, s3


class _Format(NamedTuple):
    title: str
    log: str  # a regular expression for a path in the table's folder
    read: Callable[[str, RowFormat], Snapshot | None] | None = None  # None for a format that recam refuses


# Of a folder with several logs, the first counts.
_FORMATS = (
    _Format("a Delta table", r"_delta_log/[^/]+", read_delta),
    _Format("an Iceberg table", r"metadata/[^/]+\.metadata\.json(?:\.gz)?", read_iceberg),
    _Format("a saved dataset", r"state\.json", read_saved_dataset),
    _Format("a Hudi table", r"\.hoodie/hoodie\.properties"),
    _Format("a Paimon table", r"snapshot/snapshot-\d+"),
    _Format("the output of a Spark stream", r"_spark_metadata/\d+(?:\.compact)?"),
)
_ANY_LOG = re.compile("/(?:" + "|".join(f"({kind.log})" for kind in _FORMATS) + ")$")
_INSIDE_A_TABLE = re.compile(r"[^=]+=.*|data|bucket-\d+")


def snapshots_of(
    root: str, found: Sequence[str], is_wanted: Callable[[str], bool], reaches: Callable[[str], bool], form: RowFormat
) -> list[Snapshot]:
    """Find the tables, such as Delta or Iceberg tables, that an input reaches, and return their snapshots.

    A table of an unsupported format raises UsageError. `found` is all that lies below `root`, which may be a table's
    partition. `reaches` tells of a folder whether the input would have its Parquet files, since a table that has none
    left must still drop its results.
    """
    tables = _tables_among([*found, *_logs_above(root)])
    wanted = list(filter(is_wanted, found)) if tables else []
    snapshots: dict[str, Snapshot] = {}
    for kind, folder in tables:
        has_input = any(folder == "." or uri.startswith(f"{folder}/") for uri in wanted)
        if folder in snapshots or not (has_input or (kind.read and reaches(folder))):
            continue
        if not kind.read:
            raise UsageError(
                f"{folder} is {kind.title}, whose folder may hold files that it has removed. "
                "Export its rows to Parquet, or give each of its live files by name."
            )
        if snapshot := kind.read(folder, form):
            snapshots[folder] = snapshot
    return list(snapshots.values())


def delta_table_around(folder: str, form: RowFormat) -> Snapshot | None:
    """Return the snapshot of the Delta table that a folder is, or is a partition of, if recam can read that."""
    while "=" in files.basename(folder):
        folder = folder.rpartition("/")[0]
    with suppress(UsageError):  # to name its live files is the way round a refusal
        if files.complete_name(files.join(folder, "_delta_log") + "/") is not None:
            return read_delta(folder, form)
    return None


def _tables_among(uris: Sequence[str]) -> list[tuple[_Format, str]]:
    """Return the format and folder of each table that has a log file among `uris`, in the order of `_FORMATS`."""
    tables: set[tuple[int, str]] = set()
    for uri in uris:
        path = f"/{uri}"
        if match := _ANY_LOG.search(path):
            format_index = (match.lastindex or 1) - 1  # the pattern has one group for each format
            tables.add((format_index, path[1 : match.start()] or "."))
    return [(_FORMATS[format_index], folder) for format_index, folder in sorted(tables)]


def _logs_above(folder: str) -> list[str]:
    """Return the log files of any table of which `folder` may be a partition, by looking in the folders above it."""
    log_folders = [kind.log.partition("/")[0].replace("\\", "") for kind in _FORMATS if "/" in kind.log]
    logs = []
    while _INSIDE_A_TABLE.fullmatch(files.basename(folder)):
        folder = folder.rpartition("/")[0]
        if folder in ("", "s3:/"):
            break
        for name in log_folders:
            with suppress(UsageError), s3.short_retries():  # a role may be limited to the partition
                logs += [file.uri for file in files.walk(f"{folder}/{name}", recursive=False)]
    return logs
