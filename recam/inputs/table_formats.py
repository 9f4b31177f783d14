"""Tables whose log says which files count. Their folders also hold removed rows, so a listing would misread them."""

import re
from collections.abc import Iterable
from contextlib import suppress

from recam.core.errors import UsageError
from recam.storage import files, s3

_LOGS = {
    "a Delta table": r"_delta_log/[^/]+",
    "an Iceberg table": r"metadata/[^/]+\.metadata\.json(\.gz)?",
    "a Hudi table": r"\.hoodie/hoodie\.properties",
    "a Paimon table": r"snapshot/snapshot-\d+",
    "the output of a Spark stream": r"_spark_metadata/\d+(\.compact)?",
}
_ANY_LOG = re.compile("/(?:" + "|".join(f"({pattern.replace('(', '(?:')})" for pattern in _LOGS.values()) + ")$")
_INSIDE_A_TABLE = re.compile(r"[^=]+=.*|data|bucket-\d+")


def refuse_tables(root: str, found: Iterable[str], inputs: Iterable[str]) -> None:
    """`found` is all that lies below `root`, which may be a table's partition, and `inputs` is what would be read."""
    tables = {
        f"/{uri}"[: match.start()][1:]: list(_LOGS)[(match.lastindex or 1) - 1]
        for uri in (*found, *_logs_above(root))
        if (match := _ANY_LOG.search(f"/{uri}"))
    }
    for uri in inputs if tables else ():
        for folder in (folder for folder in tables if uri.startswith(f"{folder}/") or not folder):
            raise UsageError(
                f"{folder or '.'} is {tables[folder]}, whose folder may hold files that it has removed. "
                "Export its rows to Parquet, or give each of its live files by name."
            )


def _logs_above(folder: str) -> list[str]:
    logs = []
    while _INSIDE_A_TABLE.fullmatch(files.basename(folder)) and (folder := folder.rpartition("/")[0]) not in (
        "",
        "s3:/",
    ):
        for name in (pattern.partition("/")[0].replace("\\", "") for pattern in _LOGS.values()):
            with suppress(UsageError), s3.short_retries():  # a role may be limited to the partition
                logs += [file.uri for file in files.walk(f"{folder}/{name}", recursive=False)]
    return logs
