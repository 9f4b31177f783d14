"""Folders whose own files say which data files count. They also hold removed rows, so a listing would misread them."""

import re
from collections.abc import Callable, Iterable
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
    read: Callable[[str, RowFormat], Snapshot | None] | None = None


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


def snapshots_of(root: str, found: Iterable[str], is_wanted: Callable[[str], bool], form: RowFormat) -> list[Snapshot]:
    """Return the present snapshot of each table that has a wanted file, or that `root` lies in.

    `found` is all that lies below `root`, which may be a table's partition.
    """
    found = list(found)
    tables = {
        f"/{uri}"[: match.start()][1:] or ".": _FORMATS[(match.lastindex or 1) - 1]
        for uri in (*found, *_logs_above(root))
        if (match := _ANY_LOG.search(f"/{uri}"))
    }
    wanted = list(filter(is_wanted, found)) if tables else []
    snapshots = []
    for folder, kind in tables.items():
        if folder not in (root, ".") and not any(uri.startswith(f"{folder}/") for uri in wanted):
            continue
        if not kind.read:
            raise UsageError(
                f"{folder} is {kind.title}, whose folder may hold files that it has removed. "
                "Export its rows to Parquet, or give each of its live files by name."
            )
        if snapshot := kind.read(folder, form):
            snapshots.append(snapshot)
    return snapshots


def _logs_above(folder: str) -> list[str]:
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
