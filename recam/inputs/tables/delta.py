"""This module finds the live files of a Delta table, with `deltalake`."""

from recam.core.formats import RowFormat
from recam.inputs.columns import path_columns
from recam.inputs.tables.snapshot import Snapshot, as_uri, reading_log, refuse
from recam.storage import files, s3

# None of these changes what a live file's rows mean, except as `read_delta` checks.
_KNOWN_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType"),
}


def read_delta(folder: str, _form: RowFormat) -> Snapshot:
    """Return a Delta table's present snapshot, or raise UsageError if it uses a feature that recam would misread."""
    with reading_log(folder, "delta"):
        from deltalake import DeltaTable

        table = DeltaTable(as_uri(folder), storage_options=_storage_options(folder) if files.is_s3(folder) else None)
        metadata, features = table.metadata(), set(table.protocol().reader_features or ())
        if unknown := features - _KNOWN_FEATURES:
            refuse(folder, f"the feature {min(unknown)}", "Drop that feature, or export its rows to Parquet")
        if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
            refuse(folder, "column mapping", "Export its rows to Parquet")
        if "deletionVectors" in features and any(batch.num_rows for batch in table.deletion_vectors()):
            refuse(folder, "deletion vectors", "Run REORG TABLE with APPLY (PURGE) first")
        snapshot = Snapshot.of(folder, "delta", table.version(), table.file_uris())
    # A data file does not hold its partition columns, and recam takes those from its path.
    if any(not path_columns(uri).keys() >= set(metadata.partition_columns) for uri in snapshot.live):
        refuse(folder, "partitions that its files' paths do not name", "Export its rows to Parquet")
    return snapshot


def _storage_options(uri: str) -> dict[str, str]:
    access = s3.access(uri)
    options = {"aws_region": access.region, "aws_access_key_id": access.key_id, "aws_secret_access_key": access.secret}
    if access.token:
        options["aws_session_token"] = access.token
    if access.endpoint:
        options |= {"aws_endpoint_url": access.endpoint, "aws_allow_http": "true"}
    return options
