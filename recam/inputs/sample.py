"""The rows of --limit: the first ones of several shards, from all over the corpus."""

from functools import partial

from recam.core.records import chunks
from recam.inputs.columns import Columns
from recam.inputs.shards import Listing
from recam.inputs.slices import cut
from recam.storage import files
from recam.storage.files import File

_SHARDS = 16  # more only if those have too few rows


def sample_of(listing: Listing, columns: Columns, rows: int) -> Listing:
    shards, count = listing.shards, min(len(listing.shards), _SHARDS, rows)
    if not shards:
        return listing
    spread = [shards[len(shards) * place // count] for place in range(count)]
    sizes: dict[File, int] = {}
    for some in chunks(dict.fromkeys([*spread, *shards]), count):
        sizes.update(zip(some, files.in_parallel(partial(_count, columns, rows), some), strict=True))
        if sum(sizes.values()) >= rows:
            break
    shares: dict[str, int] = {}
    for place, shard in enumerate(sorted(sizes, key=sizes.__getitem__)):
        shares[shard.uri] = min(sizes[shard], rows // (len(sizes) - place))
        rows -= shares[shard.uri]
    return Listing([shard for shard in shards if shares.get(shard.uri)] or shards[:1], [], shares)


def _count(columns: Columns, most: int, shard: File) -> int:
    return sum(part.rows for part in cut(shard, columns, most))
