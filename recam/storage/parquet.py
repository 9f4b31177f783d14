"""Open Parquet files on a disk or in S3."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from recam.core.errors import ShardError, first_line
from recam.storage.files import File, RangeReader


@contextmanager
def damage_explained(shard: File, kind: str) -> Iterator[None]:
    """Turn Arrow's errors in the block into a ShardError, which says that the file is damaged or no `kind` file."""
    try:
        yield
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        if "Frame requires too much memory" in str(error):  # zstd's own words, for which Arrow has no type
            raise ShardError(
                shard.uri, "zstd --long gave it a window over 128 MiB; compress it without that"
            ) from error
        raise ShardError(shard.uri, f"it is damaged, or is no {kind} file ({first_line(error)})") from error


@contextmanager
def open_parquet(file: File, metadata: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file to be read page by page, since one row group may be larger than the memory."""
    with damage_explained(file, "Parquet"):
        yield pq.ParquetFile(RangeReader(file), metadata=metadata, buffer_size=1 << 20, pre_buffer=False)
