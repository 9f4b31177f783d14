"""This module chooses the rows of --limit: the first ones of several shards, from all over the corpus."""

from functools import partial

from recam.core.records import chunks
from recam.inputs.columns import Columns
from recam.inputs.shards import Listing
from recam.inputs.slices import cut
from recam.storage import files
from recam.storage.files import File

_SHARDS = 16  # more only if those have too few rows


def sample_of(listing: Listing, columns: Columns, rows: int) -> Listing:
    """Choose a sample of `rows` rows from the starts of a few shards that are spread evenly over the input.

    Return a listing of those shards, with how many rows to read from each.
    """
    shards = listing.shards
    if not shards:
        return listing
    count = min(len(shards), _SHARDS, rows)
    spread = [shards[len(shards) * place // count] for place in range(count)]
    sizes: dict[File, int] = {}
    for batch in chunks(dict.fromkeys([*spread, *shards]), count):
        sizes.update(zip(batch, files.in_parallel(partial(_count_rows, columns, rows), batch), strict=True))
        if sum(sizes.values()) >= rows:
            break
    # The smallest shards go first, so that the larger ones make up for what those lack.
    shares: dict[str, int] = {}
    rows_left = rows
    for place, shard in enumerate(sorted(sizes, key=sizes.__getitem__)):
        shares[shard.uri] = min(sizes[shard], rows_left // (len(sizes) - place))
        rows_left -= shares[shard.uri]
    chosen = [shard for shard in shards if shares.get(shard.uri)]
    return Listing(chosen or shards[:1], [], shares)


def _count_rows(columns: Columns, most_rows: int, shard: File) -> int:
    return sum(part.rows for part in cut(shard, columns, most_rows))
